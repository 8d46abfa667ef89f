"""Where elements lie: in a swizzled tile, in the registers of a fragment, and in the box of a tensor copy.

The methods take Python ints, NumPy arrays or a kernel's run-time integers. Each layout draws itself in a notebook.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cutlass import BFloat16, Numeric

from primitives.drawing import Drawable, Picture

CHUNK = 16
"""The bytes that a swizzle keeps together, and that `ldmatrix` reads from a row."""


def swizzled(chunks: Any, span: int) -> Any:
    """Where the hardware puts 16-byte chunks of shared memory under a swizzle of `span` bytes."""
    return chunks ^ (chunks >> 3 & span // CHUNK - 1) if span else chunks


@dataclass(frozen=True)
class TileLayout(Drawable):
    """Dense rows in shared memory, under a swizzle of 0, 32, 64 or 128 bytes. A tensor map's is `map.tile_layout`."""

    rows: int
    columns: int
    dtype: type[Numeric] = BFloat16
    swizzle: int = 0

    def __post_init__(self) -> None:
        if self.swizzle not in (0, 32, 64, 128):
            raise ValueError(f"swizzle is {self.swizzle!r}; use 0, 32, 64 or 128 (bytes)")
        if self.rows < 1 or self.columns < 1 or self.columns * self.itemsize % CHUNK:
            raise ValueError(f"the tile is {self.rows}×{self.columns}; give it rows, each a multiple of {CHUNK} bytes")

    @property
    def itemsize(self) -> int:
        return self.dtype.width // 8

    def offset(self, row: Any, column: Any) -> Any:
        """An element's byte offset from the tile's start."""
        plain = (row * self.columns + column) * self.itemsize
        return swizzled(plain >> 4, self.swizzle) << 4 | plain & 15

    def bank(self, row: Any, column: Any) -> Any:
        return self.offset(row, column) >> 2 & 31

    def conflicts(self, column: int = 0) -> int:
        """How many of the 8 rows of one `ldmatrix` matrix share their banks; 1 means no conflict."""
        return max(Counter(self.bank(row, column) for row in range(min(self.rows, 8))).values())

    def draw(self, column: int = 0) -> Picture:
        """The tile in its banks, with the rows that `ldmatrix` would read from `column` on outlined."""
        from primitives.drawing import tiles

        return tiles.draw(self, column)


@dataclass(frozen=True)
class FragmentLayout(Drawable):
    """`position(thread, i)` is the row and column of element `i` of a thread's fragment."""

    name: str
    threads: int
    elements: int
    position: Callable[[Any, Any], tuple[Any, Any]] = field(repr=False)
    note: str = field(default="", repr=False)

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """All rows and all columns, each as a (threads, elements) array."""
        return self.position(*np.indices((self.threads, self.elements)))

    def draw(self, thread: int = 5) -> Picture:
        """The matrix with each element's owner, and the elements of `thread` picked out."""
        from primitives.drawing import fragments

        return fragments.draw(self, thread)


def _quads(run: int, halves: int = 2) -> Callable[[Any, Any], tuple[Any, Any]]:
    """Four lanes share a row, `run` elements each. Later runs go 8 rows down if there are two `halves`, then right."""

    def position(thread: Any, i: Any) -> tuple[Any, Any]:
        turn, down = i >> run.bit_length() - 1, halves - 1
        row = 8 * halves * (thread >> 5) + (thread >> 2 & 7) + 8 * (turn & down)
        return row, (4 * (turn >> down) + (thread & 3)) * run + (i & run - 1)

    return position


def _one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(str, choices))}")


def ldmatrix(count: int = 4, *, transpose: bool = False) -> FragmentLayout:
    """The 16-bit elements of `matrix.load` and `store`, where lane t names row `t & 15` from column `8 * (t >> 4)`."""
    _one_of("count", count, (1, 2, 4))

    def position(thread: Any, i: Any) -> tuple[Any, Any]:
        row, column = _quads(2)(thread, i)
        return (row & 8 | column & 7, column & 8 | row & 7) if transpose else (row, column)

    note = "Lanes 8i to 8i + 7 name the rows of the i-th 8×8 matrix, counting down and then right."
    return FragmentLayout(f"ldmatrix.x{count}{'.trans' * transpose}", 32, 2 * count, position, note)


