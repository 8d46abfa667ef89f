"""Tensor memory and Blackwell's multiplies, against the data-path layouts of the PTX ISA."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass import Int32
from cutlass.cute.nvgpu import OperandMajorMode
from cutlass.cute.nvgpu import tcgen05 as dsl

from cute_kernels.testing import assert_equal, random_values, strategies
from cute_kernels.testing.fixtures import fuzz
from primitives import cluster, smem, tcgen05, threads, tmem
from primitives.view import element_type
from tests.primitives.support import (
    Tile,
    accumulator_fragments,
    as_bytes,
    barrier,
    data,
    fetch,
    put,
    run,
    set_up_barriers,
    signs,
    thread,
    upload,
    wait,
)

pytestmark = pytest.mark.backends("sm_100a")

F16, BF16, F32, I32 = torch.float16, torch.bfloat16, torch.float32, torch.int32
E4M3, E5M2 = strategies.FP8_TYPES
B_AT, A_COLUMN = 32 * 1024, 256


def sync():
    tcgen05.fence_before_sync()
    cluster.sync()
    tcgen05.fence_after_sync()


@cute.jit
def allocate(cta_group: cutlass.Constexpr):
    if threads.warp_index() == 0:
        tmem.allocate(smem.dynamic(512), 512, cta_group=cta_group)
        tmem.relinquish(cta_group=cta_group)
    sync()
    return tmem.allocated(smem.dynamic(512))


@cute.jit
def free(memory, cta_group: cutlass.Constexpr):
    sync()
    if threads.warp_index() == 0:
        tmem.free(memory, 512, cta_group=cta_group)


def own_lanes(memory, column=0, lane=0):
    return tmem.at(memory, lane=(thread() & 96) + lane, column=column)


def read(source, count, shape="32x32b"):
    fragment = cute.make_rmem_tensor(count, Int32)
    tmem.load(fragment, source, shape=shape)
    tmem.wait_load(fragment)
    return fragment


@cute.kernel
def store_and_load(values, by_lane, as_accumulator, count: cutlass.Constexpr):
    memory = allocate(1)
    for i in range(256 // count):
        tmem.store(own_lanes(memory, 8 + i * count), fetch(values[thread(), None], i, count))
    tmem.wait_store()
    put(by_lane, thread(), read(own_lanes(memory, 8 + count), count))
    if cutlass.const_expr(count >= 4):
        for half in cutlass.range_constexpr(2):
            put(as_accumulator, 2 * thread() + half, read(own_lanes(memory, 8, 16 * half), count, "16x256b"))
    free(memory, 1)


@pytest.mark.parametrize("count", [1, 2, 4, 8, 16, 32, 64, 128])
def test_loads_and_stores(backend, count):
    values = random_values((128, 256), I32, device=backend.device)
    by_lane, as_accumulator = (torch.zeros(128 * n, dtype=I32, device=backend.device) for n in (count, 2 * count))
    run(store_and_load, values, by_lane, as_accumulator if count >= 4 else None, count, cluster=1)
    assert_equal(by_lane.view(128, -1), values[:, count : 2 * count])
    if count >= 4:
        warps = [accumulator_fragments(lanes, warps=1) for lanes in values[:, : 2 * count].split(32)]
        assert_equal(as_accumulator.view(128, -1), torch.cat(warps))


@dataclass(frozen=True)
class Case:
    """The tiles are those of one block. `a_from` is "shared", or how A gets to tensor memory: "store" or "copy".

    There it may have other rows for each of the `parts` of N.
    """

    sums: torch.dtype
    a: Tile
    b: Tile
    cta_group: int = 1
    a_from: str = "shared"
    negate_a: bool = False
    negate_b: bool = False
    weight_stationary: bool = False
    through_tiled_mma: bool = False
    parts: int = 1

    @property
    def shape(self):
        return self.a.rows // self.parts, self.b.rows * self.cta_group


def operands(case, memory):
    """The arguments of `tcgen05.mma`, made by this library or from the DSL's tiled MMA."""
    a, b, sums, a_memory = (
        case.a.at(data()),
        case.b.at(data(B_AT)),
        element_type(case.sums),
        tmem.at(memory, column=A_COLUMN),
    )
    if not case.through_tiled_mma:
        acc = tmem.accumulator(
            memory, case.shape, sums, cta_group=case.cta_group, weight_stationary=case.weight_stationary
        )
        if case.a_from != "shared":
            a = tmem.operand(a_memory, (case.a.rows, case.a.depth), a.element_type)
        return acc, a, b, case.cta_group
    m, n = case.a.rows * case.cta_group, case.shape[1]
    source = dsl.OperandSource.SMEM if case.a_from == "shared" else dsl.OperandSource.TMEM
    majors = (OperandMajorMode.K,) * 2
    mma = cute.make_tiled_mma(
        dsl.MmaF16BF16Op(a.element_type, sums, (m, n, 16), dsl.CtaGroup(case.cta_group), source, *majors)
    )
    acc = cute.make_tensor(memory, mma.make_fragment_C(mma.partition_shape_C((m, n))).layout)
    if case.a_from != "shared":
        layout = mma.make_fragment_A(mma.partition_shape_A((m, case.a.depth))).layout
        a = cute.make_tensor(cute.recast_ptr(a_memory, dtype=a.element_type), layout)
    if case.cta_group == 1:
        b = mma.get_slice(0).partition_B(b)
    return acc, a, b, mma


