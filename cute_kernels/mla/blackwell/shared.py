"""The block's shared and tensor memory, and the barriers that hand their parts from one warp to another.

Of a key's two *halves*, the first is its even panels of values and the first 32 columns of its rope panel, and the
second is the rest. A stage holds both halves of a block of keys, or in a pair the half of this block's rank. Its last
panel holds their rope columns, then some of their partial scores, and then their weights. A tile's queries pass through
one stage, or two in a pair, and its output leaves through the stage of its last keys.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Numeric, Uint32

from cute_kernels.indexing import round_up
from cute_kernels.mla.messages import QUEUE_END, QUEUED, Mask, Queued
from cute_kernels.mla.panels import PANEL_BYTES, ROPE, ROW_BYTES
from cute_kernels.mla.problem import BLOCK, VALUE_WIDTH
from cute_kernels.mla.tiles import ROWS, SPAN
from primitives import cluster, layouts, mbarrier, smem, tcgen05, threads, tmem
from primitives.ring import Cursor, Ring

WARPS = 4
"""Those of a warpgroup."""
ROPE_SPAN, ROPE_ROW_BYTES, ROPE_BYTES = SPAN // 2, ROW_BYTES // 2, PANEL_BYTES // 2
"""The rope columns of one half, which lie under the 64-byte swizzle."""

SUMS = 0
SCORES = SUMS + VALUE_WIDTH // 2
QUERIES = SCORES + BLOCK
ROPE_QUERIES = QUERIES + VALUE_WIDTH // 4
"""The first columns of what tensor memory holds."""

_WEIGHED = 8
"""More than the blocks by which the softmax can be ahead of the sums."""

# Byte offsets. The stages' barriers come first, and the 16 bytes below 1024 are the `Allocation`'s.
_SCORES_RING, _SUMS_RING, _SWAPPED, _NORMALISERS, _MASKS = 96, 112, 448, 1024, 2048
_WEIGHED_BARRIERS = QUEUE_END
_NORMALISED_BARRIERS = _WEIGHED_BARRIERS + _WEIGHED * mbarrier.BYTES


def own_row() -> Int32:
    """The query row of this thread's lane of tensor memory."""
    return cute.arch.thread_idx()[0] & (ROWS - 1)


def own_half() -> Int32:
    """Whether that lane is one of the upper 64."""
    return threads.warp_index() >> 1 & 1


def own_lanes(memory: cute.Pointer) -> cute.Pointer:
    """The 32 lanes that this warp reaches."""
    return tmem.at(memory, lane=32 * (threads.warp_index() & 3))


def read_columns(lanes: cute.Pointer, column: Int32 | int, count: int) -> cute.Tensor:
    """A whole warp: start loading `count` floats into each thread. `tmem.wait_load` follows."""
    fragment = cute.make_rmem_tensor(count, Float32)
    tmem.load(fragment, tmem.at(lanes, column=column))
    return fragment


def rope_unit(start: cute.Pointer, row: Int32, unit: Int32) -> cute.Pointer:
    """One of the four 16-byte units of a row of one half's rope columns."""
    return smem.element(start, layouts.swizzled(4 * row + unit, ROPE_ROW_BYTES), layouts.CHUNK)


def rope_operand(start: cute.Pointer, dtype: type[Numeric], rows: int) -> cute.Tensor:
    return smem.tensor(start, dtype, (rows, ROPE_SPAN), (ROPE_SPAN, 1), ROPE_ROW_BYTES)


@dataclass(frozen=True)
class Group:
    """The one block, or the pair, that a multiply spans. Its *leader* is the block of rank 0, which issues them."""

    size: Constexpr[int]

    @property
    def paired(self) -> bool:
        return self.size == 2

    @property
    def rank(self) -> Int32 | int:
        return cluster.rank() if self.paired else 0

    @property
    def panels(self) -> int:
        """A stage's panels of values."""
        return ROPE // self.size

    @property
    def stages(self) -> int:
        return 5 if self.paired else 3

    @property
    def spare(self) -> int:
        """Where the panel before the stages starts."""
        return round_up(_MASKS + self.stages * Mask.NBYTES, 1024)

    @property
    def nbytes(self) -> int:
        return self.spare + (1 + self.stages * (self.panels + 1)) * PANEL_BYTES

    def wait(self, barrier: cute.Pointer, parity: Int32, name: str) -> None:
        """Whole warps: wait for a barrier at which either block may arrive, before any later tcgen05 instruction."""
        mbarrier.wait(barrier, parity, across_cluster=self.paired, name=name)
        threads.sync_warp()
        tcgen05.fence_after_sync()

    def commit(self, barrier: cute.Pointer) -> None:
        """The thread that issued them: arrive in each block when its multiplies and copies so far have ended."""
        tcgen05.commit(barrier, multicast=3 if self.paired else None, cta_group=self.size)

    def arrive(self, barrier: cute.Pointer, block: int, when: Boolean, relaxed: bool = False) -> None:
        if self.paired:
            cluster.signal(cluster.peer(barrier, block), relaxed=relaxed, when=when)
        else:
            mbarrier.arrive(barrier, when=when)

    def report(self, barrier: cute.Pointer, relaxed: bool = False) -> None:
        """A whole warp, whose loads and stores of tensor memory have been waited for: arrive once in the leader.

        A `relaxed` arrival says nothing about shared memory.
        """
        tcgen05.fence_before_sync()
        threads.sync_warp()
        self.arrive(barrier, 0, threads.lane_index() == 0, relaxed)


