"""The warpgroup that holds a tile's queries, scores each block of keys against them, and runs the softmax.

A thread has two rows, 8 apart, and 16 of the 64 scores of each. Score `i` is in its row `i // 2 % 2`.
"""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cute_kernels.mla.attention import Attention
from cute_kernels.mla.hopper import shared
from cute_kernels.mla.hopper.shared import HELD, TAIL, Stage, fragment_row
from cute_kernels.mla.messages import Queued
from cute_kernels.mla.panels import PANEL_BYTES, ROPE, by_rows, part
from cute_kernels.mla.problem import BLOCK
from cute_kernels.mla.softmax import SLACK, Softmax, across_lanes, fold
from cute_kernels.mla.tiles import SPAN
from primitives import matrix, mbarrier, threads, tma, wgmma


@dataclass(frozen=True)
class Row:
    """The softmax's peak may lag behind `highest`, which is this thread's highest score so far, unscaled."""

    softmax: Softmax
    highest: Float32

    @staticmethod
    def first(attention: Attention, half: int) -> "Row":
        """A row beyond the tile holds anything. Under an infinite peak it weighs nothing, and disturbs no other."""
        peak = cutlass.select_(_row(half) < attention.partition.tiles.rows, Float32(-math.inf), Float32(math.inf))
        return Row(Softmax(Float32(peak), Float32(0)), Float32(-math.inf))


Rows = tuple[Row, Row]

_BARRIER = 1
_QUAD = (1, 2)
_STEPS = SPAN // 16


