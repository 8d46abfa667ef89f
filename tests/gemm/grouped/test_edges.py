"""Empty and tiny groups, bad offsets and indices, and the errors."""

from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from cute_kernels.testing import Layout, assert_equal
from tests.gemm.grouped.support import ARCHS, Product, exact, layer, rows, sums
from tests.gemm.support import BF16, E4M3, FP32

pytestmark = pytest.mark.backends(sm_count=2)
both_kinds = pytest.mark.parametrize("kind", [rows, sums])


@both_kinds
@pytest.mark.parametrize(("sizes", "spare"), [([5, 0, 130, 0], 3), ([0, 0, 0], 9), ([0, 0], 0), ([8, 1, 0, 5], 0)])
def test_empty_and_small_groups(backend, kind, sizes, spare):
    kind(sizes, 24, 16, spare=spare).check(backend.device)


def test_an_invalid_index_takes_no_other_rows_scale(backend):
    a, b = (torch.ones(shape, device=backend.device).to(E4M3) for shape in ((3, 16), (1, 8, 16)))
    index, offsets = (torch.tensor(values, device=backend.device) for values in ([-1, 2, 3], [3]))
    scale = torch.tensor([[torch.nan], [torch.inf], [2]], device=backend.device)
    result = ck.grouped_gemm(a, b.mT, offsets, index=index, scale_a=scale, scale_b=scale[2])
    assert result.tolist() == [[0] * 8, [64] * 8, [0] * 8]


