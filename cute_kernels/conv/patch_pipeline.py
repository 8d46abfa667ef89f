"""The pipeline in which a patch of pixels lasts for a step of each tap of a plane.

The filters go through the stages, a tap in each, or stay in shared memory if they all fit. A patch is credited to the
barrier of its first step, and is loaded when that stage is free: by then, the patch that it replaces must be dead.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from cute_kernels.conv.geometry import Convolution
from cute_kernels.conv.patches import WIDTH, Patches, patch_bytes, sides
from cute_kernels.gemm.config import MAX_STAGES, GemmConfig, Tiling
from cute_kernels.gemm.operand import SPAN, SPAN_BYTES
from cute_kernels.gemm.pipeline import Pipeline, load_in_turn
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.gemm.shared_memory import SHARED_BYTES, SharedMemory
from cute_kernels.indexing import Divisor, ceil_div, pick
from primitives import grid, smem
from primitives.ring import Cursor, Ring

_LEAST_STAGES = 3


@dataclass(frozen=True)
class Buffers:
    """How many patches and taps of the filters shared memory holds, and how many steps the loads may run ahead."""

    patches: int
    slots: int
    stages: int
    resident: bool

    @staticmethod
    def of(conv: Convolution, tiling: Tiling) -> "Buffers | None":
        (pixels, filters), taps = sides(tiling), conv.axes[-1].taps * conv.axes[-2].taps
        room, patch = SHARED_BYTES - SharedMemory.of(tiling, 2, 1).stages_offset, patch_bytes(conv, pixels)
        steps, slot = conv.taps * ceil_div(conv.channels, SPAN), filters * SPAN_BYTES

        def lead(patches: int) -> int:
            return min((patches - 1) * taps + 1, MAX_STAGES)

        if conv.filters <= filters and (count := min(4, (room - steps * slot) // patch)) >= 2:
            return Buffers(count, steps, lead(count), True)
        stages, count = max((min((room - count * patch) // slot, lead(count)), count) for count in (2, 3, 4))
        return Buffers(count, stages, stages, False) if stages >= _LEAST_STAGES else None


@dataclass(frozen=True)
class Step:
    """A step's barriers, its slot of the filters, its patch and its tap. `move` is the tap's offset in the patch."""

    stage: Int32
    slot: Int32
    patch: Int32
    tap: Int32
    tap_in_line: Int32
    move: Int32


def _after(index: Int32, count: Int32) -> Int32:
    return pick(index + 1 == count, 0, index + 1)


@dataclass(frozen=True)
class PatchRing:
    """Stands for a `Ring` whose cursors have a `Step` as their stage.

    The tensor cores wait while a warp finds its next step, so all of it is counted and none divided. `moves` are the
    bytes to the next tap in a line, and from its last to the first of the next line.
    """

    stages: Divisor
    slots: Divisor
    patches: Divisor
    taps: Divisor
    line_taps: Int32
    moves: tuple[Int32, Int32]
    resident: Boolean

    @property
    def barriers(self) -> Ring:
        return Ring.at(smem.dynamic(), self.stages.value)

    def start(self) -> Cursor:
        return Cursor(Step(*(Int32(0) for _ in range(6))), Int32(0))

    def next(self, cursor: Cursor) -> Cursor:
        step, plain = cursor.stage, self.barriers.next(_plain(cursor))
        tap, tap_in_line = _after(step.tap, self.taps.value), _after(step.tap_in_line, self.line_taps)
        patch = pick(tap == 0, _after(step.patch, self.patches.value), step.patch)
        move = pick(tap == 0, 0, step.move + pick(tap_in_line == 0, *self.moves[::-1]))
        return Cursor(
            Step(plain.stage, _after(step.slot, self.slots.value), patch, tap, tap_in_line, move), plain.parity
        )

    def skip(self, cursor: Cursor, steps: Int32) -> Cursor:
        """Over a whole tile."""
        step, (laps, stage) = cursor.stage, self.stages.divmod(cursor.stage.stage + steps)
        slot, patch = self.slots.divmod(step.slot + steps), self.patches.divmod(step.patch + self.taps.divmod(steps)[0])
        return Cursor(replace(step, stage=stage, slot=slot[1], patch=patch[1]), cursor.parity ^ (laps & 1))

    def init_stage(self, stage: Int32, **counts: Any) -> None:
        self.barriers.init_stage(stage, **counts)

    def wait_full(self, cursor: Cursor) -> None:
        self.barriers.wait_full(_plain(cursor))

    def release(self, step: Step, **to: Any) -> None:
        self.barriers.release(step.stage, **to)


def _plain(cursor: Cursor) -> Cursor:
    return Cursor(cursor.stage.stage, cursor.parity)


@dataclass(frozen=True)
class PatchPipeline(Pipeline):
    """Shared memory holds the slots of the filters and then the patches."""

    patch_ring: Any = None

    @staticmethod
    def around(conv: Convolution, problem: Problem, config: GemmConfig, memory: SharedMemory) -> "PatchPipeline":
        buffers, (height, width) = Buffers.of(conv, config.tiling), conv.axes[-2:]
        assert buffers is not None
        stages, slots, patches = map(Divisor.of, (buffers.stages, buffers.slots, buffers.patches))
        moves = width.dilation * SPAN_BYTES, (height.dilation * (WIDTH + width.reach) - width.reach) * SPAN_BYTES
        ring = PatchRing(
            stages, slots, patches, Divisor.of(height.taps * width.taps), width.taps, moves, buffers.resident
        )
        return PatchPipeline(**vars(replace(Pipeline.of(problem, config, memory), stages=ring.stages)), patch_ring=ring)

    @property
    def ring(self) -> Any:
        return self.patch_ring

    def _oriented(self, first: Any, second: Any) -> tuple[Any, Any]:
        """From what belongs to `a` and `b` to what belongs to the pixels and the filters, or back."""
        return (first, second) if isinstance(self.a, Patches) else (second, first)

    @property
    def end(self) -> int:
        patches, filters = self._oriented(self.a, self.b)
        return self.offset + self.ring.slots.value * filters.nbytes + self.ring.patches.value * patches.nbytes

    def _buffers(self, step: Step) -> tuple[cute.Pointer, cute.Pointer]:
        (patches, filters), start = self._oriented(self.a, self.b), smem.dynamic(self.offset)
        first_patch = smem.element(start, self.ring.slots.value, filters.nbytes)
        return smem.element(first_patch, step.patch, patches.nbytes), smem.element(start, step.slot, filters.nbytes)

    def stage(self, index: Step) -> tuple[cute.Pointer, cute.Pointer]:
        patch, slot = self._buffers(index)
        return self._oriented(patch + cute.assume(index.move, divby=SPAN_BYTES), slot)

    def skip(self, cursor: Cursor, steps: Int32) -> Cursor:
        return self.ring.skip(cursor, steps)

    @cute.jit
    def produce(self, scheduler: Scheduler) -> None:
        """One thread. The blocks of a cluster have the same filters, and take turns to load them."""
        ring, sharers, unit = self.ring, scheduler.sharers, scheduler.first_unit()
        cursor, turn, fresh = ring.start(), scheduler.position()[0] + scheduler.position()[1], Boolean(True)
        grid.follow_previous()
        while unit < scheduler.units:
            work = scheduler.work(unit)
            patches, filters = self._oriented(self.a.panel(work.row, work.batch), self.b.panel(work.col, work.batch))
            for step in cutlass.range(work.steps, unroll=1):
                first, (patch, slot) = cursor.stage.tap == 0, self._buffers(cursor.stage)
                nbytes = Int32(first) * patches.nbytes + Int32(fresh) * filters.nbytes
                full = ring.barriers.acquire(_plain(cursor), nbytes)
                if first:
                    patches.load(patch, step, full)
                if fresh:
                    turn = load_in_turn(filters, slot, step, full, sharers, turn, (1 << sharers) - 1)
                cursor = ring.next(cursor)
            unit, fresh = unit + scheduler.clusters, ~ring.resident
        # The other blocks release their stages to this one, which must not exit before they have.
        if sharers > 1:
            for _ in cutlass.range(self.stages.value, unroll=1):
                ring.barriers.wait_empty(_plain(cursor))
                cursor = ring.next(cursor)
