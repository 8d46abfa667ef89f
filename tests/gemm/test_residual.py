"""`residual=`, and accumulation into `out`."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm import eager
from cute_kernels.testing import Layout, assert_equal, matmul_reference, small_integers
from tests.gemm.support import ARCHS, BF16, FP32, epilogue_paths, filled, layer, operands


@pytest.mark.backends(*ARCHS)
def test_every_path_accumulates_after_the_activation(backend):
    for k, config in epilogue_paths(backend):
        a, b, bias = layer(20, 40, k, backend.device)
        out = filled(Layout.dense((20, 40), pitch=16), BF16, backend.device, 4)
        expected = (a.double() @ b.double() + bias).relu() + out.tensor
        ck.gemm(a, b, bias=bias, activation="relu", residual=out.tensor, out=out.tensor, config=config)
        assert_equal(out.tensor, expected)
        out.check()


@pytest.mark.parametrize("strides", [(189, 21, 1), (1, 2, 18), (0, 0, 1), (500, 50, 2)])
def test_any_layout_of_a_batched_residual(backend, strides):
    a, b = operands(18, 21, 16, backend.device)
    a, residual = a.view(2, 9, 16), filled(Layout((2, 9, 21), strides, 1), FP32, backend.device, 4).tensor
    assert_equal(ck.gemm(a, b, residual=residual), a.double() @ b.double() + residual)


def test_a_residual_that_partly_overlaps_out(backend):
    (a, b), buffer = operands(140, 16, 16, backend.device), small_integers((141, 16), BF16, device=backend.device)
    expected = a.double() @ b.double() + buffer[:-1]
    assert_equal(ck.gemm(a, b, residual=buffer[:-1], out=buffer[1:]), expected)


def test_vectors(backend):
    a, b = operands(1, 1, 16, backend.device)
    residual = torch.full((), 3, dtype=BF16, device=backend.device)
    assert_equal(ck.gemm(a[0], b[:, 0], residual=residual), a[0].double() @ b[:, 0].double() + 3)


def test_compiled_accumulation(backend):
    (a, b), out = operands(20, 16, 16, backend.device), small_integers((20, 16), BF16, device=backend.device)
    expected = a.double() @ b.double() + out
    torch.compiler.reset()
    torch.compile(ck.gemm, fullgraph=True, dynamic=True, backend="aot_eager")(a, b, residual=out, out=out)
    assert_equal(out, expected)


@pytest.mark.parametrize("name", [None, "relu"])
def test_gradients(backend, name):
    tensors = [*operands(24, 16, 16, backend.device), small_integers((24, 16), FP32, device=backend.device)]
    ours, exact = [t.clone().requires_grad_() for t in tensors], [t.double().requires_grad_() for t in tensors]
    result, sums = ck.gemm(*ours[:2], activation=name, residual=ours[2]), exact[0] @ exact[1]
    expected, gradient = (sums.relu() if name else sums) + exact[2], tensors[2].flip(0)
    assert_equal(result, expected)
    result.backward(gradient.to(BF16))
    expected.backward(gradient.double())
    for leaf, other in zip(ours, exact, strict=True):
        assert_equal(leaf.grad, other.grad)


def test_another_shape_is_refused():
    a = torch.zeros(8, 8, dtype=BF16)
    with ck.simulate("sm_90a"), pytest.raises(ValueError, match=r"residual has shape \(8,\)"):
        ck.gemm(a, a, residual=a[0])


@pytest.mark.parametrize("name", ["gelu", "swiglu"])
@pytest.mark.backends(*ARCHS)
def test_every_path_keeps_its_sums_for_the_backward_pass(backend, name):
    paths = epilogue_paths(backend)
    for k, config in paths if backend.arch == "sm_90a" or not backend.simulated else paths[:1]:
        a, b, bias = layer(140, 44, k, backend.device)
        a = a.unflatten(0, (2, 70))
        result, sums = eager.gemm_and_sums(a, b, bias, name, None, None, config)
        assert_equal(sums, matmul_reference(a, b).plus(bias))
        assert_equal(result, ck.gemm(a, b, bias=bias, activation=name, config=config))
