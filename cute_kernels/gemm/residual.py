"""A tensor that the epilogue adds last. Each thread loads the elements that it holds sums for."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from cute_kernels.gemm.problem import Problem, moves_in_runs
from cute_kernels.indexing import offset
from cute_kernels.runtime.arguments import Address
from primitives import memory


@dataclass(frozen=True)
class Residual:
    """It may be the output itself, since the warp that loads an element is the one that later stores it.

    `run` is 2 if a thread's neighbouring columns can be loaded together, and otherwise 1.
    """

    start: cute.Pointer
    strides: tuple[Int64, ...]
    sizes: tuple[Int32, Int32]
    run: Constexpr[int]

    @staticmethod
    def of(problem: Problem) -> "Residual | None":
        if (view := problem.residual) is None:
            return None
        run = 2 if moves_in_runs(view, 2) else 1
        return Residual(Address(view, run * view.itemsize), tuple(map(Int64, view.strides)), view.shape[-2:], run)

    def load(self, batch: tuple[Int32, ...], row: Int32, col: Int32, width: int) -> cute.TensorSSA:
        """A thread's values in a subtile of `width` columns, the first at `row` and `col`. Past the edge they are 0."""
        values = cute.make_rmem_tensor(width // 2, Float32)
        first = offset((*batch[: len(self.strides) - 2], row, col), self.strides)
        rows_left, cols_left = self.sizes[0] - row, self.sizes[1] - col
        for i in range(0, width // 2, self.run):
            down, across = i // 2 % 2 * 8, i // 4 * 8 + i % 2
            line = self.start + cute.assume(first + down * self.strides[-2], divby=self.run)
            source = line + (across if self.run == 2 else across * self.strides[-1])
            loaded = memory.load_if((down < rows_left) & (across < cols_left), source, self.run).to(Float32)
            for j in range(self.run):
                values[i + j] = loaded[j]
        return values.load()
