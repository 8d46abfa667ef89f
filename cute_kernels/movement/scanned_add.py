"""Scatter-add of a few rows in one launch and a fixed order.

A block takes some columns of one row, and its warps each search a share of the index for that row's target. If no
earlier row has that target, each warp sums the rows that it found, and the first adds up their sums.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, range_constexpr

from cute_kernels.indexing import Divisor, ceil_div, next_power_of_two
from cute_kernels.movement.index import Index
from cute_kernels.movement.rows import Rows, Run, total
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import grid, smem, threads

_KEYS_PER_LANE = 4
_SHARE = 32 * _KEYS_PER_LANE
MAX_ROWS = 8 * _SHARE
_BATCH = 8


@cute.jit
def _list_rows(found: cute.Pointer, index: Index, first: Int32, row: Int32) -> tuple[Int32, Int32]:
    """List in order the positions of a share that hold the target of `row`. Returns that target and their count."""
    count, lane, target = Int32(0), threads.lane_index(), index.row(row)
    same = [index.row(first + 32 * i + lane) == target for i in range(_KEYS_PER_LANE)]
    for i in range_constexpr(_KEYS_PER_LANE):
        lanes = cute.arch.vote_ballot_sync(same[i])
        if same[i]:
            (found + (count + cute.arch.popc(lanes & (1 << lane) - 1))).store(first + 32 * i + lane)
        count += cute.arch.popc(lanes)
    return target, count


@cute.kernel
def add_scanned(rows: Rows, index: Index, groups: Divisor, warps: Constexpr[int]) -> None:
    row, group = groups.divmod(cute.arch.block_idx()[0])
    warp, lane = cute.arch.thread_idx()[0] >> 5, threads.lane_index()
    lists = smem.tensor(smem.dynamic(), Int32, (warps, _SHARE), (_SHARE, 1))
    sums = smem.tensor(smem.dynamic(4 * warps * _SHARE), Float32, (warps, 32, rows.share), (32 * rows.share, 1, 32))
    strip, found = rows.strip(32 * group + lane), lists[warp, None].iterator
    if lane == 0:
        found.store(row)
    threads.sync_warp()
    grid.follow_previous()
    target, count = _list_rows(found, index, warp * _SHARE, row)
    threads.sync()
    if (target < index.limit) & (cutlass.min(row, *[lists[i, 0] for i in range(warps)]) == row):
        result = strip.load_out(target, warp == 0)
        sums[warp, lane, None].store(total(strip, Run(found, count, count, Int32(0)), _BATCH))
        threads.sync()
        if warp == 0:
            strip.store_out(target, sum([sums[i, lane, None].load() for i in range(warps)], result))


def warp_count(length: int) -> int:
    return next_power_of_two(ceil_div(length, _SHARE))


def launch(rows: Rows, index: Index, device: Device) -> Launch:
    groups, warps = ceil_div(rows.lanes, 32), warp_count(index.length)
    return Launch(
        add_scanned,
        rows,
        index,
        Divisor.of(groups),
        warps,
        grid=index.length * groups,
        block=32 * warps,
        shared_bytes=4 * warps * (_SHARE + 32 * rows.share),
        dependent=device.sm >= 90,
    )
