"""The transposition through TMA: a block loads one tile, turns it over in shared memory, and stores it.

X is the direction in which the source is contiguous and Y the one in which the target is. A tile is made of squares
whose rows are 128 bytes. A short X or Y continues into the axis that follows it in memory.
"""

import math
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, const_expr, range_constexpr

from cute_kernels.indexing import Divisor, ceil_div, unravel
from cute_kernels.movement.move import CACHED_BYTES, INTEGERS, SINGLE, WIDEST, Axis, Move, at
from cute_kernels.runtime.arguments import SmallerBox
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import View, grid, matrix, mbarrier, smem, tensor_map, threads, tma
from primitives.tensor_map import TensorMap

_ROW_BYTES = 128
# For each element size, the squares of a tile along X and Y, in order of preference.
TILES = {
    1: [(2, 1), (1, 1)],
    2: [(2, 2), (1, 2), (2, 1)],
    4: [(2, 4), (2, 2), (1, 4), (4, 1)],
    8: [(4, 4), (2, 4), (1, 8), (8, 1)],
}
# Hopper's memory is 1 to 3% slower when each SM has more than this under way.
_BYTES_IN_FLIGHT = 64 << 10
_RESERVED_SHARED_BYTES = 1024
_LEAST_FILL = 0.4


@dataclass(frozen=True)
class Tiles:
    """How blocks number the tiles, and where X and Y pass from their first axis to their second."""

    counts: tuple[Divisor, ...]
    x_period: Divisor
    y_period: Divisor
    across: Constexpr[int]
    down: Constexpr[int]


def _chunk(tile: cute.Pointer, row: Int32, chunk: Int32) -> cute.Pointer:
    """16 bytes of a tile with the 128-byte swizzle."""
    return at(cute.recast_ptr(tile, dtype=Int32).align(WIDEST), row * _ROW_BYTES + (chunk ^ (row & 7)) * WIDEST)


def _square_rows(square: Int32, tiles: Tiles, side: int) -> tuple[Int32, Int32]:
    """The first row of a square in the loaded boxes, which are `down` squares high, and in the stored ones."""
    x, y = square >> tiles.down.bit_length() - 1, square & tiles.down - 1
    return square * side, (y * tiles.across + x) * side


def _turn_matrices(tile: cute.Pointer, tiles: Tiles) -> None:
    """Transpose 16-bit squares with `ldmatrix`. Each of a square's two warps takes four of its columns of chunks."""
    thread = cute.arch.thread_idx()[0]
    loaded, stored = _square_rows(thread >> 6, tiles, 64)
    row, column = thread & 7, thread >> 3 & 7
    fragments = [cute.make_rmem_tensor(4, Int32) for _ in range(8)]
    for i, fragment in enumerate(fragments):
        matrix.load(fragment, _chunk(tile, loaded + 8 * i + row, column), transpose=True)
    threads.sync()
    for i, fragment in enumerate(fragments):
        matrix.store(_chunk(tile, stored + 8 * column + row, Int32(i)), fragment)


def _turn_blocks(tile: cute.Pointer, tiles: Tiles, itemsize: int) -> None:
    """Transpose squares as 8×8 blocks, one to a thread. Neighbours take a diagonal, which avoids bank conflicts."""
    thread, side = cute.arch.thread_idx()[0], WIDEST // itemsize
    loaded, stored = _square_rows(thread >> 6, tiles, 8 * side)
    across, down = thread & 7, (thread ^ thread >> 3) & 7
    rows = [cute.make_tensor(_chunk(tile, loaded + down * side + i, across), 4).load() for i in range(side)]
    threads.sync()
    turned = _turned([[Int32(row[i]) for i in range(4)] for row in rows], itemsize)
    for i, row in enumerate(turned):
        fragment = cute.make_rmem_tensor(4, Int32)
        for j, word in enumerate(row):
            fragment[j] = word
        cute.make_tensor(_chunk(tile, stored + across * side + i, down), 4).store(fragment.load())


def _turned(rows: list[list[Int32]], itemsize: int) -> list[list[Int32]]:
    """The transpose of a block whose rows are four words each."""
    if itemsize >= 4:
        width = itemsize // 4
        return [[word for row in rows for word in row[i : i + width]] for i in range(0, 4, width)]
    turned = []
    for i in range(4):
        quads = [_turned_bytes(*(row[i] for row in rows[first : first + 4])) for first in range(0, 16, 4)]
        turned += [list(words) for words in zip(*quads, strict=True)]
    return turned


def _turned_bytes(a: Int32, b: Int32, c: Int32, d: Int32) -> list[Int32]:
    pairs = [(cute.arch.prmt(a, b, order), cute.arch.prmt(c, d, order)) for order in (0x5140, 0x7362)]
    return [Int32(cute.arch.prmt(low, high, order)) for low, high in pairs for order in (0x5410, 0x7632)]


def _corner(along: Int32, other: Int32, period: Divisor, batch: list[Int32]) -> tuple[Int32, ...]:
    """A box's coordinates. The third is the second axis of the other direction, or else a batch; one of them is 0."""
    second, first = period.divmod(other)
    return along, first, second + batch[0], batch[2], batch[1]