@pytest.mark.parametrize("k", [16, 144])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_a_scale_that_all_rows_share_survives_an_invalid_first_index(backend, activation, k):
    a, b = (torch.ones(shape, device=backend.device).to(E4M3) for shape in ((1, k), (1, 16, k)))
    index, offsets = (torch.tensor(values, device=backend.device) for values in ([-1, 0], [2]))
    scales = {"scale_a": torch.full((1, 1 + k // 128), 2.0, device=backend.device), "scale_b": index[:1] + 2.0}
    result = ck.grouped_gemm(a, b.mT, offsets, index=index, activation=activation, out_dtype=FP32, **scales)
    assert result[:, 0].tolist() == [0, (2 * k) ** (2 if activation else 1)]


@both_kinds
@pytest.mark.parametrize("offsets", [(30, 10, 20, 35), (-5, 7, 2**31 - 1, 3), (-(2**31), -1, -1, -1)])
def test_bad_offsets_are_clamped(backend, kind, offsets):
    replace(kind([10] * 4, 24, 16), offsets=offsets).check(backend.device)


@both_kinds
def test_more_groups_than_lanes(backend, kind):
    count = 70 if backend.simulated else 8192
    kind([3 * (i % 7 == 0) for i in range(count)], 8, 8, spare=1).check(backend.device)


@pytest.mark.parametrize("along_k", [False, True])
def test_no_group_sees_its_neighbours(backend, along_k):
    a, b, offsets, _ = layer([8, 1, 0, 5], 24, 16, backend.device, spare=2)
    a[8], a[14:] = torch.nan, torch.inf
    a, b = (a.T, a) if along_k else (a, b)
    assert_equal(ck.grouped_gemm(a, b, offsets), exact(a, b, offsets))


@pytest.mark.backends(*ARCHS, sm_count=2)
def test_invalid_indices_gather_zeros(backend):
    index = (3, -1, 20, 2**31 - 1, 2**32, 19, 0, 0, -(2**40))
    product = replace(rows([4, 5], 24, 75, bias=True), a=Layout.dense((20, 75), pitch=8))
    replace(product, index=index, index_dtype=torch.int64).check(backend.device)


def test_no_terms_leave_the_bias(backend):
    rows([4, 0, 5], 24, 0, spare=2, bias=True).check(backend.device)
    Product(Layout.dense((0, 16)), Layout.dense((1, 16, 24)), (3,), (0, 1, 2), Layout.dense((1, 24))).check(
        backend.device
    )


@pytest.mark.parametrize(("sizes", "n"), [([], 8), ([3], 0)])
def test_empty_weights(backend, sizes, n):
    rows(sizes, n, 16, spare=5).check(backend.device)


@pytest.mark.parametrize("n", [1, 21])
def test_rows_that_tma_cannot_store(backend, n):
    rows([8, 1, 0, 25], n, 16, spare=3, out_dtype=FP32).check(backend.device)


@pytest.mark.backends(*ARCHS, sm_count=2)
def test_a_gate(backend):
    rows([8, 0, 25], 48, 16, spare=3, k_major=False, bias=True, activation="swiglu").check(backend.device)


def test_a_function_leaves_the_last_rows_zero(backend):
    a, b, offsets, _ = layer([8, 5], 24, 16, backend.device, spare=2)
    expected = exact(a, b, offsets)
    expected[:13] = 2 * expected[:13] + 1
    assert_equal(ck.grouped_gemm(a, b, offsets, activation=lambda x: 2 * x + 1), expected)


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


FP8, ONE = {"a": zeros(4, 16, dtype=E4M3), "b": zeros(2, 16, 8, dtype=E4M3)}, torch.ones(())


@pytest.mark.backends(gpu=False)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": None}, TypeError, "a is a NoneType"),
        ({"b": zeros(2, 16, 8, dtype=torch.float16)}, TypeError, "b has dtype torch.float16"),
        ({"b": zeros(2, 8, 16)}, ValueError, r"a has shape \(4, 16\) and b \(2, 8, 16\)"),
        ({"offsets": [2, 4]}, TypeError, "offsets is a list"),
        ({"offsets": torch.tensor([2.0, 4])}, TypeError, "offsets has dtype torch.float32"),
        ({"offsets": torch.tensor([0, 2, 4])}, ValueError, "offsets has 3 elements and b has 2 groups"),
        ({"offsets": torch.tensor([2, 4], device="meta")}, ValueError, "offsets is on meta"),
        ({"index": torch.tensor([[0]])}, ValueError, r"index has shape \(1, 1\)"),
        ({"bias": zeros(8)}, ValueError, r"bias has shape \(8,\)"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
        ({"activation": "swiglu", "b": zeros(2, 16, 7)}, ValueError, "an even number of columns"),
        ({"activation": "relu", "b": zeros(16, 8)}, ValueError, "activation is given and b is a matrix"),
        (FP8, TypeError, "no scales; pass scale_a and scale_b"),
        (FP8 | {"scale_a": ONE}, TypeError, "scale_b is a NoneType"),
        (FP8 | {"scale_a": ONE, "scale_b": torch.ones(1, 8)}, ValueError, r"scale_b has shape \(1, 8\)"),
        (FP8 | {"scale_a": ONE, "scale_b": torch.ones((), requires_grad=True)}, RuntimeError, "scale_b requires a"),
        ({"scale_a": ONE, "scale_b": ONE}, TypeError, "a has dtype torch.bfloat16"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype is torch.int32"),
        ({"config": [1]}, TypeError, "config is"),
        ({"config": ck.GemmConfig(ck.Tiling(64, 64), global_split=2)}, ValueError, "no split of K"),
        ({"b": zeros(8193, 16, 1), "offsets": zeros(8193, dtype=torch.int32)}, ValueError, "8193 groups"),
        ({"a": zeros(1, 16).expand(2**30, 16)}, ValueError, "keep every size within"),
    ],
)
def test_errors_name_the_argument(backend, change, error, message):
    arguments = {"a": zeros(4, 16), "b": zeros(2, 16, 8), "offsets": torch.tensor([2, 4])}
    with pytest.raises(error, match=message):
        ck.grouped_gemm(**{**arguments, **change})


@pytest.mark.backends("sm_80", "sm_120a", gpu=False)
def test_other_gpus_are_refused(backend):
    with pytest.raises(ValueError, match=f"architecture {backend.arch}"):
        ck.grouped_gemm(*layer([4], 8, 8, "cpu")[:3])
