"""A matrix operand that TMA loads, K-major or not, into swizzled pipeline stages."""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Numeric

from cute_kernels.gemm.pieces import Credit
from cute_kernels.gemm.problem import is_row_major, memory_order
from cute_kernels.runtime.arguments import SmallerBox
from primitives import View, smem, tensor_map, tma
from primitives.cluster import Remote
from primitives.tensor_map import TensorMap

SPAN_BYTES = 128
"""The widest swizzle."""
SPAN = SPAN_BYTES // 2
"""The 16-bit elements in it."""


def k_major_tile(
    stage: cute.Pointer, dtype: type[Numeric], stage_rows: int, depth: int, rows: int, index: Int32 | int
) -> cute.Tensor:
    """The `index`-th run of `rows` rows, as a (rows, K) tensor, in a stage that holds one span of K after another."""
    span = 8 * SPAN_BYTES // dtype.width
    layout = (rows, (span, depth // span)), (span, (1, stage_rows * span))
    return smem.tensor(smem.element(stage, index, rows * SPAN_BYTES), dtype, *layout, SPAN_BYTES)


def span_of(tile: cute.Tensor, span: int) -> cute.Tensor:
    """One span of a `k_major_tile`."""
    return tile[None, (None, span)]


@dataclass(frozen=True)
class Operand:
    """Tiles of `rows` × `depth` elements from a matrix of `extent` rows, each loaded as boxes laid one after another.

    TMA takes about twice as long to fill a row with zeros as to load it, which would hold up the last tile. So rows
    past the end are left as they are, and only reach results that are never stored: a K-major operand has an `edge`
    map whose box stops at the last row, and the other kind skips whole boxes.

    `batched` has a 1 for each batch dimension along which the operand varies, and a 0 where it is broadcast.
    `policy` is that of its loads in L2. A K-major tile may have only its first `used` rows loaded.
    """

    map: TensorMap
    edge: TensorMap | None
    extent: Int32
    batched: tuple[Int32, ...]
    rows: Constexpr[int]
    depth: Constexpr[int]
    policy: Int64 | None = None
    used: Int32 | None = None

    @staticmethod
    def of(view: View, rows: int, depth: int, *, l2_fetch: int = 128, used: int | None = None) -> "Operand":
        stored, extent, edge = memory_order(view), view.shape[-2], None
        ones, span = (1,) * (len(view.shape) - 2), SPAN_BYTES // view.itemsize
        if is_row_major(view):
            map = tensor_map.tiled(stored, (span, rows, *ones), swizzle=SPAN_BYTES, l2_fetch=l2_fetch)
            edge = SmallerBox(map, (span, (extent - 1) % (used or rows) + 1, *ones))
            map = map if used is None else SmallerBox(map, (span, used, *ones))  # type: ignore[assignment]
        else:
            width = math.gcd(rows, span)
            swizzle = width * view.itemsize
            map = tensor_map.tiled(stored, (width, depth, *ones), swizzle=swizzle * (swizzle > 16), l2_fetch=l2_fetch)
        batched = tuple(int(size > 1) for size in stored.shape[:-2])
        return Operand(map, edge, extent, batched, rows, depth, used=used)  # type: ignore[arg-type]

    @property
    def maps(self) -> tuple[TensorMap | None, ...]:
        """The two that are worth fetching ahead."""
        return self.map, self.edge

    @property
    def k_major(self) -> bool:
        return self.edge is not None

    @property
    def row_bytes(self) -> int:
        return self.depth * self.map.dtype.width // 8

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def panel(self, row: Int32, batch: tuple[Int32, ...]) -> "Panel":
        """The tiles that start at `row`, for all of K."""
        outer = tuple(index * varies for index, varies in zip(batch, self.batched, strict=False))[::-1]
        used = self.rows if self.used is None else self.used
        inside = cutlass.max(0, cutlass.min(self.extent - row, used))
        if self.edge is not None:
            return Panel(self, tensor_map.select(inside < used, self.edge, self.map), row, outer, inside)
        width = self.map.box[0]
        return Panel(self, self.map, row, outer, (inside + width - 1) & -width)

    def tile(self, stage: cute.Pointer, rows: int, index: Int32 | int = 0) -> cute.Tensor:
        """The `index`-th run of `rows` rows of a stage, as a (rows, K) tensor."""
        if self.k_major:
            return k_major_tile(stage, self.map.dtype, self.rows, self.depth, rows, index)
        width = self.map.box[0]
        layout = ((width, rows // width), self.depth), ((1, width * self.depth), width)
        return smem.tensor(smem.element(stage, index, rows * self.row_bytes), self.map.dtype, *layout, self.map.swizzle)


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
        return self.loaded_rows * self.operand.row_bytes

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
        policy = self.operand.policy
        group = 2 if cutlass.const_expr(isinstance(barrier, Remote)) else None
        for offset, coords, wanted in self._boxes(step):
            if wanted:
                tma.load(stage + offset, self.map, coords, barrier, multicast=mask, cta_group=group, policy=policy)

    @cute.jit
    def prefetch(self, step: Int32) -> None:
        for _, coords, wanted in self._boxes(step):
            if wanted:
                tma.prefetch(self.map, coords)
