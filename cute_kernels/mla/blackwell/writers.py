"""The warpgroup that takes a piece's sums out of tensor memory and stores them, while the next piece is scored."""

import cutlass.cute as cute
from cutlass import Float32, Int32, Numeric

from cute_kernels.mla.attention import Attention
from cute_kernels.mla.blackwell import shared
from cute_kernels.mla.blackwell.products import summed_panel
from cute_kernels.mla.blackwell.shared import SUMS, Accumulator, Group, Stage, own_half, own_row, read_columns
from cute_kernels.mla.messages import Queued
from cute_kernels.mla.panels import ROPE, part, swizzled, vector
from cute_kernels.mla.tiles import SPAN
from primitives import mbarrier, packed, threads, tma, tmem

_BARRIER = 3


@cute.jit
def write(attention: Attention, memory: cute.Pointer) -> None:
    group, lanes = Group(attention.sharers), shared.own_lanes(memory)
    stage, queued = Stage.first(group), Queued(Int32(0))
    blocks = queued.wait()
    while blocks > 0:
        stage = stage.after(group.size + blocks - 1)
        _write_piece(attention, lanes, stage, queued)
        stage, queued = stage.next(), queued.done()
        blocks = queued.wait()


def _write_piece(attention: Attention, lanes: cute.Pointer, stage: Stage, queued: Queued) -> None:
    """A pair's stage has room for half of the output. The rest waits in registers, so that the sums are free sooner."""
    group, half, dtype = stage.group, own_half(), attention.queries.dtype
    (normalisers, written), sums = shared.normalisers(queued), Accumulator(group, SUMS, queued.number)
    mbarrier.wait(written, queued.cursor.parity, name="the barrier of a piece's normalisers")
    normaliser, held = normalisers[own_row()], []
    sums.wait_full()
    for index in range(ROPE // 2):
        row, panel = _normalised(lanes, index, normaliser, dtype), summed_panel(group, half, index)
        if 2 * index < group.panels:
            _put(row, stage.panel(panel))
        else:
            held.append((row, stage.panel(panel - group.panels)))
    sums.release()
    _send(attention, stage, queued, 0)
    if held:
        threads.sync(_BARRIER, 128)
        for row, target in held:
            _put(row, target)
        _send(attention, stage, queued, group.panels)
    stage.release(cute.arch.thread_idx()[0] & 127 == 0)


def _normalised(lanes: cute.Pointer, index: int, normaliser: Float32, dtype: type[Numeric]) -> cute.Tensor:
    """This thread's row of a panel of the output."""
    sums, row = read_columns(lanes, SUMS + index * SPAN, SPAN), cute.make_rmem_tensor(SPAN, dtype)
    tmem.wait_load(sums)
    row.store(packed.mul(sums, [normaliser] * SPAN).to(dtype))
    return row


def _put(row: cute.Tensor, panel: cute.Pointer) -> None:
    for unit in range(SPAN // 8):
        vector(swizzled(panel, own_row(), unit), row.element_type).store(part(row, 8 * unit, 8).load())


@cute.jit
def _send(attention: Attention, stage: Stage, queued: Queued, first: Int32) -> None:
    """The first warp stores the stage as the output's panels from `first` on, and waits until they have been read."""
    tma.store_fence()
    threads.sync(_BARRIER, 128)
    if threads.warp_index() & 3 == 0:
        if threads.elect():
            for i in range(stage.group.panels):
                attention.outputs.store(queued.tile, queued.slot, (first + i) * SPAN, stage.panel(i))
            tma.store_commit()
            tma.store_wait()
        threads.sync_warp()
