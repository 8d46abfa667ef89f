"""`ck.scatter_add_rows` against torch, through each of its kernels."""

import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.movement import rows, scatter
from cute_kernels.movement.scratch import Scratch
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.plans import fresh_view
from cute_kernels.testing import (
    Layout,
    Reference,
    assert_close,
    assert_equal,
    random_values,
    small_integers,
    strategies,
)
from cute_kernels.testing.fixtures import fuzz
from tests.movement.support import BF16, FP16, FP32, check_scatter, deterministic, indices, planning, scattered

WAYS = {
    "atomic": (FP32, "add_atomically"),
    "pooled": (BF16, "empty_pool"),
    "owned": (BF16, "empty_pool"),
    "sparing": (BF16, "add_marked"),
    "binned": (BF16, "add_binned"),
    "scanned": (BF16, "add_scanned"),
    "sorted": (BF16, "add_groups"),
}
every_way = pytest.mark.parametrize("way", WAYS)


def through(way, *patches):
    return planning((scatter, "choose", lambda methods: way), *patches)


@every_way
@fuzz(
    simulated=6,
    gpu=15,
    count=strategies.sizes((8, 32), maximum=140),
    targets=strategies.sizes((8, 256), maximum=300),
    row=st.lists(strategies.sizes((8,), maximum=17), max_size=2),
    skewed=st.booleans(),
    choices=st.data(),
)
def test_any_layouts(backend, way, count, targets, row, skewed, choices):
    align = choices.draw(st.sampled_from([8, 1]))
    out = choices.draw(strategies.layouts((targets, *row), writable=True, align=align))
    src = choices.draw(strategies.layouts((count, *row), align=align))
    with through(way) as kernels:
        check_scatter(out, indices(count, targets, backend.device, skewed=skewed), src, WAYS[way][0])
    assert WAYS[way][1] in kernels


@pytest.mark.backends("sm_80", "sm_100a")
@pytest.mark.parametrize("count", [70, 1100])
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(FP32, FP32), (BF16, BF16), (FP16, FP32)], ids=str)
def test_types_and_weights(backend, count, dtype, weight_dtype):
    index = indices(count, 20, backend.device, dtype=torch.int32, skewed=True)
    check_scatter((20, 8), index, (count, 8), dtype, weight_dtype)


@fuzz(
    simulated=6,
    gpu=40,
    count=strategies.sizes((128, 1024), minimum=1000, maximum=5000),
    targets=st.sampled_from([1, 3, 255, 256, 257, 4000, 70000]),
    skewed=st.booleans(),
)
def test_sorts_of_several_blocks_and_passes(backend, count, targets, skewed):
    with through("sorted"):
        check_scatter((targets, 8), indices(count, targets, backend.device, skewed=skewed), (count, 8), BF16)


@pytest.mark.parametrize("sizes", [(32, 32, 64), (31, 33, 1, 63, 65), (1, 200), (97,)], ids=str)
def test_groups_that_meet_the_ends_of_chunks(backend, sizes):
    index = torch.repeat_interleave(torch.tensor(sizes)).flip(0).to(backend.device)
    with through("sorted"):
        check_scatter((len(sizes), 8), index, (len(index), 8), BF16)


@pytest.mark.parametrize("weight_dtype", [None, FP32])
@pytest.mark.parametrize(("count", "targets", "width"), [(4500, 5000, 8), (1100, 3, 37), (300, 40, 300)])
def test_bins_of_long_lists_and_crowded_targets(backend, count, targets, width, weight_dtype):
    index = indices(count, targets, backend.device, skewed=True)
    with through("binned"):
        check_scatter((targets, width), index, (count, width), BF16, weight_dtype)


@pytest.mark.backends("sm_90a", "sm_100a")
@pytest.mark.parametrize(("count", "targets", "width"), [(1, 1, 8), (23, 9, 300), (801, 700, 12), (790, 5, 132)])
def test_bulk_reductions(backend, count, targets, width):
    out, src = (Layout((n, width), (width + pad, 1), 4) for n, pad in ((targets, 4), (count, 8)))
    with through("bulk") as kernels:
        check_scatter(out, indices(count, targets, backend.device, skewed=True), src, FP32)
    assert "add_pieces" in kernels


@every_way
def test_more_threads_than_32_bits_count(backend, way):
    with through(way, (rows, "MAX_UNITS", 40)):
        check_scatter((30, 24), indices(101, 30, backend.device, skewed=True), (101, 24), WAYS[way][0])


@every_way
def test_skipped_rows_may_hold_nan(backend, way):
    dtype, index = WAYS[way][0], torch.tensor([2, -1, 2, 4, 0] * 20, device=backend.device)
    out, src = (small_integers((n, 8), dtype, device=backend.device) for n in (4, 100))
    weights = torch.ones(100, device=backend.device)
    src[1::5], weights[3::5] = torch.nan, torch.inf
    expected = scattered(out, index, src)
    with through(way):
        assert_equal(ck.scatter_add_rows(out, index, src, weights=weights), expected)


@pytest.mark.parametrize("way", [way for way in WAYS if WAYS[way][0] == BF16])
def test_16_bit_rows_are_summed_in_float32(backend, way):
    """Adding 1 to 256 in bfloat16 changes nothing."""
    out, src = (torch.ones(n, 8, dtype=BF16, device=backend.device) for n in (2, 600))
    with through(way):
        ck.scatter_add_rows(out, torch.zeros(600, dtype=torch.int64, device=backend.device), src)
    assert_equal(out, torch.tensor([[601.0], [1.0]], device=backend.device).expand(2, 8))


@every_way
@pytest.mark.parametrize("count", [5, 50])
def test_rows_that_no_index_names_keep_their_bits(backend, way, count):
    out, src = (torch.full((n, 8), x, dtype=WAYS[way][0], device=backend.device) for n, x in ((9, -0.0), (count, 1)))
    with through(way):
        ck.scatter_add_rows(out, torch.zeros(count, dtype=torch.int64, device=backend.device), src)
    assert (out[0] == count).all()
    assert out[1:].signbit().all()


@pytest.mark.parametrize("count", [300, 1500])
def test_deterministic_sums(backend, count):
    index, src = indices(count, 9, backend.device, skewed=True), random_values((count, 4), FP32, device=backend.device)
    with deterministic(), planning() as kernels:
        first, second = (ck.scatter_add_rows(src.new_zeros(9, 4), index, src) for _ in range(2))
    assert "add_atomically" not in kernels
    assert torch.equal(first, second)
    zeros = torch.zeros_like(first)
    assert_close(first, Reference(scattered(zeros, index, src), scattered(zeros, index, src.abs()) * count * 2**-24))


def test_a_small_job_needs_little_memory_however_large_out_is():
    out, index, src = fresh_view((2**30, 8), BF16), fresh_view((2000,), torch.int64), fresh_view((2000, 8), BF16)
    scratch = Scratch()
    assert scatter.launches(out, index, src, None, False, scratch, Device("sm_90a", 132))
    assert sum(scratch.buffers().values()) < 100_000


@pytest.mark.parametrize(("shape", "count"), [((0, 8), 5), ((4, 8), 0), ((4, 0), 5)])
def test_empty_tensors(backend, shape, count):
    check_scatter(shape, indices(count, shape[0], backend.device), (count, shape[1]), BF16)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_src_may_lie_in_out(backend, dtype):
    out, index = small_integers((300, 8), dtype, device=backend.device), indices(300, 300, backend.device)
    expected = scattered(out, index, out, out[:, 0])
    assert_equal(ck.scatter_add_rows(out, index, out, weights=out[:, 0]), expected)
