"""The epilogue for kernels whose threads each end with a few sums of their own."""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Numeric

from cute_kernels.gemm.activation import activate
from cute_kernels.gemm.direct import Direct
from cute_kernels.gemm.epilogue import Vector
from cute_kernels.gemm.problem import Problem
from cute_kernels.indexing import offset
from cute_kernels.runtime.arguments import Address
from primitives import memory

Place = tuple[Int32, Int32]


@dataclass(frozen=True)
class Elements:
    start: cute.Pointer
    strides: tuple[Int64, ...]
    sizes: Place
    scales: tuple[Vector, ...]
    bias: Vector | None
    residual: Direct | None
    kept: tuple[Direct, ...]
    activation: Constexpr[str | None]

    @staticmethod
    def of(problem: Problem) -> "Elements":
        out, vectors = problem.out, (Vector.scales_of(problem), Vector.bias_of(problem))
        place = Address(out, out.itemsize), tuple(map(Int64, out.strides)), out.shape[-2:]
        return Elements(*place, *vectors, Direct.residual_of(problem), Direct.kept_of(problem), problem.activation)

    def holds(self, at: Place) -> Boolean:
        return (at[0] < self.sizes[0]) & (at[1] < self.sizes[1])

    def store(self, sums: cute.TensorSSA, batch: tuple[Int32, ...], places: Sequence[Place]) -> None:
        """Each sum goes to its row and column, if the output has them."""
        results = [self._finish(sums[i], batch, at) for i, at in enumerate(places)]
        for result, at in zip(results, places, strict=True):
            memory.store_if(self.holds(at), self.start + offset((*batch, *at), self.strides), result)

    def _finish(self, total: Numeric, batch: tuple[Int32, ...], at: Place) -> Numeric:
        if not self.start.dtype.is_float:
            return total
        value = Float32(total)
        for scale in self.scales:
            value *= scale.at(at[not scale.along_rows])
        if self.bias is not None:
            value += Float32(self.bias.at(at[not self.bias.along_rows]))
        for kept in self.kept:
            memory.store_if(self.holds(at), kept.at(batch, *at), value)
        value = activate(self.activation, cute.full((1,), value, Float32))[0]
        if self.residual is not None:
            value += Float32(memory.load_if(self.holds(at), self.residual.at(batch, *at))[0])
        return value.to(self.start.dtype)