def accumulator(n: int, *, warps: int = 4) -> FragmentLayout:
    """The 64×`n` sums of `wgmma.mma`, or with `warps=1` the 16×`n` sums of `warp_mma.mma`."""
    _one_of("n", n, range(8, 257, 8))
    return FragmentLayout(f"{_multiply(warps)} accumulator", 32 * warps, n // 2, _quads(2))


def operand_a(dtype: type[Numeric] = BFloat16, *, warps: int = 4) -> FragmentLayout:
    """A in registers, 32 bytes of K wide: 64 rows for `wgmma.mma`, or with `warps=1` 16 for `warp_mma.mma`."""
    run = _per_register(dtype)
    return FragmentLayout(f"{_multiply(warps)} operand A of {dtype.__name__}", 32 * warps, 4 * run, _quads(run))


def operand_b(dtype: type[Numeric] = BFloat16) -> FragmentLayout:
    """B of `warp_mma.mma`: 8 rows of N, and 32 bytes of K."""
    run = _per_register(dtype)
    return FragmentLayout(f"mma.sync operand B of {dtype.__name__}", 32, 2 * run, _quads(run, halves=1))


def _multiply(warps: int) -> str:
    _one_of("warps", warps, (1, 4))
    return "mma.sync" if warps == 1 else "wgmma"


def _per_register(dtype: type[Numeric]) -> int:
    _one_of("the width of dtype", dtype.width, (8, 16, 32))
    return 32 // dtype.width


_TENSOR_MEMORY: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "32x32b": lambda thread, i: (thread, i),
    "16x64b": lambda thread, i: ((thread >> 2) + 8 * (thread & 1), (thread >> 1 & 1) + 2 * i),
    "16x128b": _quads(1),
    "16x256b": _quads(2),
}


def tensor_memory(shape: str = "32x32b", registers: int = 8) -> FragmentLayout:
    """One warp's `tmem.load` or `store`. Rows are lanes of tensor memory, counted like the columns from the address."""
    _one_of("shape", shape, list(_TENSOR_MEMORY))
    _one_of("registers", registers, [1 << power for power in range({"16x128b": 1, "16x256b": 2}.get(shape, 0), 8)])
    note = "Rows are lanes of tensor memory, and columns its 32-bit columns."
    return FragmentLayout(f"tcgen05.ld.{shape}", 32, registers, _TENSOR_MEMORY[shape], note)


def box_rows(map: Any, start: Sequence[int], offsets: Sequence[int] = ()) -> list[np.ndarray]:
    """On the host: the outer coordinates, innermost first, of the rows that a copy at `start` moves.

    Broadcast together and flattened, they are in the tile's order. Through an im2col map, pixels walk the bounding box
    from `start`, and start again at its lower corner after each edge.
    """
    if map.corners is None:
        ranges = [np.arange(start[i], start[i] + map.box[i], map.steps[i]) for i in range(1, len(start))]
        return [each.reshape(-1, *(1,) * axis) for axis, each in enumerate(ranges)]
    moves, places = np.arange(map.box[1]), []
    for axis, (lower, upper) in enumerate(zip(*map.corners, strict=True), 1):
        step, last = map.steps[axis], map.shape[axis] - 1 + upper
        beyond = moves - ((last - start[axis]) // step + 1)
        laps, along = np.divmod(beyond, (last - lower) // step + 1)
        place = np.where(beyond < 0, start[axis] + moves * step, lower + along * step)
        places.append(place + (offsets[axis - 1] if offsets else 0))
        moves = np.where(beyond < 0, 0, laps + 1)
    return [*places, start[-1] + moves]
