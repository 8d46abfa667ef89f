"""The backward pass of `ck.gemm`, and autocast."""

import pytest
import torch
from torch.nn import functional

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
