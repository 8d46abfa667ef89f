"""The backward pass, autocast, torch.compile, and the examples."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import cute_kernels as ck
from cute_kernels.testing import Reference, activated_reference, assert_close, assert_equal, small_integers
from tests.gemm.grouped.support import exact, layer
from tests.gemm.support import BF16, FP32
from tests.gemm.test_backward import Recorder, leaves

pytestmark = pytest.mark.backends(sm_count=2)
ROOT = Path(__file__).parents[3]
SIZES = [5, 0, 20, 0]


def check_gradients(function, tensors, offsets, *, index=None, activation=None):
    """The gradient of the sums is rounded to 8 bits, as is that of gathered rows. That bounds every error."""
    ours, wide = leaves(tensors), leaves(tensors, torch.float64)
    result, sums = function(*ours), exact(*wide[:2], offsets, index, *wide[2:])
    expected = activated_reference(Reference(sums), activation)
    assert_close(result, expected)
    gradient = small_integers(result.shape, result.dtype, device=result.device, seed=5)
    result.backward(gradient)
    inner, *wanted = torch.autograd.grad(expected.value, (sums, *wide), gradient.double())
    sizes = leaves([tensor.abs() for tensor in wide])
    roundings = (activation is not None) + (index is not None)
    slack = roundings * (inner.abs() * 2**-8 + 2**-16)
    errors = torch.autograd.grad(exact(*sizes[:2], offsets, index, *sizes[2:]), sizes, slack)
    for leaf, value, error in zip(ours, wanted, errors, strict=True):
        assert_close(leaf.grad, Reference(value, error))


@pytest.mark.parametrize(("activation", "k_major"), [(None, False), ("relu", True), ("swiglu", True)])
def test_gradients(backend, activation, k_major):
    a, b, offsets, bias = layer(SIZES, 32, 16, backend.device, spare=3)

    def function(a, b, bias):
        return ck.grouped_gemm(a, b, offsets, bias=bias, activation=activation)

    check_gradients(function, (a, b if k_major else b.contiguous(), bias), offsets, activation=activation)


def test_gradients_through_an_index(backend):
    a, b, offsets, _ = layer(SIZES, 32, 16, backend.device)
    index = torch.arange(28, device=backend.device) * 5 % 11 - 1
    check_gradients(lambda a, b: ck.grouped_gemm(a, b, offsets, index=index), (a[:9], b), offsets, index=index)


def test_gradients_of_groups_along_k(backend):
    a, _, offsets, _ = layer(SIZES, 8, 40, backend.device, spare=3)
    check_gradients(lambda a, b: ck.grouped_gemm(a, b, offsets), (a[:, :16].T, a[:, 16:]), offsets)


def test_autocast_and_torch_does_none_of_the_work(backend):
    a, b, offsets, _ = layer(SIZES, 32, 16, backend.device)
    ours, wide = leaves((a, b), FP32), leaves((a, b), torch.float64)
    gradient = torch.ones((), dtype=BF16, device=backend.device).expand(25, 32)
    with Recorder() as recorder:
        with torch.autocast(backend.device.type, BF16):
            result = ck.grouped_gemm(*ours, offsets)
        result.backward(gradient)
    assert {name.partition("::")[0] for name in recorder.work} == {"cute_kernels"}, recorder.work
    assert result.dtype == BF16
    exact(*wide, offsets).sum().backward()
    for leaf, other in zip(ours, wide, strict=True):
        assert_equal(leaf.grad, other.grad.to(BF16))


def test_one_compiled_graph_serves_every_size(backend):
    def function(a, b, bias, offsets):
        return ck.grouped_gemm(a, b, offsets, bias=bias, activation="swiglu")

    torch.compiler.reset()
    compiler = "aot_eager" if backend.simulated else "inductor"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes, n, k in [(SIZES, 32, 16), ([7, 2, 9], 16, 24)]:
            a, b, offsets, bias = layer(sizes, n, k, backend.device)
            check_gradients(lambda *x, ends=offsets: compiled(*x, ends), (a, b, bias), offsets, activation="swiglu")


@pytest.mark.parametrize(("operator", "activation"), [("grouped_gemm", None), ("grouped_gemm_and_sums", "swiglu")])
def test_the_operators_pass_opcheck(backend, operator, activation):
    a, b, offsets, _ = layer([5, 3], 32, 16, backend.device)
    arguments = (*leaves((a, b)), offsets, *[None] * 4, activation, None, None)
    torch.library.opcheck(getattr(torch.ops.cute_kernels, operator), arguments)


def test_missing_derivatives_are_refused(backend):
    a, b, offsets, _ = layer(SIZES, 32, 16, backend.device)
    with pytest.raises(RuntimeError, match="a requires a gradient"):
        ck.grouped_gemm(a.requires_grad_(), b, offsets, activation=lambda x: x * x)
    with pytest.raises(RuntimeError, match=r"the gradient of ck\.grouped_gemm has no backward pass"):
        torch.autograd.grad(ck.grouped_gemm(a, b, offsets).sum(), a, create_graph=True)


def test_the_manual(backend):
    names = {"device": backend.device}
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "grouped.md").read_text(), re.DOTALL)), names)
    expected = exact(names["x"], names["weights"].mT, names["offsets"])
    assert_close(names["y"], Reference(expected, 1e-4))
    assert not names["y"][-2:].any()


def test_training_follows_torch(backend, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "train.py"))
    sizes, steps = (example["Sizes"](16, 16, 16, 3, 16), 2) if backend.simulated else (example["Sizes"](), 100)
    example["main"](sizes, steps, backend.device.type)
    gaps = re.findall(r"differ by at most ([\d.]+)%", capsys.readouterr().out)
    assert len(gaps) == 2
    assert max(map(float, gaps)) < 2
