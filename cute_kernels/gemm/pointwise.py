"""A kernel that applies an activation, or its derivative, to sums that are in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from cute_kernels.gemm.activation import GATED, activate, gate, gradient_of
from cute_kernels.gemm.problem import halves, moves_in_runs
from cute_kernels.gemm.shapes import merged_dimensions
from cute_kernels.indexing import Divisor, ceil_div, offset, unravel
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.launch import Launch
from primitives import View, grid, memory

_THREADS = 256
_WIDTH = 4


@dataclass(frozen=True)
class Formula:
    """The inputs are the sums, and then any residual or, `backward`, the gradient of the result.

    A gated activation sees the two halves of its sums, and of their gradient, as separate arrays.
    """

    activation: str | None
    backward: bool = False

    def outputs(self, inputs: list[cute.TensorSSA]) -> list[cute.TensorSSA]:
        name, (sums, *rest) = self.activation, inputs
        if self.backward:
            assert name is not None
            if name not in GATED:
                return [gradient_of(name, sums, rest[0])]
            values, gradient = rest
            return [gradient_of(GATED[name], sums, gradient * values), gate(name, sums, gradient)]
        result = gate(name, sums, rest.pop(0)) if name in GATED else activate(name, sums)
        return [result + rest[0] if rest else result]


@dataclass(frozen=True)
class Array:
    start: cute.Pointer
    strides: tuple[Int64, ...]

    def at(self, coords: tuple[Int32, ...], width: int) -> cute.Pointer:
        return self.start + cute.assume(offset(coords, self.strides), divby=width)


@dataclass(frozen=True)
class Walk:
    """A thread takes `width` neighbouring elements of a row, and 2**`shift` threads share a row."""

    sizes: tuple[Int32, Int32]
    blocks: tuple[Divisor, ...]
    shift: Int32
    width: Constexpr[int]

    def coords(self) -> tuple[Int32, ...]:
        *batch, down, across = unravel(cute.arch.block_idx()[0], self.blocks)
        thread = cute.arch.thread_idx()[0]
        column = ((across << self.shift) + (thread & ((1 << self.shift) - 1))) * self.width
        return (*batch, (down * (_THREADS >> self.shift)) + (thread >> self.shift), column)


@cute.kernel
def pointwise(formula: Constexpr[Formula], walk: Walk, inputs: tuple[Array, ...], outputs: tuple[Array, ...]) -> None:
    coords = walk.coords()
    inside = (coords[-2] < walk.sizes[0]) & (coords[-1] < walk.sizes[1])
    grid.follow_previous()
    values = [memory.load_if(inside, array.at(coords, walk.width), walk.width).to(Float32) for array in inputs]
    results = formula.outputs(values)
    for i in cutlass.range_constexpr(len(outputs)):
        memory.store_if(inside, outputs[i].at(coords, walk.width), results[i].to(outputs[i].start.dtype))


def launch(formula: Formula, inputs: Sequence[View], out: View) -> Launch:
    """The views are not empty. They have one shape, but for a gated activation's sums and their gradient."""
    outputs = [out]
    if formula.activation in GATED:
        inputs, outputs = [*halves(inputs[0]), *inputs[1:]], halves(out) if formula.backward else outputs
    views = [view if view.shape else view.restride((1,), (1,)) for view in (*inputs, *outputs)]
    *outer, length = views[0].shape
    dims = [(size, tuple(view.strides[dim] for view in views)) for dim, size in enumerate(outer)]
    dims = merged_dimensions([*dims, (1, (0,) * len(views))])
    dims = [dim for dim in dims if dim[0] > 1] or dims
    *batch, rows = (size for size, _ in dims)
    width = _WIDTH if all(moves_in_runs(view, _WIDTH) for view in views) else 1
    shift = min(6, (length // width - 1).bit_length())
    blocks = (*batch, ceil_div(rows, _THREADS >> shift), ceil_div(length, width << shift))
    arrays = tuple(
        Array(Address(view, width * view.itemsize), tuple(map(Int64, (*(s[i] for _, s in dims), view.strides[-1]))))
        for i, view in enumerate(views)
    )
    walk = Walk((rows, length), tuple(map(Divisor.of, blocks[1:])), shift, width)
    arguments = (formula, walk, arrays[: len(inputs)], arrays[len(inputs) :])
    return Launch(pointwise, *arguments, grid=math.prod(blocks), block=_THREADS, dependent=True)
