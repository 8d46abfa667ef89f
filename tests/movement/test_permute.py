"""`ck.permute` against torch, through each of its kernels."""

import math

import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.movement import copies, move, transpose
from cute_kernels.testing import Layout, random_values, strategies
from cute_kernels.testing.fixtures import fuzz
from tests.movement.support import BF16, INTEGERS, as_if_large, check_permute, planning

every_width = pytest.mark.parametrize("dtype", INTEGERS)


@st.composite
def permutations(draw, *, ranks=(1, 5), elements=40_000, multiple=1):
    rank = draw(st.integers(*ranks))
    shape = []
    for later in reversed(range(rank)):
        room = max(elements // math.prod(shape) // 2**later, multiple)
        shape.append(draw(strategies.sizes((4, 32, 64), maximum=min(room, 300), multiple=multiple)))
    return tuple(draw(st.permutations(shape))), tuple(draw(st.permutations(range(rank))))


@every_width
@pytest.mark.parametrize("large", [False, True])
@fuzz(simulated=12, gpu=15, case=permutations(), choices=st.data())
def test_any_layouts(backend, dtype, large, case, choices):
    shape, dims = case
    layout = choices.draw(strategies.layouts(shape))
    out = choices.draw(st.none() | strategies.layouts([shape[dim] for dim in dims], writable=True))
    with as_if_large() if large else planning():
        check_permute(layout, dims, dtype, backend.device, out)


@every_width
@fuzz(simulated=10, gpu=40, case=permutations(ranks=(2, 3), elements=100_000, multiple=16), choices=st.data())
def test_layouts_that_tma_can_describe(backend, dtype, case, choices):
    shape, dims = case
    layout = choices.draw(strategies.layouts(shape, align=16))
    out = choices.draw(strategies.layouts([shape[dim] for dim in dims], writable=True, align=16))
    with as_if_large():
        check_permute(layout, dims, dtype, backend.device, out)


@pytest.mark.parametrize(
    ("dtype", "tile"), [(dtype, tile) for dtype in INTEGERS for tile in transpose.TILES[dtype.itemsize]], ids=str
)
def test_each_tile_shape_at_ragged_edges(backend, dtype, tile):
    side = 128 // dtype.itemsize
    layout = Layout.dense((2, 2 * side * tile[1] - 16 // dtype.itemsize, 2 * side * tile[0] - 3), pitch=16)
    with planning((transpose, "TILES", {dtype.itemsize: [tile]}), (copies, "FEW_UNITS", 0)) as kernels:
        check_permute(layout, (0, 2, 1), dtype, backend.device)
    assert kernels == {"transpose_tiles"}


ROUTES = {
    "a short Y": ((2, 4, 3, 32, 64), (0, 4, 2, 1, 3), "transpose_tiles"),
    "a short X and Y": ((3, 8, 2, 16, 8, 16), (2, 0, 5, 4, 1, 3), "transpose_tiles"),
    "five axes": ((2, 3, 2, 64, 128), (2, 1, 0, 4, 3), "transpose_tiles"),
    "six axes": ((2, 2, 3, 2, 64, 64), (3, 2, 1, 0, 5, 4), "copy_tiles"),
    "twelve axes": ((2,) * 12, (5, 0, 11, 3, 8, 1, 10, 6, 2, 9, 7, 4), "copy_tiles"),
    "odd pitches": ((131, 77), (1, 0), "copy_tiles"),
    "to 3 channels last": ((2, 3, 50, 41), (0, 2, 3, 1), "copy_tiles"),
    "from 3 channels last": ((2, 50, 41, 3), (0, 3, 1, 2), "copy_tiles"),
    "short runs": ((70, 50, 3), (1, 0, 2), "copy_tiles"),
    "runs of one vector": ((70, 50, 8), (1, 0, 2), "copy_tiles"),
    "long runs": ((2, 9, 5, 128), (0, 2, 1, 3), "copy_units"),
}


@pytest.mark.backends("sm_80", "sm_90a", "sm_100a")
@pytest.mark.parametrize(("shape", "dims", "kernel"), ROUTES.values(), ids=ROUTES)
def test_each_kind_of_shape(backend, shape, dims, kernel):
    with as_if_large() as kernels:
        check_permute(shape, dims, torch.int16, backend.device)
    assert kernels == {"copy_tiles" if kernel == "transpose_tiles" and backend.arch.startswith("sm_8") else kernel}


def test_a_store_does_not_spill_past_a_row(backend):
    with as_if_large():
        check_permute((470, 128), (1, 0), torch.int16, backend.device, Layout((128, 470), (512, 1)))


@pytest.mark.parametrize("dims", [(0, 1), (1, 0)])
def test_a_move_too_large_for_one_launch(backend, dims):
    with planning((move, "MAX_UNITS", 1000)):
        check_permute((75, 88), dims, torch.int64, backend.device)
        check_permute((3, 35, 40), (0, 1 + dims[0], 1 + dims[1]), torch.int64, backend.device)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e5m2, torch.float8_e8m0fnu, BF16, torch.complex64])
def test_every_bit_pattern_survives(backend, dtype):
    bits = random_values((20, 30), INTEGERS[dtype.itemsize.bit_length() - 1], device=backend.device)
    result = ck.permute(bits.view(dtype), [-1, 0])
    assert (result.dtype, result.is_contiguous()) == (dtype, True)
    assert torch.equal(result.view(bits.dtype), bits.T)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (1, 1, 1)])
def test_tiny_and_empty_tensors(backend, shape):
    x, dims = random_values(shape, BF16, device=backend.device), range(len(shape))[::-1]
    assert torch.equal(ck.permute(x, dims), x.permute(tuple(dims)))


def test_out_may_be_the_input(backend):
    x = random_values((136, 136), BF16, device=backend.device)
    expected, version = x.T.clone(), x._version
    assert torch.equal(ck.permute(x, (1, 0), out=x), expected)
    assert x._version > version
