"""The gather through the copy engine: a warp collects rows in shared memory and stores them with one bulk copy.

A block takes several whole rows, or one piece of a long row. Blackwell fetches rows that fit a box four at a time.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, const_expr

from cute_kernels.indexing import Divisor, ceil_div, round_up
from cute_kernels.lanes import lowest_bit
from cute_kernels.movement.index import Index
from cute_kernels.movement.move import WIDEST, Move, at
from cute_kernels.runtime.arguments import SmallerBox
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import View, bulk, grid, mbarrier, smem, tensor_map, threads, tma
from primitives.tensor_map import TensorMap

_LEAST_ROW_BYTES = 512
_LEAST_TILE_BYTES, _MOST_TILE_BYTES = 4096, 8192
_SECTOR_BYTES = 32
_BOX_BYTES = 2048
TILE_AT = 128


@dataclass(frozen=True)
class Pieces:
    """A block takes `piece_bytes` of each of `rows` rows; a row has `count` pieces."""

    rows: Int32
    count: Divisor
    piece_bytes: Int32
    row_bytes: Int64
    pitch: Int64

    @cute.jit
    def start(self, index: Index, loaded: cute.Pointer) -> tuple[Int32, Int32, Int64, Int32]:
        """Set up the barrier and wait for the kernel before. Returns the first row and byte, each with their number."""
        group, piece = self.count.divmod(cute.arch.block_idx()[0])
        first, column = group * self.rows, Int64(piece) * Int64(self.piece_bytes)
        rows = cutlass.min(self.rows, index.length - first)
        nbytes = Int32(cutlass.min(Int64(self.piece_bytes), self.row_bytes - column))
        if threads.lane_index() == 0:
            mbarrier.init(loaded, 1)
            mbarrier.fence_init()
        grid.follow_previous()
        return first, rows, column, nbytes


@cute.jit
def fetch_rows(tile: cute.Pointer, start: cute.Pointer, found: Int32, nbytes: Int32, loaded: cute.Pointer) -> None:
    """Copy each lane's `start` to its row of the tile, if its bit of `found` is set."""
    lane = threads.lane_index()
    if lane == 0:
        mbarrier.arrive_expect(loaded, cute.arch.popc(found) * nbytes)
    threads.sync_warp()
    if found >> lane & 1 != 0:
        bulk.copy(at(tile, lane * nbytes), start, nbytes, barrier=loaded)


@cute.jit
def _clear_rows(tile: cute.Pointer, missing: Int32, nbytes: Int32) -> None:
    """Fill with zeros the tile's rows whose bits are set in `missing`."""
    while missing != 0:
        row = lowest_bit(missing)
        for place in cutlass.range(threads.lane_index() * WIDEST, nbytes, 32 * WIDEST, unroll=1):
            cute.make_tensor(at(tile, row * nbytes + place), 4).store(cute.full((4,), 0, Int32))
        missing &= missing - 1
    tma.store_fence()
    threads.sync_warp()


@cute.jit
def _fetch_quads(map: TensorMap, row: Int32, rows: Int32, nbytes: Int32, loaded: cute.Pointer) -> None:
    """Fetch the first `rows` lanes' rows with gather4, which gives zeros for those outside the tensor."""
    lane = threads.lane_index()
    quad = [threads.shuffle(row, (lane & 28) + i) for i in range(4)]
    if lane == 0:
        mbarrier.arrive_expect(loaded, (rows + 3 & -4) * nbytes)
    threads.sync_warp()
    if (lane & 3 == 0) & (lane < rows):
        tma.gather4(at(smem.dynamic(TILE_AT), lane * nbytes), map, 0, quad, loaded)


@cute.kernel
def gather_pieces(
    source: cute.Pointer | TensorMap, target: cute.Pointer, index: Index, pieces: Pieces, policy: Int64
) -> None:
    lane, loaded = threads.lane_index(), mbarrier.at(smem.dynamic())
    tile = cute.recast_ptr(smem.dynamic(TILE_AT), dtype=Int32).align(WIDEST)
    first, rows, column, nbytes = pieces.start(index, loaded)
    row = index.row(first + cutlass.min(lane, rows - 1))
    if const_expr(isinstance(source, TensorMap)):
        _fetch_quads(source, row, rows, nbytes, loaded)
    else:
        found = cute.arch.vote_ballot_sync((lane < rows) & (row < index.limit))
        fetch_rows(tile, at(source, Int64(row) * pieces.pitch + column), found, nbytes, loaded)
        _clear_rows(tile, cute.arch.vote_ballot_sync(lane < rows) ^ found, nbytes)
    if lane == 0:
        mbarrier.wait(loaded, 0)
        bulk.copy(at(target, Int64(first) * pieces.row_bytes + column), tile, rows * nbytes, policy=policy)
        tma.store_commit()
        tma.store_wait()


def launch(move: Move, device: Device, index: Index) -> Launch | None:
    """The launch for a gather into a contiguous target, or None unless the rows are long, contiguous and aligned."""
    row_bytes, pitch = move.run, move.axes[0].source
    if device.sm < 90 or move.unit < WIDEST or len(move.axes) > 2:
        return None
    if row_bytes < _LEAST_ROW_BYTES or row_bytes % _SECTOR_BYTES:
        return None
    count = ceil_div(row_bytes, _MOST_TILE_BYTES)
    piece_bytes = row_bytes if count == 1 else round_up(ceil_div(row_bytes, count), 128)
    rows, slack = ceil_div(_LEAST_TILE_BYTES, row_bytes), 0
    source: object = move.start(move.source)
    if device.sm >= 100 and row_bytes <= _BOX_BYTES and pitch < 2**40:
        view = View(move.source.address, Int64, (index.limit, row_bytes // 8), (pitch // 8, 1), move.source.source)
        source = SmallerBox(tensor_map.tiled(view, (_BOX_BYTES // 8, 1)), (row_bytes // 8, 1))
        rows, slack = round_up(rows, 4), 4 * (_BOX_BYTES - row_bytes)
    return Launch(
        gather_pieces,
        source,
        move.start(move.target),
        index,
        Pieces(rows, Divisor.of(count), piece_bytes, row_bytes, pitch),
        move.store_policy(device),
        grid=ceil_div(index.length, rows) * count,
        block=32,
        shared_bytes=TILE_AT + rows * piece_bytes + slack,
        dependent=True,
    )
