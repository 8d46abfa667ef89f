"""A float32 matrix times a vector, without the tensor cores: splitting the vector for them would take a launch."""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from cute_kernels.gemm.elements import Elements
from cute_kernels.gemm.problem import Problem, is_row_major, moves_in_runs, transposed
from cute_kernels.indexing import Divisor, ceil_div, next_power_of_two, offset, unravel
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import grid, memory, smem, threads

# The loads of the matrix that a thread has under way, and their elements if the layout allows.
_LOADS, _WIDTH = 4, 4
# The threads that keep an SM's share of the memory busy.
_BUSY_THREADS = 1024
# K is not split among blocks, so a few of them may not be given more than this each.
_LONGEST_BYTES = 1 << 19


@dataclass(frozen=True)
class Walk:
    """A thread takes runs of `width` elements that are neighbours in memory, and 2**`shift` threads lie side by side.

    The runs go along K if the matrix is `k_major`, and otherwise along its rows.
    """

    matrix: cute.Pointer
    vector: cute.Pointer
    matrix_strides: tuple[Int64, ...]
    vector_strides: tuple[Int64, ...]
    k: Int32
    blocks: tuple[Divisor, ...]
    shift: Int32
    width: Constexpr[int]
    k_major: Constexpr[bool]

    @property
    def threads(self) -> int:
        return _threads(self.k_major)

    def place(self, block: Int32) -> tuple[Int32, Int32, Int32, Int32]:
        """This thread's first row and K, the gap between its runs, and the bits in which its row's threads differ."""
        thread, lanes = cute.arch.thread_idx()[0], 1 << self.shift
        along, across, lines = (thread & (lanes - 1)) * self.width, thread >> self.shift, self.threads >> self.shift
        if self.k_major:
            return block * lines + across, along, lanes * self.width, lanes - 1
        return block * lanes * self.width + along, across, lines, self.threads - lanes

    def products(self, batch: tuple[Int32, ...], row: Int32, first: Int32, gap: Int32) -> cute.TensorSSA:
        """The sums of `_LOADS` runs. Past the end of K they are zero."""
        loaded, count = [], self.width if self.k_major else 1
        matrix, vector = offset((*batch, row, first), self.matrix_strides), offset((*batch, first), self.vector_strides)
        for i in range(_LOADS):
            inside = i * gap < self.k - first
            run = memory.load_if(inside, self.matrix + cute.assume(matrix, divby=self.width), self.width)
            loaded.append((run, memory.load_if(inside, self.vector + cute.assume(vector, divby=count), count)))
            matrix += Int64(gap) * self.matrix_strides[-1]
            vector += Int64(gap) * self.vector_strides[-1]
        terms = [run * (factors if self.k_major else factors[0]) for run, factors in loaded]
        return sum(terms[1:], terms[0])


def _threads(k_major: bool) -> int:
    return 256 if k_major else 1024


@cute.jit
def _total(sums: cute.TensorSSA, bits: Int32) -> cute.TensorSSA:
    """Over the threads whose indices differ only in `bits`, in a fixed order. The first of them gets the result."""
    thread, size = cute.arch.thread_idx()[0], cute.size(sums.shape)
    held = cute.make_rmem_tensor(size, Float32)
    held.store(sums)
    for bit in cutlass.range_constexpr(5):
        if bits & (1 << bit) != 0:
            for i in cutlass.range_constexpr(size):
                held[i] += threads.shuffle(held[i], threads.lane_index() ^ (1 << bit))
    if bits >= 32:
        _slot(thread, size).store(held.load())
        threads.sync()
        if thread & bits == 0:
            gap = cutlass.max(32, bits & -bits)
            for other in cutlass.range(gap, bits + 1, gap, unroll=4):
                held.store(held.load() + _slot(thread + other, size).load())
    return held.load()


def _slot(thread: Int32, size: int) -> cute.Tensor:
    return smem.tensor(smem.element(smem.dynamic(), thread, 4 * size), Float32, size, 1)


@cute.kernel
def matrix_vector(walk: Walk, out: Elements) -> None:
    *batch, block = unravel(cute.arch.block_idx()[0], walk.blocks)
    row, first, gap, bits = walk.place(block)
    sums, left = cute.full((walk.width,), 0, Float32), Int32(row < out.sizes[0]) * (walk.k - first)
    grid.follow_previous()
    while left > 0:
        sums += walk.products(tuple(batch), row, walk.k - left, gap)
        left -= _LOADS * gap
    if cutlass.const_expr(walk.k_major):
        sums = cute.full((1,), sums.reduce(cute.ReductionOp.ADD, Float32(0), 0), Float32)
    sums = _total(sums, bits)
    if cute.arch.thread_idx()[0] & bits == 0:
        out.store(sums, tuple(batch), [(row + i, Int32(0)) for i in range(cute.size(sums.shape))])


def launch(problem: Problem, device: Device) -> Launch | None:
    """None unless the problem has one row or one column, and enough of the other for its length."""
    if problem.a.itemsize != 4 or problem.gated or 1 not in problem.sizes[:2] or problem.sizes[2] == 0:
        return None
    problem = problem if problem.sizes[1] == 1 else problem.swapped()
    matrix, vector, (rows, _, k), count = problem.a, problem.b, problem.sizes, math.prod(problem.batch)
    k_major = is_row_major(matrix)
    width = (
        _WIDTH
        if all(moves_in_runs(view, _WIDTH) for view in ((matrix, vector) if k_major else (transposed(matrix),)))
        else 1
    )
    lanes = (_lanes_along_k if k_major else _lanes_along_rows)(rows, k, count, width, device.sm_count)
    block_rows = _threads(k_major) // lanes if k_major else lanes * width
    blocks = (*problem.batch, ceil_div(rows, block_rows))
    if math.prod(blocks) >= 2**31 or (2 * math.prod(blocks) < device.sm_count and 4 * block_rows * k > _LONGEST_BYTES):
        return None
    starts = Address(matrix, 4 * width), Address(vector, 4 * width if k_major else 4)
    strides = tuple(map(Int64, matrix.strides)), tuple(map(Int64, (*vector.strides[:-2], vector.strides[-1])))
    walk = Walk(*starts, *strides, k, tuple(map(Divisor.of, blocks[1:])), lanes.bit_length() - 1, width, k_major)
    shape = {"grid": math.prod(blocks), "block": walk.threads, "shared_bytes": 4 * width * walk.threads}
    return Launch(matrix_vector, walk, Elements.of(problem), **shape, dependent=True)


def _lanes_along_k(rows: int, k: int, count: int, width: int, sm_count: int) -> int:
    """A warp, or more if the rows are too few to keep the GPU busy, but no more than a row has pairs of runs."""
    wanted = max(32, sm_count * _BUSY_THREADS // (rows * count))
    return next_power_of_two(min(wanted, ceil_div(k, 2 * width), _threads(True)) + 1) // 2


def _lanes_along_rows(rows: int, k: int, count: int, width: int, sm_count: int) -> int:
    """At least a sector, and enough that the blocks make one wave and that each thread has some of K."""
    wanted = max(8 // width, ceil_div(count * rows, sm_count * width), _threads(False) // k)
    return next_power_of_two(min(wanted, ceil_div(rows, width), _threads(False)))
