"""A 16-bit matrix operand that TMA loads, K-major or not, into swizzled pipeline stages."""

import math
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Constexpr, Int32

from cute_kernels.gemm.problem import is_row_major, memory_order
from primitives import View, smem, tensor_map, tma
from primitives.tensor_map import TensorMap

SPAN = 64
"""The elements in the widest swizzle, 128 bytes."""


def box_width(rows: int, k_major: bool) -> int:
    """The contiguous elements in each row of a box."""
    return SPAN if k_major else math.gcd(rows, SPAN)


@dataclass(frozen=True)
class Operand:
    """Tiles of `rows` × `depth` elements, each loaded as boxes laid one after another.

    `batched` has a 1 for each batch dimension along which the operand varies, and a 0 where it is broadcast.
    """

    map: TensorMap
    batched: tuple[Int32, ...]
    rows: Constexpr[int]
    depth: Constexpr[int]
    k_major: Constexpr[bool]

    @staticmethod
    def of(view: View, rows: int, depth: int) -> "Operand":
        k_major, stored = is_row_major(view), memory_order(view)
        width, batch = box_width(rows, k_major), stored.shape[:-2]
        box = (width, rows if k_major else depth, *(1 for _ in batch))
        map = tensor_map.tiled(stored, box, swizzle=2 * width if width > 8 else 0)
        return Operand(map, tuple(int(size > 1) for size in batch), rows, depth, k_major)

    @property
    def nbytes(self) -> int:
        return 2 * self.rows * self.depth

    def boxes(self, row: Int32, step: Int32, batch: tuple[Int32, ...]) -> list[tuple[Int32, ...]]:
        """The coordinates of the boxes of one stage."""
        outer = [index * varies for index, varies in zip(batch, self.batched, strict=True)][::-1]
        along, across = (step * self.depth, row) if self.k_major else (row, step * self.depth)
        return [(along + i * self.map.box[0], across, *outer) for i in range(self.nbytes // self.map.nbytes)]

    def load(
        self, stage: cute.Pointer, boxes: list[tuple[Int32, ...]], barrier: cute.Pointer, mask: Int32 | None = None
    ) -> None:
        for i, coords in enumerate(boxes):
            tma.load(stage + i * self.map.nbytes, self.map, coords, barrier, multicast=mask)

    def prefetch(self, boxes: list[tuple[Int32, ...]]) -> None:
        for coords in boxes:
            tma.prefetch(self.map, coords)

    def tile(self, stage: cute.Pointer, rows: int, index: Int32 | int = 0) -> cute.Tensor:
        """The `index`-th run of `rows` rows of a stage, as a (rows, K) tensor."""
        width, box_size = self.map.box[0], self.map.nbytes // 2
        if self.k_major:
            shape, strides, row_bytes = (rows, (width, self.depth // width)), (width, (1, box_size)), 2 * width
        else:
            shape, strides, row_bytes = ((width, rows // width), self.depth), ((1, box_size), width), 2 * self.depth  # type: ignore[assignment]
        start = smem.element(stage, index, rows * row_bytes)
        return smem.tensor(start, self.map.dtype, shape, strides, self.map.swizzle)
