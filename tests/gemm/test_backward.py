"""The backward pass of `ck.gemm`, and autocast."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import cute_kernels as ck
from cute_kernels.testing import Reference, activated_reference, assert_close, assert_equal, small_integers
from tests.gemm.support import ARCHS, BF16, FP32, layer


def leaves(tensors, dtype=None):
    return [tensor.detach().to(dtype or tensor.dtype).requires_grad_() for tensor in tensors]


def check_gradients(function, tensors, name):
    """The gradient of the sums is rounded to 8 bits, which bounds the error of every product of it."""
    ours, (a, b, bias) = leaves(tensors), leaves(tensors, torch.float64)
    result, sums = function(*ours), a @ b + bias
    expected = activated_reference(Reference(sums), name)
    assert_close(result, expected)
    gradient = small_integers(result.shape, result.dtype, device=result.device, seed=5)
    result.backward(gradient)
    inner, *wanted = torch.autograd.grad(expected.value, (sums, a, b, bias), gradient.double())
    sizes = leaves([a.abs(), b.abs(), bias])
    errors = torch.autograd.grad(sizes[0] @ sizes[1] + sizes[2], sizes, inner.abs() * 2**-8 + 2**-16)
    for leaf, value, error in zip(ours, wanted, errors, strict=True):
        assert_close(leaf.grad, Reference(value, error))


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu"])
def test_each_activation(backend, name):
    tensors = layer(24, 16, 16, backend.device)
    check_gradients(lambda a, b, bias: ck.gemm(a, b, bias=bias, activation=name), tensors, name)


@pytest.mark.backends(*ARCHS)
def test_odd_sizes_and_a_float32_result(backend):
    tensors = layer(9, 14, 5, backend.device)
    check_gradients(lambda a, b, bias: ck.gemm(a, b, bias=bias, activation="silu", out_dtype=FP32), tensors, "silu")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 8, 16), (16, 8)),
        ((8, 16), (2, 16, 8)),
        ((2, 1, 8, 16), (2, 16, 8)),
        ((16,), (2, 16, 8)),
        ((2, 8, 16), (16,)),
        ((16,), (16,)),
        ((0, 8, 16), (16, 8)),
        ((8, 0), (0, 8)),
    ],
)
def test_vectors_and_broadcast_batches(backend, left, right):
    shapes = (left, right, right[-1:] if len(right) > 1 else (1,))
    tensors = [small_integers(shape, BF16, device=backend.device, seed=i) for i, shape in enumerate(shapes)]
    ours, (a, b, bias) = leaves(tensors), leaves(tensors, torch.float64)
    result = ck.gemm(*ours[:2], bias=ours[2], out_dtype=FP32)
    gradient = small_integers(result.shape, FP32, device=backend.device, seed=5)
    result.backward(gradient)
    (a @ b + (bias if b.ndim > 1 else bias[0])).backward(gradient.double())
    for leaf, exact in zip(ours, (a, b, bias), strict=True):
        assert_equal(leaf.grad, exact.grad)


def test_autocast_with_an_expanded_gradient(backend):
    a, b, bias = layer(24, 16, 16, backend.device)
    ours, theirs = leaves((a, b.T, bias), FP32), leaves((a, b.T, bias), FP32)
    with torch.autocast(backend.device.type, BF16):
        result, expected = ck.gemm(ours[0], ours[1].T, bias=ours[2]), functional.linear(*theirs)
        with torch.no_grad():
            assert_equal(ck.gemm(ours[0], ours[1].T, bias=ours[2]), result)
    assert result.dtype == BF16
    assert_equal(result, a.double() @ b.double() + bias)
    result.sum().backward()
    expected.sum().backward()
    for leaf, other in zip(ours, theirs, strict=True):
        assert_equal(leaf.grad, other.grad)


@pytest.mark.parametrize(("source", "target"), [(FP32, BF16), (FP32, torch.float16), (torch.float16, BF16)])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.mT,
        lambda x: x[:, 1:, 3:],
        lambda x: x.permute(2, 0, 1)[::2],
        lambda x: x[0, 0],
        lambda x: x[:1, :1].expand(2, 5, 24),
        lambda x: x[:, :0],
    ],
)
def test_autocast_rounds_any_view_as_torch_does(backend, view, source, target):
    values = torch.randn(2, 12, 24, generator=torch.Generator().manual_seed(0))
    a = view(values.to(backend.device, source))
    identity = torch.eye(a.shape[-1], dtype=target, device=backend.device)
    with torch.autocast(backend.device.type, target):
        assert torch.equal(ck.gemm(a, identity), a.to(target))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.work.add(operator.name())
        return operator(*args, **(kwargs or {}))


def test_torch_does_none_of_the_work_of_a_training_step(backend):
    a, b, bias = layer(24, 16, 16, backend.device)
    x, weight, bias = leaves((a, b.T.contiguous(), bias), FP32)
    gradient = torch.ones(24, 16, dtype=BF16, device=backend.device)
    with Recorder() as recorder:
        with torch.autocast(backend.device.type, BF16):
            result = ck.gemm(x, weight.T, bias=bias, activation="gelu")
        result.backward(gradient)
    assert {name.partition("::")[0] for name in recorder.work} == {"cute_kernels"}, recorder.work


def test_one_compiled_graph_serves_every_size(backend):
    def function(a, b, bias):
        with torch.autocast(a.device.type, BF16):
            return ck.gemm(a.float(), b, bias=bias, activation="gelu")

    torch.compiler.reset()
    compiler = "aot_eager" if backend.simulated else "inductor"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in [(24, 16, 8), (16, 8, 24)]:
            check_gradients(compiled, layer(*sizes, backend.device), "gelu")


@pytest.mark.parametrize(("operator", "name"), [("gemm", "silu"), ("gemm_and_sums", "swiglu")])
def test_the_operators_pass_opcheck(backend, operator, name):
    tensors = leaves(layer(24, 16, 16, backend.device))
    torch.library.opcheck(getattr(torch.ops.cute_kernels, operator), (*tensors, name, None, None, None))


def test_a_second_derivative_is_refused(backend):
    a, b, _ = leaves(layer(24, 16, 16, backend.device))
    with pytest.raises(RuntimeError, match=r"the gradient of ck\.gemm has no backward pass"):
        torch.autograd.grad(ck.gemm(a, b).sum(), a, create_graph=True)


def test_the_helpers_pass_opcheck(backend):
    x = torch.ones(8, 12, device=backend.device)
    torch.library.opcheck(torch.ops.cute_kernels.cast, (*leaves([x]), BF16))
    torch.library.opcheck(torch.ops.cute_kernels.filled, (x, [2, 1, 5], True))
