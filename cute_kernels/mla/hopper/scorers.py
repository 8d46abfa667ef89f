"""The warpgroup that holds a tile's queries, scores each block of keys against them, and runs the softmax.

A thread has two rows, 8 apart, and 16 of the 64 scores of each. Score `i` is in its row `i // 2 % 2`.
"""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cute_kernels.mla.hopper import shared
from cute_kernels.mla.hopper.attention import Attention
from cute_kernels.mla.hopper.shared import HELD, PANEL_BYTES, ROPE, TAIL, Queued, Stage, fragment_row
from cute_kernels.mla.hopper.tune import T, mark
from cute_kernels.mla.problem import BLOCK
from cute_kernels.mla.softmax import Softmax, across_lanes, fold
from cute_kernels.mla.tiles import ROWS, SPAN
from primitives import matrix, mbarrier, smem, threads, tma, wgmma


@dataclass(frozen=True)
class Row:
    """The softmax's peak may lag behind `highest`, which is this thread's highest score so far, unscaled."""

    softmax: Softmax
    highest: Float32


Rows = tuple[Row, Row]

_BARRIER = 1
_QUAD = (1, 2)
_STEPS = SPAN // 16


@cute.jit
def score(attention: Attention) -> None:
    stage, queued = Stage.first(attention.bodies), Queued(Int32(0))
    blocks = queued.wait()
    while blocks > 0:
        queries = cute.make_rmem_tensor(HELD * SPAN // 2, attention.queries.dtype)
        _take_queries(attention, queries, stage, queued)
        stage, previous, ready = stage.after_queries(), stage, Boolean(False)
        rows = (Row(Softmax.empty(), Float32(-math.inf)), Row(Softmax.empty(), Float32(-math.inf)))
        for block in cutlass.range(blocks, unroll=1):
            scores = cute.make_rmem_tensor(BLOCK // 2, Float32)
            mark(0, queued.number, block)
            owed = block > 0
            if not ready:
                if cutlass.const_expr(T.early == 1):
                    late = ~mbarrier.test(stage.body.full, stage.body_at.parity)
                    _signal(previous.turn, owed & late)
                    owed = owed & ~late
                stage.body.wait_full()
            _multiply(attention, scores, queries, stage, previous, owed, (queued.number, block))
            stage, previous = stage.next(), stage
            _mask(attention, scores, previous, queued)
            mark(4, queued.number, block)
            rows = _raise_peaks(attention, scores, rows, previous)
            ready = mbarrier.test(stage.body.full, stage.body_at.parity)
            rows = _weigh(attention, scores, rows, previous)
            _signal(previous.weighed)
        _signal(previous.turn)
        _finish(attention, rows, previous, queued)
        queued = queued.done()
        blocks = queued.wait()


def _part(fragment: cute.Tensor, first: int, count: int) -> cute.Tensor:
    return cute.make_tensor(fragment.iterator + first, cute.make_layout(count))


def _row(half: int) -> Int32:
    thread = shared.thread_in_group()
    return (thread >> 5) * 16 + (thread >> 2 & 7) + 8 * half


def _signal(barrier: cute.Pointer, when: Boolean | bool = True) -> None:
    mbarrier.arrive(barrier, when=(threads.lane_index() == 0) & when)


def _take_queries(attention: Attention, queries: cute.Tensor, stage: Stage, queued: Queued) -> None:
    """Move the queries out of a body, and release it in place of the summers."""
    stage.body.wait_full()
    for panel, offset in stage.body.panels(HELD):
        for step in range(_STEPS):
            matrix.load(_part(queries, 8 * (_STEPS * panel + step), 8), fragment_row(stage.body.start, step) + offset)
    tma.store_fence()
    threads.sync_warp()
    stage.body.release(attention.sharers, times=2)
    ring, cursor = queued.queries
    ring.wait_full(cursor)


def _multiply(
    attention: Attention,
    scores: cute.Tensor,
    queries: cute.Tensor,
    stage: Stage,
    previous: Stage,
    owed: Boolean,
    at: tuple,
) -> None:
    """Score a block, and give the summers their turn at the `previous` one, if it is `owed`.

    Their products would hold up these, so they wait until these are issued, and then run during the softmax. If the
    keys are late, they go at once.
    """

    def panels(start: cute.Pointer, count: int) -> cute.Tensor:
        return smem.tensor(start, queries.element_type, (ROWS, (SPAN, count)), (SPAN, (1, ROWS * SPAN)), 128)

    mark(1, *at)
    wgmma.fence()
    if not T.ablate:
        wgmma.mma(scores, queries, panels(stage.body.start, HELD), accumulate=False)
    if attention.panels > ROPE:
        wgmma.mma(scores, panels(shared.query_panel(ROPE), 1), panels(stage.rope, 1), accumulate=not T.ablate)
    wgmma.commit()
    mark(2, *at)
    stage.tail.wait_full()
    mark(3, *at)
    wgmma.fence()
    if not T.ablate:
        wgmma.mma(scores, panels(shared.query_panel(TAIL[0]), len(TAIL)), panels(stage.tail.start, len(TAIL)))
    _signal(previous.turn, owed)
    wgmma.commit()


@cute.jit
def _mask(attention: Attention, scores: cute.Tensor, stage: Stage, queued: Queued) -> None:
    """Wait for the scores, and make those of keys that a row does not attend to -inf."""
    flags = stage.masked.load()
    wgmma.wait(0, scores)
    if (flags[0] | flags[1] | flags[2] | flags[3]) != 0:
        heads = attention.partition.tiles.heads
        limits = [queued.visible + attention.causal * heads.divmod(_row(half))[0] for half in range(2)]
        for i in cutlass.range_constexpr(BLOCK // 2):
            position = stage.positions[i // 4 * 8 + 2 * (threads.lane_index() & 3) + i % 2]
            scores[i] = Float32(cutlass.select_(position < limits[i // 2 % 2], scores[i], Float32(-math.inf)))


def _highest(scores: cute.Tensor, rows: Rows) -> list[Float32]:
    halves = [[scores[i] for i in range(BLOCK // 2) if i // 2 % 2 == half] for half in range(2)]
    return [fold(cute.arch.fmax, [row.highest, *values]) for row, values in zip(rows, halves, strict=True)]


def _raised(attention: Attention, softmax: Softmax, highest: Float32) -> tuple[Softmax, Float32]:
    """The whole warp: a row's softmax under its true peak, and the factor that takes its sums there."""
    return softmax.raised(across_lanes(cute.arch.fmax, highest, _QUAD) * attention.scale)


@cute.jit
def _raise_peaks(attention: Attention, scores: cute.Tensor, rows: Rows, stage: Stage) -> Rows:
    """Write the factors for the sums so far. They are 1 unless some weight of the warp would pass `2 ** _HEADROOM`."""
    highest, upper, lower = _highest(scores, rows), rows[0].softmax, rows[1].softmax
    factors = cute.make_rmem_tensor(2, Float32)
    factors.fill(1)
    over = (highest[0] * attention.scale > upper.peak + T.lazy) | (highest[1] * attention.scale > lower.peak + T.lazy)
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
    if T.fence != 1:
        tma.store_fence()
    threads.sync_warp()
    return Row(softmaxes[0], rows[0].highest), Row(softmaxes[1], rows[1].highest)


def _finish(attention: Attention, rows: Rows, stage: Stage, queued: Queued) -> None:
    """Pass on the normalisers, and store the statistics. Two lanes of a quad take each row."""
    queued.queries[0].release(0, when=threads.lane_index() == 0)
    statistics, half, numbers = attention.statistics, threads.lane_index() & 1, []
    for row in rows:
        softmax, factor = _raised(attention, row.softmax, row.highest)
        numbers.append((softmax.peak, across_lanes(Float32.__add__, softmax.total, _QUAD), factor))
    peak, total, factor = (Float32(cutlass.select_(half == 0, *pair)) for pair in zip(*numbers, strict=True))
    softmax, number, slot = Softmax(peak, total), _row(0) + 8 * half, queued.slot
    place, inside = attention.partition.tiles.row(queued.tile, number)
    stage.normalisers[half] = factor * softmax.normaliser(statistics.sink(place, inside & (slot < 0)))
    threads.sync_warp()
    _signal(queued.finished)
    writes = inside & (threads.lane_index() & 2 == 0)
    statistics.store(place, softmax, writes & (slot < 0))
    statistics.store_partial(slot, number, softmax, writes & (slot >= 0))