def issue(case, memory, accumulate):
    acc, a, b, cta_group = operands(case, memory)
    if case.a_from == "copy":
        tcgen05.copy(a, case.a.at(data()), cta_group=case.cta_group)
    options = {name: getattr(case, name) for name in ("negate_a", "negate_b", "weight_stationary")}
    for flag in (False, accumulate):
        tcgen05.mma(acc, a, b, accumulate=flag, cta_group=cta_group, signed=signs(case.a, case.b), **options)
    tcgen05.commit(barrier(), multicast=3 if case.cta_group == 2 else None, cta_group=case.cta_group)


@cute.kernel
def multiply_twice(a, b, out, accumulate, case: cutlass.Constexpr):
    block = cluster.rank()
    set_up_barriers(1)
    memory = allocate(case.cta_group)
    if cutlass.const_expr(case.a_from == "store"):
        row = fetch(a[block, None], thread(), case.a.depth * case.a.dtype.itemsize)
        tmem.store(own_lanes(memory, A_COLUMN), row)
        tmem.wait_store()
    else:
        upload(a[block, None])
    upload(b[block, None], B_AT)
    sync()
    if (block == 0) & (thread() == 0):
        issue(case, memory, accumulate)
    wait(barrier())
    tcgen05.fence_after_sync()
    for i in range(out.shape[2] >> 3):
        put(out[block, thread(), None], i, read(own_lanes(memory, 8 * i), 8))
    free(memory, case.cta_group)


def in_lanes(case, product):
    """The lanes that one block's result takes, and what they hold."""
    rows, lanes = len(product), torch.arange(128)
    if case.parts > 1:
        return lanes, torch.cat([band.chunk(case.parts, dim=1)[i] for i, band in enumerate(product.chunk(case.parts))])
    if rows >= 128:
        return lanes, torch.cat(product.split(128), dim=1)
    if case.cta_group == 2 or case.weight_stationary:
        return lanes, torch.cat(product.chunk(128 // rows, dim=1))
    return lanes[lanes % 32 < 16], product


LAYOUTS = [
    Case(F32, Tile(BF16, 128, 128, swizzle, a_major), Tile(BF16, 128, 128, swizzle, not a_major))
    for swizzle in (0, 32, 64, 128)
    for a_major in (True, False)
]
TYPES = [
    Case(F16, Tile(F16, 128, 64), Tile(F16, 24, 64), negate_a=True),
    Case(F32, Tile(F32, 128, 32), Tile(F32, 256, 32), negate_b=True),
    Case(F32, Tile(E4M3, 128, 128, 64, False), Tile(E5M2, 64, 128, 32, False)),
    Case(I32, Tile(torch.int8, 128, 128), Tile(torch.uint8, 48, 128)),
    Case(I32, Tile(torch.uint8, 128, 128), Tile(torch.int8, 32, 128), cta_group=2),
]
SHAPES = [
    Case(F32, Tile(BF16, rows, 64), Tile(BF16, 64, 64), **options)
    for rows, options in [
        (64, {}),
        (256, {}),
        (64, {"cta_group": 2}),
        (128, {"cta_group": 2}),
        (128, {"a_from": "store"}),
        (128, {"a_from": "store", "cta_group": 2}),
        (128, {"a_from": "copy"}),
        (128, {"a_from": "copy", "cta_group": 2, "parts": 2}),
        (128, {"a_from": "store", "weight_stationary": True, "parts": 2}),
        (32, {"weight_stationary": True}),
        (64, {"weight_stationary": True}),
        (128, {"weight_stationary": True}),
        (64, {"through_tiled_mma": True}),
        (64, {"through_tiled_mma": True, "cta_group": 2}),
        (128, {"through_tiled_mma": True, "a_from": "store"}),
    ]
]


@pytest.mark.parametrize("case", LAYOUTS + TYPES + SHAPES)
@fuzz(simulated=2, gpu=5, seed=strategies.seeds())
def test_multiplies(backend, case, seed):
    a, b = ([tile.values(seed + i + 2 * j) for j in range(case.cta_group)] for i, tile in enumerate((case.a, case.b)))
    images = (map(as_bytes if case.a_from == "store" else case.a.image, a), map(case.b.image, b))
    a_bytes, b_bytes = (torch.stack(list(blocks)).to(backend.device) for blocks in images)
    right = torch.cat([half.double() for half in b]).T * (-1) ** (case.negate_a + case.negate_b)
    expected = [in_lanes(case, half.double() @ right) for half in a]
    for accumulate in (False, True):
        out = torch.zeros(case.cta_group, 128, expected[0][1].shape[1], dtype=I32, device=backend.device)
        run(multiply_twice, a_bytes, b_bytes, out, accumulate, case, cluster=case.cta_group)
        cells = out.view(case.sums)[..., :: 4 // case.sums.itemsize]
        for block, (lanes, product) in enumerate(expected):
            assert_equal(cells[block, lanes], product * (1 + accumulate))


@cute.kernel
def commit_to_some(mask, arrived):
    set_up_barriers(1)
    cluster.sync()
    if (cluster.rank() == 1) & (thread() == 0):
        tcgen05.commit(barrier(), multicast=mask)
    if mask >> cluster.rank() & 1:
        wait(barrier())
        arrived[cluster.rank()] = 1
    cluster.sync()
    if mask >> cluster.rank() & 1 == 0:
        wait(barrier(), 1)


@fuzz(mask=strategies.sizes(maximum=15))
def test_a_multicast_commit_arrives_in_the_masked_blocks(backend, mask):
    arrived = torch.zeros(4, dtype=I32, device=backend.device)
    run(commit_to_some, mask, arrived, block=32, cluster=4)
    assert arrived.tolist() == [mask >> i & 1 for i in range(4)]
