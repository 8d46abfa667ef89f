"""Gated activations in the Hopper kernel: each tile of `b` is half gate columns and half the matching value columns.

So a thread holds both sums of each of its results, and a tile of `cols` sums gives `cols / 2` columns of the output.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Constexpr, Int32

from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.operand import SPAN
from cute_kernels.gemm.pieces import Credit, Loaded, Loads, MakeOperand
from cute_kernels.gemm.problem import Problem, halves, tma_can_load
from primitives import View
from primitives.tensor_map import TensorMap


def suits(tiling: Tiling) -> bool:
    """Whether two half tiles, one after the other in a stage, are laid out as one whole tile is."""
    return tiling.on_wgmma and not tiling.swap and tiling.depth == SPAN and tiling.cols % 16 == 0


def can_load(problem: Problem) -> bool:
    return problem.scales is None and problem.precision != "split" and all(map(tma_can_load, halves(problem.b, -2)))


def fuses(problem: Problem, config: GemmConfig) -> bool:
    unsplit = config.cluster_split == config.global_split == 1
    return problem.sizes[2] > 0 and unsplit and suits(config.tiling) and can_load(problem)


@dataclass(frozen=True)
class GatedOperand:
    """Stands for the `Operand` of `b`."""

    gates: Loaded
    values: Loaded

    @staticmethod
    def of(make: MakeOperand, view: View, rows: int, depth: int) -> "GatedOperand":
        return GatedOperand(*(make(half, rows // 2, depth) for half in halves(view, -2)))

    @property
    def maps(self) -> tuple[TensorMap | None, ...]:
        return self.gates.maps[0], self.values.maps[0]

    @property
    def rows(self) -> int:
        return 2 * self.gates.rows

    @property
    def nbytes(self) -> int:
        return 2 * self.gates.nbytes

    def panel(self, row: Int32, batch: tuple[Int32, ...]) -> "GatedPanel":
        return GatedPanel(self.gates.panel(row >> 1, batch), self.values.panel(row >> 1, batch), self.gates.nbytes)

    def tile(self, stage: cute.Pointer, rows: int, index: Int32 | int = 0) -> cute.Tensor:
        return self.gates.tile(stage, rows, index)


@dataclass(frozen=True)
class GatedPanel:
    gates: Loads
    values: Loads
    values_offset: Constexpr[int]

    @property
    def nbytes(self) -> Int32:
        return 2 * self.gates.nbytes

    def load(self, stage: cute.Pointer, step: Int32, barrier: Credit, mask: Int32 | None = None) -> None:
        self.gates.load(stage, step, barrier, mask)
        self.values.load(stage + self.values_offset, step, barrier, mask)

    def prefetch(self, step: Int32) -> None:
        self.gates.prefetch(step)
        self.values.prefetch(step)
