"""Accumulators in Blackwell's tensor memory: its lifetime, and two buffers that pass from the MMA to the epilogue.

Eight warps drain 128 rows. A warp reaches only the 32 lanes of its place in its warpgroup, so the two warpgroups take
16 of them each, and read them in the layout that the epilogue expects.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Numeric

from cute_kernels.gemm.config import MAX_STAGES
from cute_kernels.gemm.epilogue import ROWS, Subtile
from cute_kernels.gemm.shared_memory import BARRIER_BYTES
from cute_kernels.indexing import next_power_of_two
from primitives import cluster, smem, tcgen05, threads, tmem
from primitives.ring import Cursor, Ring

DRAINING_WARPS = 8
TMA_WARP, MMA_WARP = DRAINING_WARPS, DRAINING_WARPS + 1
THREADS = 32 * (MMA_WARP + 1)


def first_row(warp: Int32) -> Int32:
    """The first of the 16 rows, and lanes, that a warp drains."""
    return (warp & 3) * 32 + (warp >> 2) * ROWS


def _sum_type(integers: bool) -> type[Numeric]:
    return Int32 if integers else Float32


@dataclass(frozen=True)
class Allocation:
    """At least `columns` columns for the life of a block, or of a pair. All their threads call both methods."""

    columns: Constexpr[int]
    cta_group: Constexpr[int]

    @property
    def _size(self) -> int:
        return max(32, next_power_of_two(self.columns))

    def _sync(self) -> None:
        threads.sync_warp()
        tcgen05.fence_before_sync()
        (cluster.sync if self.cta_group == 2 else threads.sync)()
        tcgen05.fence_after_sync()

    @cute.jit
    def take(self, warp: Int32) -> cute.Pointer:
        """Allocate and sync the block. The other block of a pair must be known to be running."""
        slot = smem.dynamic(BARRIER_BYTES - 16)
        if warp == MMA_WARP:
            tmem.allocate(slot, self._size, cta_group=self.cta_group)
            tmem.relinquish(cta_group=self.cta_group)
        self._sync()
        return tmem.allocated(slot)

    @cute.jit
    def free(self, memory: cute.Pointer, warp: Int32) -> None:
        self._sync()
        if warp == MMA_WARP:
            tmem.free(memory, self._size, cta_group=self.cta_group)


@dataclass(frozen=True)
class Lanes:
    """A warp's 16 lanes of an accumulator."""

    start: cute.Pointer
    integers: Constexpr[bool] = False

    def read(self, subtile: Subtile) -> cute.TensorSSA:
        sums = cute.make_rmem_tensor(subtile.width // 2, _sum_type(self.integers))
        tmem.load(sums, tmem.at(self.start, column=subtile.col), shape="16x256b")
        tmem.wait_load(sums)
        return sums.load()


@dataclass(frozen=True)
class Accumulators:
    """A ring of `count` buffers of `cols` columns, from `column` on. In a pair, the even block fills both.

    Its barriers are the `index`-th such ring's, after those of the stages.
    """

    column: Constexpr[int]
    cols: Constexpr[int]
    count: Constexpr[int] = 2
    cta_group: Constexpr[int] = 1
    index: Constexpr[int] = 0
    integers: Constexpr[bool] = False

    @property
    def end(self) -> int:
        return self.column + self.count * self.cols

    @property
    def ring(self) -> Ring:
        return Ring.at(smem.dynamic(Ring.nbytes(MAX_STAGES + 2 * self.index)), self.count)

    def set_up(self) -> None:
        """One thread calls it."""
        for stage in range(self.count):
            self.ring.init_stage(stage, releases=DRAINING_WARPS * self.cta_group)

    def buffer(self, memory: cute.Pointer, cursor: Cursor) -> cute.Tensor:
        start = tmem.at(memory, column=self.column + cursor.stage * self.cols)
        return tmem.accumulator(start, (tmem.LANES, self.cols), _sum_type(self.integers), cta_group=self.cta_group)

    def wait_empty(self, cursor: Cursor) -> None:
        """The MMA thread: wait until the buffer has been drained, and all that the warps did before is visible."""
        self.ring.wait_empty(cursor)
        tcgen05.fence_after_sync()

    def publish(self, cursor: Cursor) -> None:
        """The MMA thread: hand the buffer over once the multiplies so far have ended."""
        pair = Int32(3) << cluster.rank() if self.cta_group == 2 else None
        tcgen05.commit(self.ring.full(cursor.stage), multicast=pair, cta_group=self.cta_group)

    def wait_full(self, memory: cute.Pointer, cursor: Cursor, warp: Int32) -> Lanes:
        self.ring.wait_full(cursor)
        threads.sync_warp()
        tcgen05.fence_after_sync()
        return Lanes(
            tmem.at(memory, lane=first_row(warp), column=self.column + cursor.stage * self.cols), self.integers
        )

    def release(self, cursor: Cursor) -> None:
        """A whole draining warp, after its last read."""
        tcgen05.fence_before_sync()
        threads.sync_warp()
        leader = cluster.rank() & ~1 if self.cta_group == 2 else None
        self.ring.release(cursor.stage, block=leader, when=threads.lane_index() == 0)