@dataclass(frozen=True)
class Stage:
    """Each block's loaders fill its own. It is empty once it has been released for each block of the group."""

    group: Group
    cursor: Cursor

    @staticmethod
    def first(group: Group) -> "Stage":
        return Stage(group, Ring.start())

    def next(self) -> "Stage":
        return Stage(self.group, self.ring.next(self.cursor))

    def after(self, count: Int32 | int) -> "Stage":
        index = self.cursor.stage + count
        laps = Int32(Uint32(index) // Uint32(self.group.stages))
        return Stage(self.group, Cursor(index - laps * self.group.stages, self.cursor.parity ^ (laps & 1)))

    @property
    def ring(self) -> Ring:
        return Ring.at(smem.dynamic(), self.group.stages)

    @property
    def full(self) -> cute.Pointer:
        return self.ring.full(self.cursor.stage)

    @property
    def empty(self) -> cute.Pointer:
        return self.ring.empty(self.cursor.stage)

    def panel(self, index: Int32 | int) -> cute.Pointer:
        first = smem.dynamic(self.group.spare + PANEL_BYTES)
        start = smem.element(first, self.cursor.stage, (self.group.panels + 1) * PANEL_BYTES)
        return smem.element(start, index, PANEL_BYTES)

    @property
    def rope(self) -> cute.Pointer:
        return self.panel(self.group.panels)

    @property
    def mask(self) -> Mask:
        return Mask(smem.element(smem.dynamic(_MASKS), self.cursor.stage, Mask.NBYTES))

    def wait_empty(self) -> None:
        self.group.wait(self.empty, self.cursor.parity ^ 1, "a stage's empty barrier")

    def wait_full(self) -> None:
        self.group.wait(self.full, self.cursor.parity, "a stage's full barrier")

    def wait_released(self) -> None:
        self.group.wait(self.empty, self.cursor.parity, "a stage's empty barrier")

    def release_when_read(self) -> None:
        """The thread that issued the multiplies or copies that read it, for all blocks."""
        for _ in range(self.group.size):
            self.group.commit(self.empty)

    def release(self, when: Boolean) -> None:
        """One thread, for its block."""
        for block in range(self.group.size):
            self.group.arrive(self.empty, block, when)


@dataclass(frozen=True)
class Accumulator:
    """The `number`-th use of the scores or the sums, which the leader fills and a warpgroup of each block drains."""

    group: Group
    column: Constexpr[int]
    number: Int32

    @property
    def ring(self) -> Ring:
        return Ring.at(smem.dynamic(_SCORES_RING if self.column == SCORES else _SUMS_RING), 1)

    def wait_empty(self) -> None:
        self.group.wait(self.ring.empty(0), ~self.number & 1, "an accumulator's empty barrier")

    def publish(self) -> None:
        self.group.commit(self.ring.full(0))

    def wait_full(self) -> None:
        self.group.wait(self.ring.full(0), self.number & 1, "an accumulator's full barrier")

    def release(self) -> None:
        self.group.report(self.ring.empty(0), relaxed=True)


def weighed(number: Int32) -> tuple[cute.Pointer, Int32]:
    """The leader's barrier, with its parity, for when the `number`-th block's weights and the sums are ready."""
    barriers = mbarrier.at(smem.dynamic(_WEIGHED_BARRIERS))
    return barriers + (number & (_WEIGHED - 1)), number >> (_WEIGHED.bit_length() - 1) & 1


def normalisers(queued: Queued) -> tuple[cute.Tensor, cute.Pointer]:
    """What the rows of a piece's sums are multiplied by in the end, and the barrier for when that is written."""
    entry = queued.cursor.stage
    floats = smem.tensor(smem.element(smem.dynamic(_NORMALISERS), entry, 4 * ROWS), Float32, (ROWS,), (1,))
    return floats, mbarrier.at(smem.dynamic(_NORMALISED_BARRIERS)) + entry


def swapped() -> cute.Tensor:
    """A float for each thread of the softmax."""
    return smem.tensor(smem.dynamic(_SWAPPED), Float32, (2 * ROWS,), (1,))


@cute.jit
def set_up(group: Group) -> None:
    """A whole warp. The leader's stages are full only when the other block's are, and only it has a warp that sums."""
    lane, leads = threads.lane_index(), Int32(group.rank == 0)
    if lane < group.stages:
        Stage.first(group).ring.init_stage(lane, releases=group.size, fills=WARPS + leads * (group.size - 1))
    if lane < _WEIGHED:
        mbarrier.init(weighed(lane)[0], WARPS * group.size)
    if lane < QUEUED:
        Queued.ring().init_stage(lane, releases=2 * WARPS + 1 + leads)
        mbarrier.init(normalisers(Queued(lane))[1], WARPS)
    if lane == 0:
        for i in cutlass.range_constexpr(2):
            Accumulator(group, (SCORES, SUMS)[i], lane).ring.init_stage(0, releases=WARPS * group.size)
    mbarrier.fence_init()
