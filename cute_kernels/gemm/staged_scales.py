"""Block scales that travel with each stage of the TMA kernels.

They are asked for at the same time as the tiles, since a later load would queue behind several stages of them.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from cute_kernels.gemm.config import Tiling
from cute_kernels.gemm.pieces import COPIERS
from cute_kernels.gemm.problem import Problem, is_row_major, tma_can_load, transposed
from cute_kernels.gemm.scales import BLOCK, BlockScales, Products, Scale
from cute_kernels.indexing import round_up
from primitives import cp_async, tensor_map, tma
from primitives.tensor_map import TensorMap

# The most scales of a span that the producer's one thread copies.
_FEW = 4
_TMA_ALIGNMENT = 128 // 4


@dataclass(frozen=True)
class StagedScales:
    """A stage has the rows' scales for each of its `spans`, and then the columns'.

    If each side has a tensor map or only a few scales, the producer loads them. Otherwise they are `copied` by the
    `COPIERS`, whose instructions slow the warps that multiply.
    """

    tile: BlockScales
    spans: Constexpr[int]
    maps: tuple[TensorMap | None, TensorMap | None]
    copied: Constexpr[bool]

    @staticmethod
    def of(problem: Problem, tiling: Tiling) -> "StagedScales | None":
        if problem.scales is None or not problem.has_block_scales:
            return None
        tile, spans = BlockScales(problem.scales, (tiling.rows, tiling.cols)), problem.depth(tiling) // BLOCK
        # Another op's tiles may start at a row where TMA cannot.
        standard = problem.make_a is None and problem.make_b is None
        a, b = (_map(*side, spans) if standard else None for side in zip(tile.scales, tile.sides, strict=True))
        scales = StagedScales(tile, spans, (a, b), False)
        loaded = all(map is not None or count <= _FEW for map, count in zip(scales.maps, scales.counts, strict=True))
        return scales if loaded else StagedScales(tile, spans, (None, None), True)

    @property
    def counts(self) -> tuple[int, int]:
        """The scales of one span's rows, and of its columns."""
        rows, cols = (side // grain for side, grain in zip(self.tile.sides, self.tile.grains, strict=True))
        return rows, cols

    def _start(self, side: int) -> int:
        return sum(round_up(self.spans * count, _TMA_ALIGNMENT) for count in self.counts[:side])

    @property
    def nbytes(self) -> int:
        return round_up(4 * self._start(2), 1024)

    @property
    def credited_bytes(self) -> int:
        return sum(map.nbytes for map in self.maps if map is not None)

    def slot(self, stage: cute.Pointer, side: int, span: int, index: Int32 | int) -> cute.Pointer:
        return cute.recast_ptr(stage, dtype=Float32) + (self._start(side) + span * self.counts[side]) + index

    def copies(self, corner: tuple[Int32, Int32], batch: tuple[Int32, ...], thread: Int32 | int = 0) -> "ScaleCopies":
        """Those of one of the `COPIERS`, or of the producer."""
        lines = []
        for scale, map, first, count, grain in zip(
            self.tile.scales, self.maps, corner, self.counts, self.tile.grains, strict=True
        ):
            places = range(0, count if map is None else 0, COPIERS if self.copied else 1)
            lines.append(tuple(scale.line(first + (thread + place) * grain, batch) for place in places))
        return ScaleCopies(self, corner, Int32(thread), tuple(lines))

    def read(self, stage: cute.Pointer, span: int, row: Int32, lane: Int32) -> Products:
        """A thread's, in the warp whose 16 rows start at `row` of the tile."""
        down, across = self.tile.grains
        rows = self.slot(stage, 0, span, (row + (lane >> 2)) >> (down.bit_length() - 1))
        cols = self.slot(stage, 1, span, cute.assume((lane & 3) * 2, divby=2) if across == 1 else 0)
        return self.tile.products(lambda i: (rows + i // down).load(), lambda i: (cols + i // across).load())


def _map(scale: Scale, side: int, spans: int) -> TensorMap | None:
    """For scales of single rows that are neighbours in memory, and that vary along K."""
    blocks = transposed(scale.start.view)
    if scale.height > 1 or len(blocks.shape) > 2 or scale.last_block == 0:
        return None
    return tensor_map.tiled(blocks, (side, spans)) if is_row_major(blocks) and tma_can_load(blocks) else None


@dataclass(frozen=True)
class ScaleCopies:
    """One thread's part in a tile's scales: for each side, the lines that it copies from."""

    of: StagedScales
    corner: tuple[Int32, Int32]
    thread: Int32
    lines: tuple[tuple[Int64, ...], ...]

    def load(self, stage: cute.Pointer, step: Int32, full: cute.Pointer) -> None:
        """The producer: all of a step's scales, with one arrival."""
        for side, map in enumerate(self.of.maps):
            if map is not None:
                tma.load(self.of.slot(stage, side, 0, 0), map, (self.corner[side], step * self.of.spans), full)
        self.copy(stage, step)
        cp_async.arrive(full)

    def copy(self, stage: cute.Pointer, step: Int32) -> None:
        of, gap = self.of, COPIERS if self.of.copied else 1
        for side, scale in enumerate(of.tile.scales):
            for i, line in enumerate(self.lines[side]):
                left = of.counts[side] - i * gap
                for span in range(of.spans):
                    target = of.slot(stage, side, span, self.thread + i * gap)
                    source, wanted = scale.at(line, step * of.spans + span), self.thread < left if left < gap else None
                    cp_async.copy(target, source, 4, valid=scale.valid_bytes(line), l2_fetch=128, when=wanted)