@cute.jit
def score(attention: Attention, stage: Stage) -> None:
    queued = Queued(Int32(0))
    blocks = queued.wait()
    while blocks > 0:
        queries = cute.make_rmem_tensor(HELD * SPAN // 2, attention.queries.dtype)
        _take_queries(attention, queries, stage, queued)
        stage = _score_piece(attention, queries, stage.after_queries(), queued, blocks)
        queued = queued.done()
        blocks = queued.wait()


@cute.jit
def _score_piece(attention: Attention, queries: cute.Tensor, stage: Stage, queued: Queued, blocks: Int32) -> Stage:
    """The summers' products would hold up the next block's scores, so they get their turn once those are issued, and
    run during its softmax. If its keys are late, they get it at once.

    Anything that waits for shared memory is slow during the softmax, so the keys are looked for early in it.
    """
    rows = (Row.first(attention, 0), Row.first(attention, 1))
    scored, ready = stage, Boolean(False)
    for block in cutlass.range(blocks, unroll=1):
        scores, owed = cute.make_rmem_tensor(BLOCK // 2, Float32), block > 0
        if not ready:
            late = ~mbarrier.test(stage.body.full, stage.body_at.parity)
            _signal(scored.turn, owed & late)
            owed = owed & ~late
            stage.body.wait_full()
        _multiply(attention, scores, queries, stage)
        _signal(scored.turn, owed)
        wgmma.commit()
        scored, stage = stage, stage.next()
        _mask(attention, scores, scored, queued)
        rows = _raise_peaks(attention, scores, rows, scored)
        ready = mbarrier.test(stage.body.full, stage.body_at.parity)
        rows = _weigh(attention, scores, rows, scored)
        _signal(scored.weighed)
    _signal(scored.turn)
    _finish(attention, rows, scored, queued)
    return stage


def _row(half: int) -> Int32:
    thread = shared.thread_in_group()
    return (thread >> 5) * 16 + (thread >> 2 & 7) + 8 * half


def _signal(barrier: cute.Pointer, when: Boolean | bool = True) -> None:
    mbarrier.arrive(barrier, when=(threads.lane_index() == 0) & when)


@cute.jit
def _take_queries(attention: Attention, queries: cute.Tensor, stage: Stage, queued: Queued) -> None:
    """Move the queries out of a body, and release it in place of the summers.

    A warp beyond the tile takes zeros, which leave more power, and so a higher clock, to the others.
    """
    stage.body.wait_full()
    if 16 * threads.warp_index() < attention.partition.tiles.rows:
        for i in cutlass.range_constexpr(HELD * _STEPS):
            matrix.load(part(queries, 8 * i, 8), fragment_row(stage.body.start, i % _STEPS) + i // _STEPS * PANEL_BYTES)
    else:
        queries.fill(0)
        for panel in cutlass.range_constexpr(HELD, attention.panels):
            for step in cutlass.range_constexpr(_STEPS):
                matrix.store(fragment_row(shared.query_panel(panel), step), part(queries, 0, 8))
    tma.store_fence()
    threads.sync_warp()
    stage.body.release(attention.sharers, times=2)
    ring, cursor = shared.query_ring(queued)
    ring.wait_full(cursor)


def _multiply(attention: Attention, scores: cute.Tensor, queries: cute.Tensor, stage: Stage) -> None:
    """Start scoring a block whose body is full."""
    dtype = queries.element_type
    wgmma.fence()
    wgmma.mma(scores, queries, by_rows(stage.body.start, dtype, HELD), accumulate=False)
    if attention.panels > ROPE:
        wgmma.mma(scores, by_rows(shared.query_panel(ROPE), dtype), by_rows(stage.rope, dtype))
    wgmma.commit()
    stage.tail.wait_full()
    wgmma.fence()
    wgmma.mma(scores, *(by_rows(start, dtype, len(TAIL)) for start in (shared.query_panel(TAIL[0]), stage.tail.start)))


@cute.jit
def _mask(attention: Attention, scores: cute.Tensor, stage: Stage, queued: Queued) -> None:
    """Wait for the scores, and make those of keys that a row does not attend to -inf."""
    masked = stage.mask.needed()
    wgmma.wait(0, scores)
    if masked:
        limits = [attention.limit(queued.visible, _row(half)) for half in range(2)]
        for i in cutlass.range_constexpr(BLOCK // 2):
            position = stage.mask.positions[i // 4 * 8 + 2 * (threads.lane_index() & 3) + i % 2]
            scores[i] = Float32(cutlass.select_(position < limits[i // 2 % 2], scores[i], Float32(-math.inf)))


def _highest(scores: cute.Tensor, rows: Rows) -> list[Float32]:
    halves = [[scores[i] for i in range(BLOCK // 2) if i // 2 % 2 == half] for half in range(2)]
    return [fold(cute.arch.fmax, [row.highest, *values]) for row, values in zip(rows, halves, strict=True)]


def _raised(attention: Attention, softmax: Softmax, highest: Float32) -> tuple[Softmax, Float32]:
    """The whole warp: a row's softmax under its true peak, and the factor that takes its sums there."""
    return softmax.raised(across_lanes(cute.arch.fmax, highest, _QUAD) * attention.scale)


@cute.jit
def _raise_peaks(attention: Attention, scores: cute.Tensor, rows: Rows, stage: Stage) -> Rows:
    """Write the factors for the sums so far. They are 1 unless some weight of the warp would pass `2 ** SLACK`."""
    highest, upper, lower = _highest(scores, rows), rows[0].softmax, rows[1].softmax
    factors = cute.make_rmem_tensor(2, Float32)
    factors.fill(1)
    over = (highest[0] * attention.scale > upper.peak + SLACK) | (highest[1] * attention.scale > lower.peak + SLACK)
    if cute.arch.vote_any_sync(over):
        upper, first = _raised(attention, upper, highest[0])
        lower, second = _raised(attention, lower, highest[1])
        factors[0], factors[1] = first, second
    stage.factors.store(factors.load())
    return Row(upper, highest[0]), Row(lower, highest[1])


def _weigh(attention: Attention, scores: cute.Tensor, rows: Rows, stage: Stage) -> Rows:
    """Write the block's weights. The summers fence them for the tensor cores, since they have the time."""
    softmaxes = [row.softmax for row in rows]
    # The weights replace a panel of keys, which every warp must have done with.
    threads.sync(_BARRIER, 128)
    for step in range(_STEPS):
        weights = cute.make_rmem_tensor(8, Float32)
        for half in range(2):
            places = [i for i in range(8) if i // 2 % 2 == half]
            softmaxes[half], values = softmaxes[half].weigh([scores[8 * step + i] for i in places], attention.scale)
            for i, value in zip(places, values, strict=True):
                weights[i] = value
        matrix.store(fragment_row(stage.rope, step), weights.load().to(attention.queries.dtype))
    threads.sync_warp()
    return Row(softmaxes[0], rows[0].highest), Row(softmaxes[1], rows[1].highest)


def _finish(attention: Attention, rows: Rows, stage: Stage, queued: Queued) -> None:
    """Pass on the normalisers, and store the statistics. Two lanes of a quad take each row."""
    shared.query_ring(queued)[0].release(0, when=threads.lane_index() == 0)
    statistics, half, numbers = attention.statistics, threads.lane_index() & 1, []
    for row in rows:
        softmax, factor = _raised(attention, row.softmax, row.highest)
        numbers.append((softmax.peak, across_lanes(Float32.__add__, softmax.total, _QUAD), factor))
    peak, total, factor = (Float32(cutlass.select_(half == 0, *pair)) for pair in zip(*numbers, strict=True))
    softmax, number, slot = Softmax(peak, total), _row(0) + 8 * half, queued.slot
    place, inside = attention.partition.tiles.row(queued.tile, number)
    stage.normalisers[half] = factor * softmax.normaliser(statistics.sink(place, inside & (slot < 0)))
    threads.sync_warp()
    _signal(shared.finished(queued))
    writes = inside & (threads.lane_index() & 2 == 0)
    statistics.store(place, softmax, writes & (slot < 0))
    statistics.store_partial(slot, number, softmax, writes & (slot >= 0))
