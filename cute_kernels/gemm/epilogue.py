"""From accumulator registers to the output. Each warp works alone, on subtiles of 16 rows.

A subtile arrives in the MMA's layout: element i of lane t is row t / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (t % 4) +
i % 2. It gets its scales, bias, activation and residual, is rounded, and goes through the warp's own staging buffers.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Numeric

from cute_kernels.gemm.activation import GATED, activate, gate
from cute_kernels.gemm.direct import Direct
from cute_kernels.gemm.pieces import Output
from cute_kernels.gemm.problem import Problem, is_row_major, memory_order, tma_can_store
from cute_kernels.indexing import offset, round_up
from cute_kernels.runtime.arguments import Address
from primitives import View, cache, matrix, memory, smem, tensor_map, threads, tma
from primitives.tensor_map import TensorMap

ROWS = 16


@dataclass(frozen=True)
class Subtile:
    """Its place in a warp's share of a tile, and where its `width / 2` values start among a thread's accumulators."""

    index: int
    row: int
    col: int
    width: int
    start: int

    def of(self, registers: cute.Tensor) -> cute.Tensor:
        return cute.make_tensor(registers.iterator + self.start, cute.make_layout(self.width // 2))


class Sums(Protocol):
    """A warp's accumulators, wherever the architecture keeps them."""

    def read(self, subtile: Subtile) -> cute.TensorSSA: ...


@dataclass(frozen=True)
class Registers:
    acc: cute.Tensor

    def read(self, subtile: Subtile) -> cute.TensorSSA:
        return subtile.of(self.acc).load()


