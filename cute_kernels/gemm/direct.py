"""Tensors of the output's shape that bypass shared memory: each thread reaches the elements that it holds sums for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from cute_kernels.gemm.problem import Problem, halves, moves_in_runs
from cute_kernels.indexing import offset
from cute_kernels.runtime.arguments import Address
from primitives import View, memory


@dataclass(frozen=True)
class Direct:
    """`run` is 2 if a thread's neighbouring columns can move together, and otherwise 1."""

    start: cute.Pointer
    strides: tuple[Int64, ...]
    sizes: tuple[Int32, Int32]
    run: Constexpr[int]

    @staticmethod
    def of(view: View) -> "Direct":
        run = 2 if moves_in_runs(view, 2) else 1
        return Direct(Address(view, run * view.itemsize), tuple(map(Int64, view.strides)), view.shape[-2:], run)

    @staticmethod
    def residual_of(problem: Problem) -> "Direct | None":
        """It may be the output itself, since the warp that loads an element is the one that later stores it."""
        return None if problem.residual is None else Direct.of(problem.residual)

    @staticmethod
    def kept_of(problem: Problem) -> "tuple[Direct, ...]":
        """Where any sums are kept: for a gated activation, the gates and the values."""
        if problem.kept is None:
            return ()
        return tuple(map(Direct.of, halves(problem.kept) if problem.gated else [problem.kept]))

    def before(self, col: Int32) -> "Direct":
        """Without the columns from `col` on."""
        return replace(self, sizes=(self.sizes[0], cutlass.min(self.sizes[1], col)))

    def at(self, batch: tuple[Int32, ...], row: Int32, col: Int32) -> cute.Pointer:
        return self.start + offset((*batch, row, col), self.strides)

    def _runs(
        self, batch: tuple[Int32, ...], row: Int32, col: Int32, width: int
    ) -> Iterator[tuple[int, Boolean, cute.Pointer]]:
        """A thread's runs in a subtile of `width` columns, the first at `row` and `col`, and whether each exists."""
        first = offset((*batch[: len(self.strides) - 2], row, col), self.strides)
        rows_left, cols_left = self.sizes[0] - row, self.sizes[1] - col
        for i in range(0, width // 2, self.run):
            down, across = i // 2 % 2 * 8, i // 4 * 8 + i % 2
            line = self.start + cute.assume(first + down * self.strides[-2], divby=self.run)
            yield (
                i,
                (down < rows_left) & (across < cols_left),
                line + (across if self.run == 2 else across * self.strides[-1]),
            )

    def load(self, batch: tuple[Int32, ...], row: Int32, col: Int32, width: int) -> cute.TensorSSA:
        """Past the edge the values are 0."""
        values = cute.make_rmem_tensor(width // 2, Float32)
        for i, inside, source in self._runs(batch, row, col, width):
            cute.make_tensor(values.iterator + i, cute.make_layout(self.run)).store(
                memory.load_if(inside, source, self.run).to(Float32)
            )
        return values.load()

    def store(self, sums: cute.TensorSSA, batch: tuple[Int32, ...], row: Int32, col: Int32, width: int) -> None:
        values = cute.make_rmem_tensor(width // 2, Float32)
        values.store(sums)
        for i, inside, target in self._runs(batch, row, col, width):
            memory.store_if(inside, target, cute.make_tensor(values.iterator + i, cute.make_layout(self.run)).load())
