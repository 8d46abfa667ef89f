"""The planned steps of an eager training call."""

import weakref

import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.gemm.column_sums import column_sums
from cute_kernels.testing import assert_equal, matmul_reference, small_integers, strategies
from cute_kernels.testing.fixtures import fuzz
from tests.gemm.support import BF16, FP32, operands
from tests.movement.support import guarded


@fuzz(
    simulated=6,
    gpu=60,
    shape=st.lists(strategies.sizes((8,), maximum=24), min_size=1, max_size=3),
    dtype=st.sampled_from([BF16, FP32]),
    choices=st.data(),
)
def test_column_sums_of_any_layout(backend, shape, dtype, choices):
    layout = choices.draw(strategies.layouts(tuple(shape), align=choices.draw(st.sampled_from([8, 1]))))
    x = guarded(layout, dtype, backend.device, small_integers).tensor
    assert_equal(column_sums(x, FP32), x.double().reshape(-1, shape[-1]).sum(0))


@pytest.mark.parametrize("shape", [(2, 1100, 72), (2100, 9)], ids=str)
def test_column_sums_of_several_bands(backend, shape):
    x = small_integers(shape, BF16, device=backend.device)
    assert_equal(column_sums(x, BF16), x.double().flatten(0, -2).sum(0))


def test_column_sums_of_too_many_rows_are_refused(backend):
    x = torch.ones((), device=backend.device).expand(2**16, 2**15, 1)
    with pytest.raises(ValueError, match=r"the result has shape \(65536, 32768, 1\); for a bias's gradient"):
        column_sums(x, FP32)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.transpose(0, 1).contiguous().transpose(0, 1)])
def test_a_plan_serves_later_calls(backend, view):
    """The second view cannot merge its batches into K, so each call copies it."""
    for seed in range(2):
        shapes = [(2, 8, 16), (8, 16), (2, 8, 8)]
        x, weight, gradient = (
            small_integers(s, BF16, device=backend.device, seed=seed + 2 * i) for i, s in enumerate(shapes)
        )
        x, weight = view(x).requires_grad_(), weight.requires_grad_()
        of_x, of_weight = torch.autograd.grad(ck.gemm(x, weight.T), (x, weight), gradient)
        assert_equal(of_x, matmul_reference(gradient, weight.detach()))
        assert_equal(of_weight, matmul_reference(gradient.flatten(0, 1).T, x.detach().flatten(0, 1)))
        assert of_weight.is_contiguous()


def test_the_input_of_a_frozen_weight_is_not_kept(backend):
    a, b = operands(8, 8, 8, backend.device)
    hidden = a.requires_grad_() * 1
    result, kept = ck.gemm(hidden, b), weakref.ref(hidden)
    del hidden
    assert kept() is None
    result.backward(torch.ones_like(result))
    assert_equal(a.grad, matmul_reference(torch.ones_like(result), b.T))


@pytest.mark.parametrize("autocast", [False, True])
def test_wrong_arguments_are_named(backend, autocast):
    a, b = operands(8, 8, 8, backend.device)
    a = (a.float() if autocast else a).requires_grad_()
    with torch.autocast(backend.device.type, BF16, enabled=autocast):
        for options, message in [
            ({"bias": [1.0]}, "bias is a list"),
            ({"out_dtype": "half"}, "out_dtype is 'half'"),
            ({"config": 3}, "config is 3"),
            ({"activation": "gelu", "residual": b[:4]}, "residual has shape"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                ck.gemm(a, b, **options)


def test_the_gradients_operators_pass_opcheck(backend):
    x = small_integers((2, 8, 16), BF16, device=backend.device)
    torch.library.opcheck(torch.ops.cute_kernels.column_sums, (x, FP32))
    torch.library.opcheck(torch.ops.cute_kernels.operand_gradient, (x, x[..., :8], [8, 16], False, True, FP32))


@pytest.mark.backends(simulated=False)
def test_calls_of_one_shape_keep_their_own_plans(backend):
    pool, bias = (small_integers(shape, BF16, device=backend.device) for shape in [(2, 64 * 128 + 8), (130,)])
    views = [
        lambda x: x[: 64 * 64].view(64, 64),
        lambda x: x[: 64 * 64].view(64, 64).T,
        lambda x: x[1 : 64 * 64 + 1].view(64, 64),
        lambda x: x[:-8].view(64, 128)[:, 64:],
        lambda x: x[: 64 * 64].view(64, 64).half(),
    ]
    for view in views * 2:
        a, b = view(pool[0]), view(pool[1])
        assert_equal(ck.gemm(a, b), matmul_reference(a, b))
        for added in (bias[:64], bias[1:65], bias[:128:2], bias[:64].float()):
            assert_equal(ck.gemm(a, b, bias=added), matmul_reference(a, b).plus(added))
    a = views[0](pool[0])
    with pytest.raises(ValueError, match="lazily negated"):
        ck.gemm(torch._neg_view(a), a)
    with pytest.raises(ValueError, match="b is on cpu"):
        ck.gemm(a, a.cpu())
