"""A 16-bit matrix operand that TMA loads, K-major or not, into swizzled pipeline stages."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from cute_kernels.gemm.problem import is_row_major, memory_order
from cute_kernels.runtime.arguments import SmallerBox
from primitives import View, smem, tensor_map, tma
from primitives.cluster import Remote
from primitives.tensor_map import TensorMap

SPAN = 64
"""The elements in the widest swizzle, 128 bytes."""

Credit: TypeAlias = cute.Pointer | Remote
"""The barrier that a load credits: this block's, or that of the even block of its pair."""


@dataclass(frozen=True)
class Operand:
    """Tiles of `rows` × `depth` elements from a matrix of `extent` rows, each loaded as boxes laid one after another.

    TMA takes about twice as long to fill a row with zeros as to load it, which would hold up the last tile. So rows
    past the end are left as they are, and only reach results that are never stored: a K-major operand has an `edge`
    map whose box stops at the last row, and the other kind skips whole boxes.

    `batched` has a 1 for each batch dimension along which the operand varies, and a 0 where it is broadcast.
    """

    map: TensorMap
    edge: TensorMap | None
    extent: Int32
    batched: tuple[Int32, ...]
    rows: Constexpr[int]
    depth: Constexpr[int]

    @staticmethod
    def of(view: View, rows: int, depth: int) -> "Operand":
        stored, extent, edge = memory_order(view), view.shape[-2], None
        ones = (1,) * (len(view.shape) - 2)
        if is_row_major(view):
            map = tensor_map.tiled(stored, (SPAN, rows, *ones), swizzle=2 * SPAN)
            edge = SmallerBox(map, (SPAN, extent % rows or rows, *ones))
        else:
            width = math.gcd(rows, SPAN)
            map = tensor_map.tiled(stored, (width, depth, *ones), swizzle=2 * width if width > 8 else 0)
        return Operand(map, edge, extent, tuple(int(size > 1) for size in stored.shape[:-2]), rows, depth)  # type: ignore[arg-type]

    @property
    def maps(self) -> tuple[TensorMap | None, ...]:
        """The two that are worth fetching ahead."""
        return self.map, self.edge

    @property
    def k_major(self) -> bool:
        return self.edge is not None

    @property
    def nbytes(self) -> int:
        return 2 * self.rows * self.depth

    def panel(self, row: Int32, batch: tuple[Int32, ...]) -> "Panel":
        """The tiles that start at `row`, for all of K."""
        outer = tuple(index * varies for index, varies in zip(batch, self.batched, strict=True))[::-1]
        inside = cutlass.max(0, cutlass.min(self.extent - row, self.rows))
        if self.edge is not None:
            return Panel(self, tensor_map.select(inside < self.rows, self.edge, self.map), row, outer, inside)
        width = self.map.box[0]
        return Panel(self, self.map, row, outer, (inside + width - 1) & -width)

    def tile(self, stage: cute.Pointer, rows: int, index: Int32 | int = 0) -> cute.Tensor:
        """The `index`-th run of `rows` rows of a stage, as a (rows, K) tensor."""
        width, box_size = self.map.box[0], self.map.nbytes // 2
        start = smem.element(stage, index, 2 * rows * (width if self.k_major else self.depth))
        if self.k_major:
            layout: tuple[object, object] = (rows, (width, self.depth // width)), (width, (1, box_size))
        else:
            layout = ((width, rows // width), self.depth), ((1, box_size), width)
        return smem.tensor(start, self.map.dtype, *layout, self.map.swizzle)


@dataclass(frozen=True)
class Panel:
    """An operand's tiles along K for one tile of the output. The first `loaded_rows` rows of each are loaded."""

    operand: Operand
    map: TensorMap
    row: Int32
    outer: tuple[Int32, ...]
    loaded_rows: Int32

    @property
    def nbytes(self) -> Int32:
        """What the loads of one step credit to their barrier."""
        return self.loaded_rows * (2 * self.operand.depth)

    def _boxes(self, step: Int32) -> list[tuple[int, tuple[Int32, ...], Boolean]]:
        """Each box of a step: its byte offset in the stage, its coordinates, and whether it is loaded."""
        k, boxes = step * self.operand.depth, []
        for offset in range(0, self.operand.nbytes, self.map.nbytes):
            along = offset // self.map.nbytes * self.map.box[0]
            coords, first_row = ((k + along, self.row), 0) if self.operand.k_major else ((self.row + along, k), along)
            boxes.append((offset, (*coords, *self.outer), first_row < self.loaded_rows))
        return boxes

    @cute.jit
    def load(self, stage: cute.Pointer, step: Int32, barrier: Credit, mask: Int32 | None = None) -> None:
        group = 2 if cutlass.const_expr(isinstance(barrier, Remote)) else None
        for offset, coords, wanted in self._boxes(step):
            if wanted:
                tma.load(stage + offset, self.map, coords, barrier, multicast=mask, cta_group=group)

    @cute.jit
    def prefetch(self, step: Int32) -> None:
        for _, coords, wanted in self._boxes(step):
            if wanted:
                tma.prefetch(self.map, coords)
