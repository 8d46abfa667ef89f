"""The warpgroup that holds a tile's queries, scores each block of keys against them, and runs the softmax.

A thread has two rows, 8 apart, and 16 of the 64 scores of each. Score `i` is in its row `i // 2 % 2`.
"""

import math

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

Rows = tuple[Softmax, Softmax]

_BARRIER = 1
_QUAD = (1, 2)
_STEPS = SPAN // 16


@cute.jit
def score(attention: Attention) -> None:
    stage, queued = Stage.first(), Queued(Int32(0))
    blocks = queued.wait()
    while blocks > 0:
        queries = cute.make_rmem_tensor(HELD * SPAN // 2, attention.queries.dtype)
        _take_queries(attention, queries, stage, queued)
        rows, stage, previous = (Softmax.empty(), Softmax.empty()), stage.after_queries(), stage
        for block in cutlass.range(blocks, unroll=1):
            scores = cute.make_rmem_tensor(BLOCK // 2, Float32)
            mark(0, queued.number, block)
            _multiply(attention, scores, queries, stage, previous, block > 0, (queued.number, block))
            _mask(attention, scores, stage, queued)
            mark(4, queued.number, block)
            rows = _weigh(attention, scores, rows, stage)
            _signal(stage.weighed, block < blocks - 1)
            stage, previous = stage.next(), stage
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

    def turn(position: int) -> None:
        if T.publish == position:
            _signal(previous.turn, owed & on_time)

    on_time = mbarrier.test(stage.body.full, stage.body_at.parity) if T.early else Boolean(True)
    _signal(previous.turn, owed & ~on_time)
    stage.body.wait_full()
    mark(1, *at)
    wgmma.fence()
    if not T.ablate:
        wgmma.mma(scores, queries, panels(stage.body.start, HELD), accumulate=False)
    turn(6)
    if attention.panels > ROPE:
        wgmma.mma(scores, panels(shared.query_panel(ROPE), 1), panels(stage.rope, 1), accumulate=not T.ablate)
    wgmma.commit()
    mark(2, *at)
    stage.tail.wait_full()
    mark(3, *at)
    turn(7)
    wgmma.fence()
    for i, panel in enumerate(TAIL * (not T.ablate)):
        wgmma.mma(scores, panels(shared.query_panel(panel), 1), panels(stage.tail.start + i * PANEL_BYTES, 1))
        turn(8 + i)
    if T.ablate:
        turn(T.publish)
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


def _weigh(attention: Attention, scores: cute.Tensor, rows: Rows, stage: Stage) -> Rows:
    """Write the block's weights, and the factors for the sums before it."""
    raised, factors = [], cute.make_rmem_tensor(2, Float32)
    for half, row in enumerate(rows):
        peak = fold(cute.arch.fmax, [scores[i] for i in range(BLOCK // 2) if i // 2 % 2 == half])
        row, factors[half] = row.raised(across_lanes(cute.arch.fmax, peak, _QUAD) * attention.scale)
        raised.append(row)
    stage.factors.store(factors.load())
    # The weights replace a panel of keys, which every warp must have done with.
    threads.sync(_BARRIER, 128)
    for step in range(_STEPS):
        weights = cute.make_rmem_tensor(8, Float32)
        for half in range(2):
            places = [i for i in range(8) if i // 2 % 2 == half]
            raised[half], values = raised[half].weigh([scores[8 * step + i] for i in places], attention.scale)
            for i, value in zip(places, values, strict=True):
                weights[i] = value
        matrix.store(fragment_row(stage.rope, step), weights.load().to(attention.queries.dtype))
    if T.fence != 1:
        tma.store_fence()
    threads.sync_warp()
    return raised[0], raised[1]


def _finish(attention: Attention, rows: Rows, stage: Stage, queued: Queued) -> None:
    """Pass on the last block with the normalisers, and store the statistics. Two lanes of a quad take each row."""
    queued.queries[0].release(0, when=threads.lane_index() == 0)
    statistics, half = attention.statistics, threads.lane_index() & 1
    totals = [across_lanes(Float32.__add__, row.total, _QUAD) for row in rows]
    peak, total = (Float32(cutlass.select_(half == 0, *pair)) for pair in ([row.peak for row in rows], totals))
    softmax, row, slot = Softmax(peak, total), _row(0) + 8 * half, queued.slot
    place, inside = attention.partition.tiles.row(queued.tile, row)
    stage.normalisers[half] = softmax.normaliser(statistics.sink(place, inside & (slot < 0)))
    threads.sync_warp()
    _signal(stage.weighed)
    _signal(stage.turn)
    writes = inside & (threads.lane_index() & 2 == 0)
    statistics.store(place, softmax, writes & (slot < 0))
    statistics.store_partial(slot, row, softmax, writes & (slot >= 0))
