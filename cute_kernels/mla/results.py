"""Where a piece's results go: to the outputs if it is a tile's whole work, and otherwise to a slot for the merge.

A slot holds what the output would if the piece's keys were all: normalised rows in the type of `q`. Beside each row is
its softmax's peak and total.
"""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from cute_kernels.indexing import offset
from cute_kernels.mla.partition import Partition
from cute_kernels.mla.problem import VALUE_WIDTH, Problem
from cute_kernels.mla.softmax import Softmax
from cute_kernels.mla.tiles import ROWS, Place
from cute_kernels.movement.scratch import Scratch, start
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.launch import Placeholder
from cute_kernels.runtime.plans import contiguous_strides
from primitives import View, cache, memory, tma
from primitives.tensor_map import TensorMap


@dataclass(frozen=True)
class PerRow:
    """A float for each query row, unless it is not `given`."""

    start: cute.Pointer
    strides: tuple[Int64, ...]
    given: Boolean

    @staticmethod
    def of(view: View | None) -> "PerRow":
        some = view or View(0, Float32, (1,) * 4, (0,) * 4, Placeholder())
        return PerRow(Address(some, 4), tuple(map(Int64, some.strides)), view is not None)

    def load(self, row: Place, when: Boolean, otherwise: float) -> Float32:
        value = memory.load_if(when & self.given, self.start + offset(row.index, self.strides))[0]
        return Float32(cutlass.select_(when & self.given, value, Float32(otherwise)))

    def store(self, row: Place, when: Boolean, value: Float32) -> None:
        memory.store_if(when & self.given, self.start + offset(row.index, self.strides), value)


@dataclass(frozen=True)
class Statistics:
    """What is known of each row besides its output."""

    lse: PerRow
    max_logits: PerRow
    sinks: PerRow
    partial: cute.Pointer

    @staticmethod
    def of(problem: Problem, partition: Partition, scratch: Scratch) -> "Statistics":
        partial = start(scratch.array(Float32, 2 * ROWS * partition.slots))
        return Statistics(PerRow.of(problem.lse), PerRow.of(problem.max_logits), PerRow.of(problem.sink), partial)

    def sink(self, row: Place, final: Boolean) -> Float32:
        """The argument of `Softmax.normaliser`. Only a `final` result has a sink."""
        return self.sinks.load(row, final, -math.inf)

    def store(self, row: Place, softmax: Softmax, when: Boolean) -> None:
        self.lse.store(row, when, softmax.lse())
        self.max_logits.store(row, when, softmax.max_logit())

    def store_partial(self, slot: Int32, row: Int32, softmax: Softmax, when: Boolean) -> None:
        pair = cute.make_rmem_tensor(2, Float32)
        pair[0], pair[1] = softmax.peak, softmax.total
        memory.store_if(when, self._pair(slot, row), pair.load())

    def load_partial(self, slot: Int32, row: Int32, when: Boolean) -> Softmax:
        pair = memory.load_if(when, self._pair(slot, row), 2)
        return Softmax(Float32(cutlass.select_(when, pair[0], Float32(-math.inf))), pair[1])

    def _pair(self, slot: Int32, row: Int32) -> cute.Pointer:
        return self.partial + cute.assume(2 * (slot * ROWS + row), divby=2)


def partial_rows(problem: Problem, partition: Partition, scratch: Scratch) -> View:
    """The slots' rows, shaped like an output in which each request is one tile."""
    shape = (partition.slots, 1, partition.tiles.tokens, partition.tiles.heads.value, VALUE_WIDTH)
    return scratch.array(problem.out.dtype, math.prod(shape)).restride(shape, contiguous_strides(shape))


@dataclass(frozen=True)
class Outputs:
    """The output and the slots, as maps from `Tiles.panels`."""

    final: TensorMap
    partial: TensorMap

    @staticmethod
    def of(problem: Problem, partition: Partition, partial: View) -> "Outputs":
        return Outputs(partition.tiles.panels(problem.out), partition.tiles.panels(partial))

    @cute.jit
    def store(self, tile: Place, slot: Int32, column: Int32, panel: cute.Pointer) -> None:
        """One thread: start storing a panel of a piece's normalised rows, as `tma.store` does."""
        if slot < 0:
            tma.store(self.final, tile.coordinates(column), panel, policy=cache.EVICT_FIRST)
        else:
            tma.store(self.partial, (column, 0, 0, 0, slot), panel)