def subtile_widths(cols: int, itemsize: int) -> list[int]:
    """Runs of 128 bytes, and then the rest in powers of two."""
    widest = 128 // itemsize
    return [widest] * (cols // widest) + [width for width in (32, 16, 8) if cols % widest & width]


def subtiles(rows: int, cols: int, itemsize: int) -> list[Subtile]:
    """The subtiles of one warp of a warpgroup that holds `rows` × `cols` accumulators."""
    found: list[Subtile] = []
    for block in range(rows // 64):
        col = 0
        for width in subtile_widths(cols, itemsize):
            found.append(Subtile(len(found), 64 * block, col, width, (block * cols + col) // 2))
            col += width
    return found


def buffer_bytes(cols: int, itemsize: int) -> int:
    return round_up(ROWS * subtile_widths(cols, itemsize)[0] * itemsize, 256)


def _swizzle(row_bytes: int) -> int:
    return row_bytes if row_bytes > 16 else 0


@dataclass(frozen=True)
class Corner:
    """Where a warp's first subtile goes in the output."""

    row: Int32
    col: Int32
    batch: tuple[Int32, ...]


Fetched: TypeAlias = list[list[Numeric]]
"""What a thread has loaded for one tile of each of the epilogue's vectors."""


@dataclass(frozen=True)
class Vector:
    """A bias or a scale, with an element for each row or for each column."""

    start: cute.Pointer
    stride: Int64
    size: Int32
    along_rows: Constexpr[bool]
    batch_strides: tuple[Int64, ...]

    @staticmethod
    def bias_of(problem: Problem) -> "Vector | None":
        if (bias := problem.bias) is None:
            return None
        size = bias.shape[-1] >> problem.gated
        *outer, stride = map(Int64, bias.strides)
        return Vector(Address(bias, bias.itemsize), stride, size, problem.bias_axis == "rows", tuple(outer))

    @staticmethod
    def scales_of(problem: Problem) -> "tuple[Vector, ...]":
        """Those that the main loop has not applied. One number goes along the rows, which takes no shuffles."""
        if problem.scales is None or problem.has_block_scales:
            return ()
        return tuple(
            Vector(s.start, s.strides[-2], s.lines, i == 0 or s.lines == 1, s.strides[:-2])
            for i, s in enumerate(problem.scales)
        )

    @property
    def second_half(self) -> "Vector":
        """With a gated activation, `size` counts the gates, and the bias of the values follows theirs."""
        return replace(self, start=self.start + Int64(self.size) * self.stride)

    def at(self, place: Int32) -> Numeric:
        """The element at `place`, or the last one if that is past the end."""
        return (self.start + Int64(cutlass.min(place, self.size - 1)) * self.stride).load()

    def fetch(self, corner: Corner, rows: int, cols: int) -> list[Numeric]:
        """Start loading what a warp needs for one tile: its own rows, or every 32nd column in each lane."""
        lane = threads.lane_index()
        if self.along_rows:
            places = [corner.row + (lane >> 2) + row + half for row in range(0, rows, 64) for half in (0, 8)]
        else:
            places = [corner.col + lane + col for col in range(0, cols, 32)]
        own = replace(self, start=self.start + offset(corner.batch[: len(self.batch_strides)], self.batch_strides))
        return [own.at(place) for place in places]

    def spread(self, fetched: list[Numeric], subtile: Subtile) -> cute.TensorSSA:
        """The element for each of a thread's values in `subtile`."""
        groups = subtile.width // 8
        if self.along_rows:
            values, strides = [Float32(x) for x in fetched[subtile.row // 32 :][:2]], (0, 1, 0)
        else:
            pair = (threads.lane_index() & 3) * 2
            columns = [subtile.col + 8 * group + odd for group in range(groups) for odd in (0, 1)]
            values, strides = [threads.shuffle(Float32(fetched[c // 32]), pair + c % 32) for c in columns], (1, 0, 2)
        held = cute.make_rmem_tensor(len(values), Float32)
        for i, value in enumerate(values):
            held[i] = value
        spread = cute.make_tensor(held.iterator, cute.make_layout((2, 2, groups), stride=strides))
        return spread.load().reshape((4 * groups,))


@dataclass(frozen=True)
class TmaOutput:
    """An output that TMA can store to, with a map for each width of subtile."""

    maps: tuple[TensorMap, ...]
    widths: Constexpr[tuple[int, ...]]
    policy: Int64

    @property
    def dtype(self) -> type[Numeric]:
        return self.maps[0].dtype

    @cute.jit
    def wait_for_buffer(self, pending: Constexpr[int]) -> None:
        if threads.elect():
            tma.store_wait(pending)
        threads.sync_warp()

    @cute.jit
    def write(self, staged: cute.Tensor, row_major: Constexpr[bool], at: Corner) -> None:
        map = self.maps[self.widths.index(staged.shape[1])]
        coords = (at.col, at.row) if cutlass.const_expr(row_major) else (at.row, at.col)
        tma.store_fence()
        threads.sync_warp()
        if threads.elect():
            tma.store(map, (*coords, *at.batch[: map.rank - 2][::-1]), staged.iterator, policy=self.policy)
            tma.store_commit()


@dataclass(frozen=True)
class StridedOutput:
    """Any other output, written an element at a time with the lanes side by side along the last of `strides`."""

    start: cute.Pointer
    strides: tuple[Int64, ...]
    sizes: tuple[Int32, Int32]

    @property
    def dtype(self) -> type[Numeric]:
        return self.start.dtype

    def wait_for_buffer(self, pending: int) -> None:
        threads.sync_warp()

    @cute.jit
    def write(self, staged: cute.Tensor, row_major: Constexpr[bool], at: Corner) -> None:
        first_line, first = (at.row, at.col) if cutlass.const_expr(row_major) else (at.col, at.row)
        lines, length = staged.shape if cutlass.const_expr(row_major) else staged.shape[::-1]
        lanes = min(length, 32)
        at_once = 32 // lanes
        line, place = threads.lane_index() >> (lanes.bit_length() - 1), threads.lane_index() & (lanes - 1)
        coords = (*at.batch[: len(self.strides) - 2], first_line + line, first + place)
        start, gap = self.start + offset(coords, self.strides), at_once * self.strides[-2]
        lines_left, left = self.sizes[0] - coords[-2], self.sizes[1] - coords[-1]
        # Reads go in batches ahead of their writes, so that their latencies overlap.
        batch = cute.make_layout((min(8, lines // at_once), length // lanes), stride=(at_once * length, lanes))
        count, runs = batch.shape
        threads.sync_warp()
        for group in cutlass.range(lines // (count * at_once), unroll=1):
            done = group * (count * at_once)
            values = cute.make_tensor(staged.iterator + ((done + line) * length + place), batch).load()
            for i in cutlass.range_constexpr(count):
                for run in cutlass.range_constexpr(runs):
                    inside = (i * at_once < lines_left - done) & (run * lanes < left)
                    memory.store_if(inside, start + run * lanes * self.strides[-1], values[i, run])
                start += gap


@dataclass(frozen=True)
class VectorOutput(StridedOutput):
    """An output that TMA could store to, in a kernel without TMA: each lane writes 16 bytes at a time."""

    @cute.jit
    def write(self, staged: cute.Tensor, row_major: Constexpr[bool], at: Corner) -> None:
        lines, length = staged.shape if cutlass.const_expr(row_major) else staged.shape[::-1]
        size = 128 // self.dtype.width
        lanes, vector = length // size, cute.make_layout(size)
        line, place = threads.lane_index() >> (lanes.bit_length() - 1), (threads.lane_index() & (lanes - 1)) * size
        coords = (at.row + line, at.col + place) if cutlass.const_expr(row_major) else (at.col + line, at.row + place)
        start = offset((*at.batch, coords[0]), self.strides[:-1]) + coords[1]
        threads.sync_warp()
        for first in cutlass.range_constexpr(0, lines, 32 // lanes):
            source = staged.iterator + cute.assume((first + line) * length + place, divby=size)
            target = self.start + cute.assume(start + first * self.strides[-2], divby=size)
            values = cute.make_tensor(source, vector).load()
            if (coords[0] + first < self.sizes[0]) & (coords[1] < self.sizes[1]):
                cute.make_tensor(target, vector).store(values)


@dataclass(frozen=True)
class Epilogue:
    """Each warp has `buffers` staging buffers of `buffer_bytes`, from byte `offset` of shared memory on.

    A `portable` epilogue uses neither TMA nor stmatrix, which sm_80 lacks.
    """

    output: Output
    bias: Vector | None
    residual: Direct | None
    row_major: Constexpr[bool]
    offset: Constexpr[int]
    buffers: Constexpr[int]
    buffer_bytes: Constexpr[int]
    activation: Constexpr[str | None]
    portable: Constexpr[bool]
    scales: tuple[Vector, ...] = ()
    kept: tuple[Direct, ...] = ()

    @staticmethod
    def of(
        problem: Problem, cols: int, offset: int, buffers: int, evict_first: bool = False, *, portable: bool = False
    ) -> "Epilogue":
        out, bias = problem.out, Vector.bias_of(problem)
        make = problem.make_output or partial(output_of, portable=portable)
        output = make(out, cols, cache.EVICT_FIRST if evict_first else cache.EVICT_NORMAL)
        size = buffer_bytes(cols, out.itemsize)
        staging, scales = (is_row_major(out), offset, buffers, size), Vector.scales_of(problem)
        residual, kept = Direct.residual_of(problem), Direct.kept_of(problem)
        return Epilogue(output, bias, residual, *staging, problem.activation, portable, scales, kept)

    @property
    def dtype(self) -> type[Numeric]:
        return self.output.dtype

    @property
    def fused(self) -> bool:
        """Whether it does more than add a bias, and so needs more registers."""
        return self.activation is not None or self.residual is not None or len(self.scales) > 0

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    def fetch(self, corner: Corner, rows: int, cols: int) -> Fetched:
        """Start loading what `finish` will need for a tile."""
        biases = [] if self.bias is None else [self.bias, self.bias.second_half] if self.gated else [self.bias]
        return [vector.fetch(corner, rows, cols) for vector in (*self.scales, *biases)]

    def finish(self, sums: cute.TensorSSA, fetched: Fetched, subtile: Subtile, corner: Corner) -> cute.TensorSSA:
        """The output values of a subtile."""
        sums = sums.to(Float32) if self.dtype.is_float else sums
        for scale, values in zip(self.scales, fetched, strict=False):
            sums = sums * scale.spread(values, subtile)
        sums = sums if self.bias is None else sums + self.bias.spread(fetched[-1], subtile)
        self._keep([sums], subtile, corner)
        return self._rounded(activate(self.activation, sums), subtile, corner)

    def finish_gated(
        self, gates: cute.TensorSSA, values: cute.TensorSSA, fetched: Fetched, subtile: Subtile, corner: Corner
    ) -> cute.TensorSSA:
        gates, values = gates.to(Float32), values.to(Float32)
        if self.bias is not None:
            gates = gates + self.bias.spread(fetched[0], subtile)
            values = values + self.bias.spread(fetched[1], subtile)
        self._keep([gates, values], subtile, corner)
        return self._rounded(gate(self.activation, gates, values), subtile, corner)

    def _keep(self, sums: list[cute.TensorSSA], subtile: Subtile, corner: Corner) -> None:
        for kept, values in zip(self.kept, sums, strict=False):
            kept.store(values, *_thread_place(subtile, corner))

    def _rounded(self, results: cute.TensorSSA, subtile: Subtile, corner: Corner) -> cute.TensorSSA:
        if self.residual is not None:
            results = results + self.residual.load(*_thread_place(subtile, corner))
        return results.to(self.dtype)

    def store(self, values: cute.Tensor, subtile: Subtile, count: int, corner: Corner, warp: Int32) -> None:
        """Write one of a warp's `count` subtiles, from registers."""
        buffer = subtile.index % self.buffers
        self.output.wait_for_buffer(self.buffers - 1 if subtile.index or count % self.buffers == 0 else 0)
        start = smem.element(smem.dynamic(self.offset), warp * self.buffers + buffer, self.buffer_bytes)
        strides = (subtile.width, 1) if self.row_major else (1, ROWS)
        swizzle = _swizzle(max(strides) * self.dtype.width // 8)
        staged = smem.tensor(start, self.dtype, (ROWS, subtile.width), strides, swizzle)
        (_stage_elements if self.dtype.width == 32 or self.portable else _stage_matrices)(
            staged, values, self.row_major
        )
        self.output.write(
            staged, self.row_major, Corner(corner.row + subtile.row, corner.col + subtile.col, corner.batch)
        )

    def write(self, sums: Sums, rows: int, cols: int, corner: Corner, warp: Int32) -> None:
        """`fetch`, `finish` and `store` for all of a warp's share of `rows` × `cols` accumulators."""
        fetched, pieces = self.fetch(corner, rows, cols), subtiles(rows, cols, self.dtype.width // 8)
        for subtile in pieces:
            values = cute.make_rmem_tensor(subtile.width // 2, self.dtype)
            values.store(self.finish(sums.read(subtile), fetched, subtile, corner))
            self.store(values, subtile, len(pieces), corner, warp)

    def skip(self) -> None:
        """In place of `store` for a subtile that is another block's, so that the buffers keep their turns."""
        tma.store_commit()

    def drain(self) -> None:
        """Before the block exits, and its shared memory with it."""
        self.output.wait_for_buffer(0)


def _thread_place(subtile: Subtile, corner: Corner) -> tuple[tuple[Int32, ...], Int32, Int32, int]:
    lane = threads.lane_index()
    return (
        corner.batch,
        corner.row + subtile.row + (lane >> 2),
        corner.col + subtile.col + (lane & 3) * 2,
        subtile.width,
    )


def output_of(out: View, cols: int, policy: int, *, portable: bool = False) -> TmaOutput | StridedOutput:
    stored = memory_order(out)
    strides = tuple(map(Int64, stored.strides))
    if not tma_can_store(out):
        return StridedOutput(Address(out, out.itemsize), strides, stored.shape[-2:])
    if portable:
        return VectorOutput(Address(out, 16), strides, stored.shape[-2:])
    widths = tuple(dict.fromkeys(subtile_widths(cols, out.itemsize)))
    boxes = [(width, ROWS) if is_row_major(out) else (ROWS, width) for width in widths]
    ones = (1,) * (len(out.shape) - 2)
    maps = (tensor_map.tiled(stored, box + ones, swizzle=_swizzle(box[0] * out.itemsize)) for box in boxes)
    return TmaOutput(tuple(maps), widths, policy)


def _stage_matrices(staged: cute.Tensor, values: cute.Tensor, row_major: bool) -> None:
    lane, width = threads.lane_index(), staged.shape[1]
    right = (lane >> 1) & (8 if width > 8 else 0)
    place = (lane & 15) * width + right if row_major else (right + (lane & 7)) * ROWS + (lane & 8)
    start = staged.iterator + cute.assume(place, divby=8)
    for col in range(0, width, 16):
        fragment = cute.make_tensor(values.iterator + col // 2, cute.make_layout(min(8, width // 2)))
        matrix.store(start + col * staged.stride[1], fragment, transpose=not row_major)


def _stage_elements(staged: cute.Tensor, values: cute.Tensor, row_major: bool) -> None:
    lane, (down, across) = threads.lane_index(), staged.stride
    place = cute.assume((lane >> 2) * down + (lane & 3) * 2 * across, divby=2 if row_major else 1)
    layout = cute.make_layout((2, 2, staged.shape[1] // 8), stride=(across, 8 * down, 8 * across))
    cute.make_tensor(staged.iterator + place, layout).store(values.load().reshape(layout.shape))
