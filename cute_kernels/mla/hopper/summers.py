"""The two warpgroups that each sum 256 columns of the weighted values, and store them at the end of a piece."""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from cute_kernels.mla.attention import Attention
from cute_kernels.mla.hopper import shared
from cute_kernels.mla.hopper.shared import TAIL, WARPS, Stage, fragment_row
from cute_kernels.mla.messages import Queued
from cute_kernels.mla.panels import PANEL_BYTES, by_columns, by_rows
from cute_kernels.mla.tiles import SPAN
from primitives import matrix, mbarrier, smem, threads, tma, wgmma

_BODY_PANELS = TAIL[0] // 2
_FIRST_BARRIER = 2

Sums = tuple[cute.Tensor, cute.Tensor]
"""Those of a warpgroup's panel of the tail, and of its three of the body."""


@cute.jit
def add_up(attention: Attention, stage: Stage, half: Int32) -> None:
    queued = Queued(Int32(0))
    blocks = queued.wait()
    while blocks > 0:
        sums = (_zeros(1), _zeros(_BODY_PANELS))
        last, stage = stage, stage.after_queries()
        for left in cutlass.range(blocks, 0, -1, unroll=1):
            _add_block(attention, sums, stage, half, releases=Int32(left > 1))
            last, stage = stage, stage.next()
        _store(attention, sums, last, queued, half)
        queued = queued.done()
        blocks = queued.wait()


def _zeros(panels: int) -> cute.Tensor:
    sums = cute.make_rmem_tensor(panels * SPAN // 2, Float32)
    sums.fill(0)
    return sums


def _starts(stage: Stage, half: Int32) -> tuple[cute.Pointer, cute.Pointer]:
    """Where the values of the two kinds of `Sums` lie."""
    tail = smem.element(stage.tail.start, half, PANEL_BYTES)
    return tail, smem.element(stage.body.start, half, _BODY_PANELS * PANEL_BYTES)


def _multiply(sums: cute.Tensor, factors: cute.TensorSSA) -> None:
    for i in range(cute.size(sums)):
        sums[i] *= factors[i // 2 % 2]


@cute.jit
def _rescale(sums: Sums, factors: cute.TensorSSA) -> None:
    if cute.arch.vote_any_sync((factors[0] != 1) | (factors[1] != 1)):
        for part in cutlass.range_constexpr(2):
            _multiply(sums[part], factors)


def _add_block(attention: Attention, sums: Sums, stage: Stage, half: Int32, releases: Int32) -> None:
    dtype = attention.queries.dtype
    mbarrier.wait(stage.weighed, stage.tail_at.parity, name="the barrier of a stage's weights")
    # This fence is for the scorers' weights.
    tma.store_fence()
    _rescale(sums, stage.factors.load())
    wgmma.fence(*sums)
    mbarrier.wait(stage.turn, stage.tail_at.parity, name="the barrier of the summers' turn")
    wgmma.fence()
    for part, start in zip(sums, _starts(stage, half), strict=True):
        wgmma.mma(part, by_rows(stage.rope, dtype), by_columns(start, dtype, 2 * cute.size(part) // SPAN))
        wgmma.commit()
    wgmma.wait(1)
    stage.tail.release(attention.sharers, releases)
    wgmma.wait(0, *sums)
    stage.body.release(attention.sharers, releases)


def _store(attention: Attention, sums: Sums, stage: Stage, queued: Queued, half: Int32) -> None:
    """The output leaves through the panels of the values that this warpgroup has just summed, the tail's first."""
    mbarrier.wait(shared.finished(queued), queued.cursor.parity, name="the barrier of a piece's normalisers")
    normalisers, panels = stage.normalisers.load(), (TAIL[0] + half, half * _BODY_PANELS)
    threads.sync(_FIRST_BARRIER + half, 128)
    for sender, (part, start) in enumerate(zip(sums, _starts(stage, half), strict=True)):
        for step in range(cute.size(part) // 8):
            values = cute.make_rmem_tensor(8, Float32)
            for i in range(8):
                values[i] = part[8 * step + i] * normalisers[i // 2 % 2]
            row = fragment_row(start, step % 4) + step // 4 * PANEL_BYTES
            matrix.store(row, values.load().to(attention.queries.dtype))
        tma.store_fence()
        threads.sync(_FIRST_BARRIER + half, 128)
        _send(attention, queued, start, panels[sender], 2 * cute.size(part) // SPAN, sender)
    warp = threads.warp_index() & 3
    tma.store_wait()
    threads.sync_warp()
    stage.tail.release(attention.sharers, Int32(warp == 0) * WARPS)
    stage.body.release(attention.sharers, Int32(warp == 1) * WARPS)


@cute.jit
def _send(
    attention: Attention, queued: Queued, start: cute.Pointer, first: Int32, count: Constexpr[int], warp: Constexpr[int]
) -> None:
    """One warp stores `count` panels."""
    if threads.warp_index() & 3 == warp:
        if threads.elect():
            for i in cutlass.range(count, unroll=1):
                panel = smem.element(start, i, PANEL_BYTES)
                attention.outputs.store(queued.tile, queued.slot, (first + i) * SPAN, panel)
            tma.store_commit()
