"""What the fused kernels share: the operands' two rings of stages, their producer, and the step between products.

A block takes 128 rows of `a`. It sums their whole hidden width over K, and then multiplies that by `c`, 64 columns
at a time. Tiles of `a` pass through one ring, and those of `b` and `c`, which are the same size, through the other.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32

from cute_kernels.gemm.activation import activate
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.epilogue import Epilogue, Subtile, buffer_bytes
from cute_kernels.gemm.operand import SPAN, Operand, Panel
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.gemm.shared_memory import BARRIER_BYTES, SHARED_BYTES
from cute_kernels.indexing import ceil_div, round_up
from primitives import View, grid, smem, threads
from primitives.ring import Cursor, Ring

MAX_WIDTH = 256
TILE_ROWS, CHUNK = 128, 64
STORING_WARPS = 8

_MAX_STAGES = 16
_STAGES_OFFSET = BARRIER_BYTES + STORING_WARPS * buffer_bytes(CHUNK, 2)


@dataclass(frozen=True)
class Stages:
    """`count` stages of `nbytes` from byte `offset` of shared memory on, with the `index`-th ring of barriers."""

    index: Constexpr[int]
    nbytes: Constexpr[int]
    offset: Int32
    count: Int32

    @property
    def ring(self) -> Ring:
        return Ring.at(smem.dynamic(self.index * Ring.nbytes(_MAX_STAGES)), self.count)

    @property
    def end(self) -> Int32:
        return self.offset + self.count * self.nbytes

    def at(self, stage: Int32) -> cute.Pointer:
        return smem.element(smem.element(smem.dynamic(), self.offset >> 10, 1024), stage, self.nbytes)

    def load(self, cursor: Cursor, panel: Panel, step: Int32 | int) -> Cursor:
        panel.load(self.at(cursor.stage), step, self.ring.acquire(cursor, panel.nbytes))
        return self.ring.next(cursor)


@dataclass(frozen=True)
class Chain:
    """If the weights are `resident`, their ring has a stage for each tile of `b` and `c`, which is loaded only once."""

    a: Operand
    b: Operand
    c: Operand
    inputs: Stages
    weights: Stages
    resident: Boolean
    chunks: Int32
    activation: Constexpr[str | None]
    scheduler: Scheduler
    epilogue: Epilogue

    @staticmethod
    def of(first: Problem, c: View, activation: str | None, sm_count: int) -> "Chain":
        """`first` holds `a`, `b` and the final output. `c` is [*batch, N, width], and TMA can load all three."""
        width = round_up(first.sizes[1], SPAN)
        a, b = Operand.of(first.a, TILE_ROWS, SPAN), Operand.of(first.b, width, SPAN)
        chunks, room = ceil_div(c.shape[-2], CHUNK), SHARED_BYTES - _STAGES_OFFSET
        tiles = ceil_div(first.sizes[2], SPAN) + chunks
        resident = tiles <= min(_MAX_STAGES, (room - 3 * a.nbytes) // b.nbytes)
        weights = Stages(0, b.nbytes, _STAGES_OFFSET, tiles if resident else room // (a.nbytes + b.nbytes))
        inputs = Stages(1, a.nbytes, weights.end, (SHARED_BYTES - weights.end) // a.nbytes)
        scheduler = Scheduler.of(first, GemmConfig(Tiling(TILE_ROWS, width)), sm_count)
        epilogue = Epilogue.of(first, CHUNK, BARRIER_BYTES, 1)
        return Chain(
            a, b, Operand.of(c, CHUNK, width), inputs, weights, resident, chunks, activation, scheduler, epilogue
        )

    @property
    def width(self) -> int:
        """The hidden width, padded."""
        return self.b.rows

    @cute.jit
    def set_up(self, releases: Constexpr[int]) -> None:
        """A whole warp: initialise both rings, a stage in each lane."""
        for stages in (self.inputs, self.weights):
            if threads.lane_index() < stages.count:
                stages.ring.init_stage(threads.lane_index(), releases=releases)

    def rewind(self, weights: Cursor) -> Cursor:
        """A consumer's place in the weights' ring for its next tile: resident stages stay in their first phase."""
        return Cursor(weights.stage, Int32(cutlass.select_(self.resident, 0, weights.parity)))

    @cute.jit
    def produce(self) -> None:
        """One thread: load every stage of this block's tiles."""
        scheduler, inputs, weights = self.scheduler, Ring.start(), Ring.start()
        unit = scheduler.first_unit()
        grid.follow_previous()
        while unit < scheduler.units:
            work, needs_weights = scheduler.work(unit), ~self.resident | (unit < scheduler.clusters)
            a, b = self.a.panel(work.row, work.batch), self.b.panel(Int32(0), work.batch)
            for step in cutlass.range(work.steps, unroll=1):
                inputs = self.inputs.load(inputs, a, step)
                if needs_weights:
                    weights = self.weights.load(weights, b, step)
            if needs_weights:
                for chunk in cutlass.range(self.chunks, unroll=1):
                    weights = self.weights.load(weights, self.c.panel(chunk * CHUNK, work.batch), 0)
            unit += scheduler.clusters

    def hidden(self, sums: cute.TensorSSA, subtile: Subtile) -> cute.TensorSSA:
        """A subtile of the first product as the second takes it: activated, rounded, and zero in the padding."""
        values = cute.make_rmem_tensor(subtile.width // 2, Float32)
        values.store(activate(self.activation, sums))
        if subtile.col + subtile.width == self.width:
            left = self.b.extent - subtile.col - 2 * (threads.lane_index() & 3)
            for i in range(subtile.width // 2):
                values[i] = Float32(cutlass.select_(i // 4 * 8 + i % 2 < left, values[i], Float32(0)))
        return values.load().to(self.a.map.dtype)
