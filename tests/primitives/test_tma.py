"""Tiled and im2col tensor copies, compared byte for byte with the boxes that the PTX ISA defines."""

import itertools
import math
from dataclasses import replace

import cutlass
import cutlass.cute as cute
import pytest
import torch
from hypothesis import strategies as st

from cute_kernels.testing import Guarded, assert_equal, random_values, small_integers, strategies
from cute_kernels.testing.fixtures import fuzz
from primitives import cache, cluster, mbarrier, smem, tensor_map, threads, tma
from tests.primitives.support import (
    INTEGERS,
    as_bytes,
    barrier,
    data,
    download,
    run,
    set_up_barriers,
    swizzled,
    thread,
    upload,
    wait,
)

SECOND_TILE = 32 * 1024
OUTER_SIDES = {1: (), 2: (19,), 3: (5, 3), 4: (3, 1, 4), 5: (2, 3, 2, 2)}
RANKS_AND_SWIZZLES = list(itertools.product(range(1, 6), (0, 32, 64, 128)))


def box_of(rank, swizzle, dtype):
    return ((swizzle or 48) // dtype.itemsize, *OUTER_SIDES[rank])


@cute.kernel
def load_twice(map, coords, offsets, sender, mask, before, own, shared):
    """Every block loads the box for itself, and block `sender` multicasts it over the bytes `before`."""
    set_up_barriers(2)
    upload(before, SECOND_TILE)
    cluster.sync()
    if thread() == 0:
        tma.prefetch_map(map)
        tma.prefetch(map, coords, offsets=offsets)
        mbarrier.arrive_expect(barrier(0), map.nbytes)
        tma.load(smem.tile(data(), map), map, coords, barrier(0), offsets=offsets)
        mbarrier.arrive_expect(barrier(1), (mask >> cluster.rank() & 1) * map.nbytes)
        if cluster.rank() == sender:
            tile = data(SECOND_TILE)
            tma.load(tile, map, coords, barrier(1), offsets=offsets, multicast=mask, policy=cache.EVICT_FIRST)
    wait(barrier(0))
    wait(barrier(1))
    download(own)
    download(shared, SECOND_TILE)
    cluster.sync()


def check_loads(backend, draw, map, coords, expected, offsets=None):
    blocks = draw(st.sampled_from([2, 4, 1]))
    sender, mask = draw(st.integers(0, blocks - 1)), draw(st.integers(1, 2**blocks - 1))
    before = random_values((map.nbytes,), torch.uint8, device=backend.device)
    own, shared = (Guarded((blocks, map.nbytes), torch.uint8, device=backend.device) for _ in range(2))
    run(load_twice, map, coords, offsets, sender, mask, before, own.tensor, shared.tensor, cluster=blocks)
    image = swizzled(expected, map.swizzle)
    assert_equal(own.tensor, image.expand(blocks, -1))
    assert_equal(shared.tensor, torch.stack([image if mask >> i & 1 else before.cpu() for i in range(blocks)]))
    own.check()
    shared.check()


def places(shape, indices):
    """Which of the places that `indices` (outermost first) name lie inside `shape`, and their indices."""
    indices = torch.broadcast_tensors(*indices)
    inside = torch.stack([(i >= 0) & (i < size) for i, size in zip(indices, shape, strict=True)]).all(0)
    return inside, tuple(i[inside] for i in indices)


def gathered(values, indices):
    inside, where = places(values.shape, indices)
    bits = values.view(INTEGERS[values.element_size()])
    result = torch.zeros(inside.shape, dtype=bits.dtype)
    result[inside] = bits[where]
    return result


def box_indices(coords, box, steps=None):
    sides = zip(coords, box, steps or [1] * len(box), strict=True)
    return torch.meshgrid([torch.arange(at, at + side, step) for at, side, step in sides][::-1], indexing="ij")


def filled(backend, draw, layout, dtype, fill=random_values):
    values = fill(layout.shape, dtype, seed=draw(strategies.seeds()))
    return values, Guarded(layout, dtype, device=backend.device, values=values)


def check_tiled_load(backend, draw, case, steps=None, atom_for=None):
    values, source = filled(backend, draw, case.layout, case.dtype)
    map = tensor_map.tiled(source.tensor, case.box, swizzle=case.swizzle, steps=steps, atom_for=atom_for)
    check_loads(backend, draw, map, case.coords, gathered(values, box_indices(case.coords, case.box, steps)))


@pytest.mark.parametrize(("rank", "swizzle"), RANKS_AND_SWIZZLES)
@fuzz(simulated=6, gpu=40, choices=st.data())
def test_load_prefetch_and_multicast(backend, rank, swizzle, choices):
    dtype = strategies.COPY_TYPES[RANKS_AND_SWIZZLES.index((rank, swizzle)) % len(strategies.COPY_TYPES)]
    case = choices.draw(strategies.tensor_maps(dtype=dtype, box=box_of(rank, swizzle, dtype), swizzle=swizzle))
    check_tiled_load(backend, choices.draw, case)


@fuzz(simulated=4, gpu=12, case=strategies.tensor_maps(), choices=st.data())
def test_load_of_any_box(backend, case, choices):
    check_tiled_load(backend, choices.draw, case)


@fuzz(case=strategies.tensor_maps(dtype=torch.float32, box=(8, 7, 6)), choices=st.data())
def test_load_with_steps(backend, case, choices):
    check_tiled_load(backend, choices.draw, case, steps=(1, 2, 3))


@pytest.mark.parametrize("box", [(16,), (16, 5, 3), (16, 4, 1, 1)])
@fuzz(gpu=20, choices=st.data())
def test_load_through_an_atom(backend, box, choices):
    case = choices.draw(strategies.tensor_maps(dtype=torch.float32, box=box, swizzle=64))
    check_tiled_load(backend, choices.draw, case, atom_for="load")


@cute.kernel
def load_and_index(map, coords, out):
    tile = smem.tile(data(), map)
    set_up_barriers(1)
    if thread() == 0:
        mbarrier.arrive_expect(barrier(), map.nbytes)
        tma.load(tile, map, coords, barrier())
    wait(barrier())
    for column in range(out.shape[1]):
        out[thread(), column] = tile[thread(), column]


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_tile_is_indexed_like_the_tensor_and_can_be_filled_with_nan(backend, swizzle):
    width = (swizzle or 48) // 4
    source = random_values((30, width), torch.float32, device=backend.device)
    out = torch.zeros(32, width, device=backend.device)
    run(load_and_index, tensor_map.tiled(source, (width, 32), swizzle=swizzle, nan_fill=True), (4, -1), out, block=32)
    assert_equal(out, torch.nn.functional.pad(source[:, 4:], (0, 4, 1, 1), value=torch.nan))


@cute.kernel
def store_tile(map, coords, image, add):
    upload(image)
    if thread() == 0:
        if cutlass.const_expr(add is None):
            tma.store(map, coords, data(), policy=cache.EVICT_LAST)
        elif add:
            tma.reduce_add(map, coords, smem.tile(data(), map))
        else:
            tma.store(map, coords, smem.tile(data(), map))
        tma.store_commit()
        tma.store_wait(written=add is None)
    threads.sync()


def check_store(backend, draw, layout, dtype, make_map, coords, indices, add):
    """The last 16 bytes of a row may be written whole, so the guard bands start after them."""
    width, unit = layout.shape[-1], 16 // dtype.itemsize
    padded = replace(layout, shape=(*layout.shape[:-1], -(-width // unit) * unit))
    expected, destination = filled(backend, draw, padded, dtype, small_integers)
    expected, map = expected[..., :width].double(), make_map(destination.tensor[..., :width])
    inside, where = places(layout.shape, indices)
    tile = small_integers(inside.shape, dtype, seed=draw(strategies.seeds()), limit=100)
    run(store_tile, map, coords, swizzled(tile, map.swizzle).to(backend.device), add)
    expected[where] = tile.double()[inside] + (expected[where] if add else 0)
    assert_equal(destination.tensor[..., :width], expected)
    destination.check()


@pytest.mark.parametrize(("rank", "swizzle"), RANKS_AND_SWIZZLES)
@fuzz(simulated=4, gpu=30, choices=st.data())
def test_store_and_reduce_add(backend, rank, swizzle, choices):
    kinds = [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.uint32, torch.uint64, torch.uint8]
    kind = kinds[RANKS_AND_SWIZZLES.index((rank, swizzle)) % len(kinds)]
    dtype = kind if kind.is_signed else INTEGERS[kind.itemsize]
    case = choices.draw(
        strategies.tensor_maps(dtype=dtype, box=box_of(rank, swizzle, dtype), swizzle=swizzle, store=True)
    )
    indices = box_indices(case.coords, case.box)
    for add in [None] if kind == torch.uint8 else [False, True]:
        check_store(
            backend, choices.draw, case.layout, dtype, lambda x: case.map(x.view(kind)), case.coords, indices, add
        )


def draw_run(draw, dtype, channels, pixels, lower, upper, steps):
    """A tensor's layout, a run's first coordinates, and the (n, d, h, w, c) of all its elements."""
    unit = 16 // dtype.itemsize
    sizes = [draw(st.integers(1, 7)) + max(low - high, 0) for low, high in zip(lower, upper, strict=True)]
    shape = (draw(st.integers(1, 3)), *sizes[::-1], unit * draw(st.integers(1, 2 * channels // unit)))
    axes = [range(low, size + high, step) for size, low, high, step in zip(sizes, lower, upper, steps, strict=True)]
    first = draw(st.integers(0, shape[0] * math.prod(map(len, axes)) - 1))
    positions = list(itertools.islice(itertools.product(range(shape[0] + pixels), *axes[::-1]), first, first + pixels))
    channel = unit * draw(st.integers(0, shape[-1] // unit - 1))
    indices = [*torch.tensor(positions).T[:, :, None], torch.arange(channel, channel + channels)]
    layout = draw(strategies.layouts(shape, writable=True, align=unit, permuted=False))
    return layout, (channel, *positions[0][::-1]), indices


@pytest.mark.parametrize(
    ("dtype", "swizzle", "pixels", "lower", "upper", "steps"),
    [
        (torch.bfloat16, 0, 16, (0,), (0,), (1,)),
        (torch.float32, 64, 24, (-2,), (-1,), (3,)),
        (torch.bfloat16, 128, 128, (-1, -1), (-1, -1), (1, 1)),
        (torch.uint8, 32, 40, (-2, 0), (1, -2), (2, 1)),
        (torch.float16, 128, 32, (-1, -1, -1), (-1, -1, -1), (1, 1, 1)),
        (torch.float32, 0, 56, (0, -1, -2), (-2, 1, 0), (1, 3, 2)),
    ],
)
@fuzz(simulated=8, choices=st.data())
def test_im2col_load_prefetch_and_multicast(backend, dtype, swizzle, pixels, lower, upper, steps, choices):
    channels = (swizzle or 16) // dtype.itemsize
    layout, coords, indices = draw_run(choices.draw, dtype, channels, pixels, lower, upper, steps)
    offsets = tuple(choices.draw(st.integers(0, 3)) for _ in steps)
    for dim, offset in enumerate(offsets):
        indices[-2 - dim] = indices[-2 - dim] + offset
    values, source = filled(backend, choices.draw, layout, dtype)
    map = tensor_map.im2col(source.tensor, channels, pixels, lower=lower, upper=upper, steps=steps, swizzle=swizzle)
    check_loads(backend, choices.draw, map, coords, gathered(values, indices), offsets)


@pytest.mark.parametrize(("rank", "swizzle"), [(3, 0), (4, 128), (5, 64)])
@fuzz(choices=st.data())
def test_im2col_store(backend, rank, swizzle, choices):
    channels, zeros = (swizzle or 16) // 2, (0,) * (rank - 2)
    layout, coords, indices = draw_run(choices.draw, torch.float16, channels, 24, zeros, zeros, (1,) * (rank - 2))

    def make_map(tensor):
        return tensor_map.im2col(tensor, channels, 24, swizzle=swizzle)

    check_store(backend, choices.draw, layout, torch.float16, make_map, coords, indices, None)


@cute.kernel
def gather_in_pairs(rows_map, box_map, column, rows, out, cta_group: cutlass.Constexpr):
    """Each block gathers 8 rows and then loads a box. In a pair, all of it is credited to the even block."""
    set_up_barriers(1)
    cluster.sync()
    credited = barrier() if cutlass.const_expr(cta_group != 2) else cluster.peer(barrier(), 0)
    if thread() == 0:
        if cutlass.const_expr(cta_group != 2) or cluster.rank() == 0:
            mbarrier.arrive_expect(barrier(), (1 + (cta_group == 2)) * (8 * rows_map.nbytes + box_map.nbytes))
        for i in cutlass.range_constexpr(2):
            four, tile = rows[4 * i : 4 * i + 4], data(4 * i * rows_map.nbytes)
            tma.gather4(tile, rows_map, column, four, credited, cta_group=cta_group, policy=cache.EVICT_LAST)
        tma.load(data(1024), box_map, (column, cluster.rank()), credited, cta_group=cta_group)
    if cutlass.const_expr(cta_group != 2) or cluster.rank() == 0:
        wait(barrier())
    cluster.sync()
    download(out)


@pytest.mark.backends("sm_100a")
@pytest.mark.parametrize("cta_group", [None, 1, 2])
@fuzz(rows=st.tuples(*[st.integers(-2, 22)] * 8), column=st.sampled_from([0, 8, 64, -16]))
def test_gather4_and_loads_in_pairs(backend, cta_group, rows, column):
    values = random_values((20, 96), torch.bfloat16)
    source, out = values.to(backend.device), torch.zeros(2, 2048, dtype=torch.uint8, device=backend.device)
    maps = [tensor_map.tiled(source, (64, height), swizzle=128) for height in (1, 8)]
    run(gather_in_pairs, *maps, column, rows, out, cta_group, cluster=2)
    for block in range(2):
        wanted = torch.tensor([*rows, *range(block, block + 8)])[:, None]
        expected = gathered(values, [wanted, torch.arange(column, column + 64)])
        assert_equal(out[block], swizzled(as_bytes(expected), 128))