@cute.kernel
def transpose_tiles(source: TensorMap, target: TensorMap, tiles: Tiles, policy: Int64) -> None:
    side, nbytes = source.box[0], tiles.across * source.nbytes
    tile, loaded = smem.dynamic(), mbarrier.at(smem.dynamic(nbytes))
    # Neighbouring blocks continue each other's writes, which pays more than continuing their reads.
    *batch, x, y = unravel(cute.arch.block_idx()[0], tiles.counts)
    x, y, leader = x * (tiles.across * side), y * (tiles.down * side), cute.arch.thread_idx()[0] == 0
    if leader:
        tma.prefetch_map(source)
        tma.prefetch_map(target)
        mbarrier.init(loaded, 1)
        mbarrier.fence_init()
        grid.follow_previous()
        mbarrier.arrive_expect(loaded, nbytes)
        for i in range_constexpr(tiles.across):
            tma.load(tile + i * source.nbytes, source, _corner(x + i * side, y, tiles.y_period, batch), loaded)
    threads.sync()
    mbarrier.wait(loaded, 0)
    if const_expr(source.dtype.width == 16):
        _turn_matrices(tile, tiles)
    else:
        _turn_blocks(tile, tiles, source.dtype.width // 8)
    tma.store_fence()
    threads.sync()
    if leader:
        for i in range_constexpr(tiles.down):
            corner = _corner(y + i * side, x, tiles.x_period, batch)
            tma.store(target, corner, tile + i * target.nbytes, policy=policy)
        tma.store_commit()
        tma.store_wait()


@dataclass(frozen=True)
class _Plan:
    """X and Y as one or two axes each, the contiguous one first, and the axes that remain."""

    x: list[Axis]
    y: list[Axis]
    batch: list[Axis]
    across: int
    down: int
    side: int

    def counts(self) -> tuple[int, int]:
        return ceil_div(_size(self.x), self.across * self.side), ceil_div(_size(self.y), self.down * self.side)

    def fill(self) -> float:
        """The share of the tiles that lies inside the tensor."""
        return _size(self.x) * _size(self.y) / (math.prod(self.counts()) * self.across * self.down * self.side**2)


def _size(axes: list[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _direction(first: Axis, end: str, length: int, others: list[Axis]) -> list[Axis]:
    """`first`, and the axis of `others` that continues it at `end` if a tile's `length` spans several of its runs."""
    if first.size < length and length % first.size == 0:
        for axis in others:
            if getattr(axis, end) == first.size * getattr(first, end):
                others.remove(axis)
                return [first, axis]
    return [first]


def _plan(move: Move, across: int, down: int) -> _Plan | None:
    *others, y = move.axes
    x = next((axis for axis in others if axis.source == move.unit), None)
    if x is None or y.target != move.unit:
        return None
    others.remove(x)
    side = _ROW_BYTES // move.unit
    xs, ys = _direction(x, "source", across * side, others), _direction(y, "target", down * side, others)
    # A store writes whole 16-byte pieces, so the target's rows must end on one too.
    pitches = [axis.source for axis in ys + others] + [axis.target for axis in xs + others] + [_size(ys) * move.unit]
    if any(n % WIDEST or n >= 2**40 for n in (*pitches, move.source.address, move.target.address)):
        return None
    if len(others) + max(len(xs), len(ys)) > 4:
        return None
    return _Plan(xs, ys, [*[SINGLE] * (3 - len(others)), *others], across, down, side)


def _map(move: Move, end: str, along: list[Axis], other: list[Axis], plan: _Plan, height: int) -> SmallerBox:
    """The map of the move's `end`, which is contiguous `along` one direction."""
    axes = (plan.batch[1], plan.batch[2], other[1] if len(other) > 1 else plan.batch[0], other[0])
    start = getattr(move, end)
    shape, strides = [axis.size for axis in axes], [getattr(axis, end) // move.unit for axis in axes]
    view = View(start.address, INTEGERS[move.unit], (*shape, _size(along)), (*strides, 1), start.source)
    rows = other[0].size if len(other) > 1 else height
    whole = tensor_map.tiled(view, (plan.side, height, 1, 1, 1), swizzle=_ROW_BYTES)
    return SmallerBox(whole, (plan.side, rows, height // rows, 1, 1))


def _shared_bytes(move: Move, plan: _Plan, device: Device) -> int:
    """A tile and its barrier. A move that streams through memory takes more, so that fewer blocks fit an SM."""
    tile = plan.across * plan.down * plan.side * _ROW_BYTES
    if device.sm != 90 or move.nbytes <= CACHED_BYTES:
        return tile + mbarrier.BYTES
    blocks = round(_BYTES_IN_FLIGHT / (tile * plan.fill()))
    return max(tile + mbarrier.BYTES, device.shared_bytes // blocks - 2 * _RESERVED_SHARED_BYTES)


def launch(move: Move, device: Device) -> Launch | None:
    """The launch for a move of at most `MAX_UNITS` units, or None if TMA cannot describe it or would carry little."""
    plans = [plan for shape in TILES.get(move.unit, ()) if (plan := _plan(move, *shape))]
    best = max((plan.fill() for plan in plans), default=0)
    if device.sm < 90 or best < _LEAST_FILL:
        return None
    plan = next(plan for plan in plans if plan.fill() >= 0.99 * best)
    counts = (*(axis.size for axis in plan.batch), *plan.counts())
    periods = (Divisor.of(plan.x[0].size), Divisor.of(plan.y[0].size))
    return Launch(
        transpose_tiles,
        _map(move, "source", plan.x, plan.y, plan, plan.down * plan.side),
        _map(move, "target", plan.y, plan.x, plan, plan.across * plan.side),
        Tiles(tuple(map(Divisor.of, counts[1:])), *periods, plan.across, plan.down),
        move.store_policy(device),
        grid=math.prod(counts),
        block=64 * plan.across * plan.down,
        shared_bytes=_shared_bytes(move, plan, device),
        dependent=True,
    )
