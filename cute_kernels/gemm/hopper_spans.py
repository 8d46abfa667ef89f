"""A stage's multiplies on Hopper, for an `Arithmetic` that waits for each span. The other warpgroups fill the gaps."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32

from cute_kernels.gemm import splitting
from cute_kernels.gemm.arithmetic import promote
from cute_kernels.gemm.epilogue import ROWS
from cute_kernels.gemm.operand import SPAN_BYTES, span_of
from cute_kernels.gemm.pipeline import Pipeline
from cute_kernels.gemm.scales import Products
from primitives import matrix, smem, threads, wgmma
from primitives.ring import Cursor, Ring

_MMA_ROWS = 64
# A split tile this narrow has the registers to sum each instruction's K apart, which overlaps them and cuts off less.
_NARROW, _WAYS = 16, 4


@dataclass(frozen=True)
class Full:
    """A step that can start: where its stage is, and any block scales for each run."""

    start: cute.Pointer
    products: tuple[Products, ...]


@dataclass(frozen=True)
class Spans:
    """One warp's multiplies. A run is one span of one of the `blocks` of 64 rows in its `share` of a tile.

    From the end of a run to the start of the next, the warpgroup does as little as it can. So it gets a step's scales
    and waits for its stage during the step before.
    """

    pipeline: Pipeline
    blocks: Constexpr[int]
    share: Int32 | int
    warp: Int32
    lane: Int32

    @property
    def _runs(self) -> list[tuple[int, int]]:
        return list(itertools.product(range(self.pipeline.spans), range(self.blocks)))

    def _row(self, block: int) -> Int32:
        return (self.share * self.blocks + block) * _MMA_ROWS + (self.warp & 3) * ROWS

    def wait_full(self, cursor: Cursor) -> Full:
        self.pipeline.wait_full(cursor)
        start, scales = smem.settled(self.pipeline.stage(cursor.stage)[0]), self.pipeline.scales
        if scales is None:
            return Full(start, ())
        staged = start + (self.pipeline.a.nbytes + self.pipeline.b.nbytes)
        return Full(start, tuple(scales.read(staged, span, self._row(block), self.lane) for span, block in self._runs))

    def multiply(
        self, acc: cute.Tensor, cursor: Cursor, full: Full, step: Int32, steps: Int32, release: Callable[..., None]
    ) -> Full:
        """Add a full stage to `acc`, `release` it as soon as it has been read, and wait for the tile's next one."""
        pipeline, arithmetic, size = self.pipeline, self.pipeline.arithmetic, self.pipeline.b.rows // 2
        ways = _WAYS if arithmetic.split and pipeline.b.rows <= _NARROW else 1
        partials = [cute.make_rmem_tensor(size, arithmetic.partial_type) for _ in range(ways)]
        for run, (span, block) in enumerate(self._runs):
            sums, last = _part(acc, block, self.blocks), run + 1 == len(self._runs)
            targets = partials if arithmetic.promoted else [sums]
            # A false that the assembler cannot see through. It would give each partial sum new registers, and spill.
            keep = (run > 0 and step < 0) if arithmetic.promoted else span > 0 or step > 0
            self._start(targets, full, span, block, keep)
            if last:
                ahead = self._finish(targets, cursor, step + 1 < steps, release)
            else:
                wgmma.wait(0, *targets)
            if arithmetic.promoted:
                total = functools.reduce(operator.add, (target.load() for target in targets))
                promote(
                    sums, total, None if pipeline.scales is None else pipeline.scales.tile.factors(full.products[run])
                )
        return ahead

    def lead(self, acc: cute.Tensor, full: Full) -> None:
        """Start a tile's first step in `acc` itself, which leaves the registers of the partial sums free meanwhile."""
        for block in range(self.blocks):
            self._start([_part(acc, block, self.blocks)], full, 0, block, False)

    def end_lead(
        self, acc: cute.Tensor, cursor: Cursor, full: Full, steps: Int32, release: Callable[..., None]
    ) -> Full:
        ahead = self._finish([acc], cursor, steps > 1, release)
        for block, products in enumerate(full.products):
            assert self.pipeline.scales is not None
            sums = _part(acc, block, self.blocks)
            for i, factor in enumerate(self.pipeline.scales.tile.factors(products)):
                sums[i] *= factor
        return ahead

    def _finish(self, targets: list[cute.Tensor], cursor: Cursor, more: Boolean, release: Callable[..., None]) -> Full:
        """Wait for the next stage if there is `more`, and for the last run of this one."""
        pipeline = self.pipeline
        ahead = self.wait_full(_next_if(more, pipeline.ring, cursor))
        wgmma.wait(0, *targets)
        if pipeline.scales is not None or pipeline.arithmetic.through_registers:
            threads.sync_warp()
        release(cursor.stage)
        return ahead

    def _start(self, targets: list[cute.Tensor], full: Full, span: int, block: int, keep: Boolean | bool) -> None:
        """Each target takes an equal part of the span."""
        pipeline, arithmetic, ways = self.pipeline, self.pipeline.arithmetic, len(targets)
        a_stage, b_stage = full.start, full.start + pipeline.a.nbytes
        a, b = (
            pipeline.a.tile(a_stage, _MMA_ROWS, self.share * self.blocks + block),
            pipeline.b.tile(b_stage, pipeline.b.rows),
        )
        products = _products(pipeline, a, b, span, (self.warp & 3) * ROWS)
        wgmma.fence(*(left for left, _ in products[:2] if arithmetic.through_registers))
        for (i, (left, right)), way in itertools.product(enumerate(products), range(ways)):
            if ways > 1:
                left = _part(left, way, ways)
                right = cute.local_tile(right, (pipeline.b.rows, splitting.SPAN // ways), (0, way))
            wgmma.mma(targets[way], left, right, accumulate=i > 0 or keep, signed=arithmetic.signed)
        wgmma.commit()


def can_lead(pipeline: Pipeline) -> bool:
    """Whether a step is one span of promoted float32 sums, from shared memory alone."""
    arithmetic = pipeline.arithmetic
    return arithmetic.promoted and not arithmetic.through_registers and not arithmetic.signed and pipeline.spans == 1


def _next_if(condition: Boolean, ring: Ring, cursor: Cursor) -> Cursor:
    following = ring.next(cursor)
    pairs = (following.stage, cursor.stage), (following.parity, cursor.parity)
    return Cursor(*(Int32(cutlass.select_(condition, *pair)) for pair in pairs))


def _part(registers: cute.Tensor, index: int, parts: int) -> cute.Tensor:
    size = cute.size(registers) // parts
    return cute.make_tensor(registers.iterator + index * size, cute.make_layout(size))


def _products(
    pipeline: Pipeline, a: cute.Tensor, b: cute.Tensor, span: int, row: Int32
) -> list[tuple[cute.Tensor, cute.Tensor]]:
    """The operands of one span's multiplies. The small terms of a split go first, where less of them is cut off."""
    if not pipeline.arithmetic.through_registers:
        return [(span_of(a, span), span_of(b, span))]
    fragment = _read(a, row, span * splitting.SPAN)
    if not pipeline.arithmetic.split:
        return [(fragment, span_of(b, span))]
    high, low = (cute.make_rmem_tensor(fragment.shape, Float32) for _ in range(2))
    for part, values in zip((high, low), splitting.parts(fragment.load()), strict=True):
        part.store(values)
    b_high, b_low = (span_of(b, 2 * span + part) for part in (splitting.HIGH, splitting.LOW))
    return [(low, b_high), (high, b_low), (high, b_high)]


def _read(a: cute.Tensor, row: Int32, k: int) -> cute.Tensor:
    """A warp's fragments of 16 rows and one span of 32-bit elements."""
    fragment, lane = cute.make_rmem_tensor(splitting.SPAN // 2, Float32), threads.lane_index()
    k_major = isinstance(a.shape[1], tuple)
    a = smem.tensor(a.iterator, Float32, a.shape, a.stride, SPAN_BYTES)
    for i in range(0, cute.size(fragment), 4):
        if k_major:
            place = (row + (lane & 15)) * splitting.SPAN + (lane >> 4) * 4
            start = a.iterator + cute.assume(place, divby=4) + a.layout((0, k + 2 * i))
            matrix.load(cute.make_tensor(fragment.iterator + i, cute.make_layout(4)), start)
            continue
        for j in range(4):
            fragment[i + j] = a[row + (lane >> 2) + j % 2 * 8, k + 2 * i + j // 2 * 4 + (lane & 3)]
    return fragment
