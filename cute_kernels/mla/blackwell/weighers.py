"""The warpgroup that runs the softmax.

Two threads, 64 apart, have the partial scores of a row. Each passes half of them to the other, and so gets the whole
scores of 32 keys. The peak that weights are measured from follows the scores only when they pass it by `SLACK`, so
the sums in tensor memory seldom have to be scaled.
"""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cute_kernels.mla.attention import Attention
from cute_kernels.mla.blackwell import shared
from cute_kernels.mla.blackwell.shared import SCORES, SUMS, Accumulator, Group, Stage, own_half, own_row, read_columns
from cute_kernels.mla.messages import Mask, Queued
from cute_kernels.mla.panels import part, swizzled, vector
from cute_kernels.mla.problem import BLOCK
from cute_kernels.mla.softmax import SLACK, Softmax, fold
from cute_kernels.mla.tiles import ROWS, SPAN
from primitives import mbarrier, packed, smem, threads, tma, tmem

_KEYS = BLOCK // 2
_FIRST_BARRIER = 1


@cute.jit
def weigh(attention: Attention, memory: cute.Pointer) -> None:
    group, lanes = Group(attention.sharers), shared.own_lanes(memory)
    stage, queued, number = Stage.first(group), Queued(Int32(0)), Int32(0)
    blocks = queued.wait()
    while blocks > 0:
        stage = _weigh_piece(attention, lanes, stage.after(group.size), queued, number, blocks)
        queued, number = queued.done(), number + blocks
        blocks = queued.wait()


@cute.jit
def _weigh_piece(
    attention: Attention, lanes: cute.Pointer, stage: Stage, queued: Queued, first: Int32, blocks: Int32
) -> Stage:
    """`first` numbers the piece's first block of keys among all that the warpgroup weighs."""
    group, statistics, half, row = stage.group, attention.statistics, own_half(), own_row()
    place, inside = attention.partition.tiles.row(queued.tile, row)
    sink, limit = statistics.sink(place, inside & (queued.slot < 0)), attention.limit(queued.visible, row)
    softmax, highest, previous = Softmax.empty(), Float32(-math.inf), stage
    for number in cutlass.range(first, first + blocks, unroll=1):
        stage.ring.wait_full(stage.cursor)
        masked = stage.mask.needed()
        scores = _whole_scores(lanes, Accumulator(group, SCORES, number), stage, half)
        if masked:
            _mask(scores, stage.mask, half, limit)
        peak = fold(cute.arch.fmax, _floats(scores)) * attention.scale
        highest = cute.arch.fmax(highest, cute.arch.fmax(peak, _swap(peak)))
        rises = highest > softmax.peak + SLACK
        softmax, factor = softmax.raised(Float32(cutlass.select_(rises, highest, softmax.peak)))
        softmax = _write_weights(attention, scores, softmax, stage, half)
        if (number > first) & Boolean(cute.arch.vote_any_sync(rises & inside)):
            previous.wait_released()
            _scale_sums(lanes, factor)
        group.report(shared.weighed(number)[0])
        previous, stage = stage, stage.next()
    softmax, writes = _finish(softmax, highest, sink, queued), inside & (half == 0)
    statistics.store(place, softmax, writes & (queued.slot < 0))
    statistics.store_partial(queued.slot, row, softmax, writes & (queued.slot >= 0))
    return stage


def _floats(fragment: cute.Tensor) -> list[Float32]:
    return [fragment[i] for i in range(cute.size(fragment))]


def _meet() -> None:
    """Sync the two warps that have the same rows."""
    threads.sync(_FIRST_BARRIER + (cute.arch.thread_idx()[0] >> 5 & 1), 64)


def _swap(value: Float32) -> Float32:
    """The value of the row's other thread. The two must meet again before the next swap."""
    thread = cute.arch.thread_idx()[0]
    shared.swapped()[thread] = value
    _meet()
    return shared.swapped()[thread ^ ROWS]


def _whole_scores(lanes: cute.Pointer, accumulator: Accumulator, stage: Stage, half: Int32) -> cute.Tensor:
    outgoing, incoming = _mailbox(stage, half), _mailbox(stage, 1 - half)
    accumulator.wait_full()
    passed, scores = (read_columns(lanes, SCORES + _KEYS * side, _KEYS) for side in (1 - half, half))
    tmem.wait_load(passed, scores)
    accumulator.release()
    cute.autovec_copy(passed, outgoing)
    _meet()
    cute.autovec_copy(incoming, passed)
    scores.store(packed.add(scores, passed))
    return scores


def _mailbox(stage: Stage, half: Int32) -> cute.Tensor:
    """Where a thread passes its scores: in the spare panel, or where its own two warps' weights go afterwards."""
    spare, row = smem.dynamic(stage.group.spare), own_row()
    apart = Int32(stage.rope.toint()) - Int32(spare.toint())
    start = smem.element(spare + cute.assume(apart * half, divby=1024), (row & 32) * (_KEYS // 4) + (row & 31), 16)
    return smem.tensor(start, Float32, ((4, _KEYS // 4),), ((1, 4 * 32),))


def _mask(scores: cute.Tensor, mask: Mask, half: Int32, limit: Int32) -> None:
    start = smem.element(mask.positions, half, 4 * _KEYS)
    positions = smem.tensor(start, Int32, (_KEYS,), (1,)).load()
    for i in range(_KEYS):
        scores[i] = Float32(cutlass.select_(positions[i] < limit, scores[i], Float32(-math.inf)))


def _write_weights(attention: Attention, scores: cute.Tensor, softmax: Softmax, stage: Stage, half: Int32) -> Softmax:
    dtype = attention.queries.dtype
    for unit in range(_KEYS // 8):
        softmax, weights = softmax.weigh(_floats(part(scores, 8 * unit, 8)), attention.scale)
        target = swizzled(stage.rope, own_row(), _KEYS // 8 * half + unit)
        vector(target, dtype).store(packed.float32x8(weights).load().to(dtype))
    tma.store_fence()
    return softmax


@cute.jit
def _scale_sums(lanes: cute.Pointer, factor: Float32) -> None:
    for column in cutlass.range(SUMS, SCORES, SPAN, unroll=1):
        sums = read_columns(lanes, column, SPAN)
        tmem.wait_load(sums)
        tmem.store(tmem.at(lanes, column=column), packed.mul(sums, [factor] * SPAN))
    tmem.wait_store()


@cute.jit
def _finish(softmax: Softmax, highest: Float32, sink: Float32, queued: Queued) -> Softmax:
    """Pass the normalisers to the writers, and return the whole row's softmax under its true peak."""
    _meet()
    softmax, factor = Softmax(softmax.peak, softmax.total + _swap(softmax.total)).raised(highest)
    normalisers, written = shared.normalisers(queued)
    if own_half() == 0:
        normalisers[own_row()] = factor * softmax.normaliser(sink)
    threads.sync_warp()
    mbarrier.arrive(written, when=threads.lane_index() == 0)
    return softmax
