"""Scatter-add of a few rows in one launch and a fixed order.

A row's warps search the whole index for its target. Those of the first row with that target add up all such rows.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, range_constexpr

from cute_kernels.indexing import round_up
from cute_kernels.movement.index import Index
from cute_kernels.movement.rows import THREADS, Rows, Run, Sweep, total
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import grid, memory, smem, threads

MAX_ROWS = 1024
_BATCH = 8


@cute.jit
def _list_rows(found: cute.Pointer, index: Index, target: Int32) -> Int32:
    """List in order the positions that hold `target`, and count them. The whole warp calls it."""
    count, lane = Int32(0), threads.lane_index()
    for first in cutlass.range(0, index.length, 32 * _BATCH, unroll=1):
        same = [index.row(first + 32 * i + lane) == target for i in range(_BATCH)]
        for i in range_constexpr(_BATCH):
            lanes = cute.arch.vote_ballot_sync(same[i])
            if same[i]:
                (found + (count + cute.arch.popc(lanes & (1 << lane) - 1))).store(first + 32 * i + lane)
            count += cute.arch.popc(lanes)
    threads.sync_warp()
    return count


@cute.kernel
def add_scanned(rows: Rows, index: Index, sweep: Sweep) -> None:
    row, column, inside = sweep.place()
    found = cute.recast_ptr(smem.dynamic(), dtype=Int32) + (cute.arch.thread_idx()[0] >> 5) * index.length
    rows = rows.column(column)
    grid.follow_previous()
    target = index.row(row)
    if inside & (target < index.limit):
        count = _list_rows(found, index, target)
        if (found.load() == row) & (column < rows.columns):
            old = memory.load_if(True, rows.out_at(target), rows.width)
            new = total(rows, Run(found, count, count, Int32(0)), _BATCH) + old.to(Float32)
            memory.store_if(True, rows.out_at(target), new.to(old.dtype))


def launch(rows: Rows, index: Index, device: Device) -> Launch:
    sweep = Sweep.of(index.length, round_up(rows.columns, 32))
    return Launch(
        add_scanned,
        rows,
        index,
        sweep,
        grid=sweep.blocks,
        block=THREADS,
        shared_bytes=4 * index.length * THREADS // 32,
        dependent=device.sm >= 90,
    )
