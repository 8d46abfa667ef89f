"""Scatter-add of float32 rows through the copy engine, in no fixed order.

A warp loads a piece of each of some rows, and adds each to `out` with one bulk reduction.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from cute_kernels.indexing import Divisor, ceil_div, round_up
from cute_kernels.lanes import lowest_bit
from cute_kernels.movement.bulk_gather import TILE_AT, Pieces, fetch_rows
from cute_kernels.movement.index import Index
from cute_kernels.movement.move import WIDEST, at
from cute_kernels.movement.rows import Rows
from cute_kernels.runtime.launch import Launch
from primitives import bulk, mbarrier, smem, threads, tma

# Rows and bytes of each that a warp takes. Many rows combine more duplicates, and few spread a small job over the GPU.
_SMALL_TILE, _LARGE_TILE = (4, 1024), (16, 512)
_SMALL_ROWS, _SMALL_BYTES = 768, 2**21
_LARGE_ROWS = 8192
_LEAST_ROW_BYTES = 256


@cute.jit
def _combine(tile: cute.Pointer, nbytes: Int32, repeated: Int32, leader: Int32) -> None:
    """Add each row whose bit is set in `repeated` to the row of its lane's `leader`."""
    while repeated != 0:
        row = lowest_bit(repeated)
        first = threads.shuffle(leader, row)
        for place in cutlass.range(threads.lane_index() * WIDEST, nbytes, 32 * WIDEST, unroll=1):
            total, term = (cute.make_tensor(at(tile, i * nbytes + place), 4) for i in (first, row))
            total.store(total.load() + term.load())
        repeated &= repeated - 1
    tma.store_fence()
    threads.sync_warp()


@cute.kernel
def add_pieces(rows: Rows, index: Index, pieces: Pieces) -> None:
    lane, loaded = threads.lane_index(), mbarrier.at(smem.dynamic())
    tile = cute.recast_ptr(smem.dynamic(TILE_AT), dtype=Float32).align(WIDEST)
    first, count, column, nbytes = pieces.start(index, loaded)
    start = at(rows.src, Int64(first + lane) * pieces.pitch + column)
    fetch_rows(tile, start, cute.arch.vote_ballot_sync(lane < count), nbytes, loaded)
    target = index.row(first + cutlass.min(lane, count - 1))
    present, leader = (lane < count) & (target < index.limit), lowest_bit(Int32(cute.arch.match_sync(-1, target)))
    repeated = cute.arch.vote_ballot_sync(present & (leader != lane))
    mbarrier.wait(loaded, 0)
    # Reductions to one address queue up in L2, so the rows that share a target are combined first.
    if repeated != 0:
        _combine(tile, nbytes, repeated, leader)
    if present & (leader == lane):
        bulk.reduce_add(at(rows.out, Int64(target) * rows.out_strides[0] + column), at(tile, lane * nbytes), nbytes)
        tma.store_commit()
        tma.store_wait()


def can_add(rows: Rows) -> bool:
    """Whether the rows are contiguous and aligned at both ends, and have no weights."""
    steps = [strides[-1].value for strides in (rows.src_strides, rows.out_strides)]
    return rows.weights is None and rows.width == 4 and not rows.sizes and steps == [WIDEST, WIDEST]


def suits(rows: Rows, index: Index) -> bool:
    """Whether the job is small, or large with rows that seldom collide. Vector reductions are as quick in between."""
    row_bytes = rows.columns * WIDEST
    small = index.length <= _SMALL_ROWS and index.length * row_bytes <= _SMALL_BYTES
    return row_bytes >= _LEAST_ROW_BYTES and (small or _LARGE_ROWS <= index.length <= 2 * index.limit)


def launch(rows: Rows, index: Index) -> Launch:
    row_bytes, (taken, most_bytes) = rows.columns * WIDEST, _SMALL_TILE if index.length <= _SMALL_ROWS else _LARGE_TILE
    piece_bytes = min(round_up(ceil_div(row_bytes, ceil_div(row_bytes, most_bytes)), 128), row_bytes)
    count = ceil_div(row_bytes, piece_bytes)
    pieces = Pieces(taken, Divisor.of(count), piece_bytes, row_bytes, rows.src_strides[0])
    blocks, shared = ceil_div(index.length, taken) * count, TILE_AT + taken * piece_bytes
    return Launch(add_pieces, rows, index, pieces, grid=blocks, block=32, shared_bytes=shared, dependent=True)
