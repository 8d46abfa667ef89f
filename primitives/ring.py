"""The barrier ring: stages of shared memory that a producer fills and consumers empty, in order."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from primitives import cluster, mbarrier
from primitives._define import SM80, SM90, primitive
from primitives._operands import Int, Memory


@dataclass(frozen=True)
class Cursor:
    """A position in a ring. It never changes: rebind it, as in `cursor = ring.next(cursor)`."""

    stage: Int32
    parity: Int32


@dataclass(frozen=True)
class Ring:
    """A "full" and an "empty" barrier for each stage, at `barriers`. The stage count may be a run-time value."""

    barriers: cute.Pointer
    stages: Int

    @staticmethod
    def nbytes(stages: int) -> int:
        """The shared memory that the barriers take."""
        return 2 * mbarrier.BYTES * stages

    @staticmethod
    def at(memory: Memory, stages: Int) -> "Ring":
        return Ring(mbarrier.at(memory), stages)

    @staticmethod
    def start() -> Cursor:
        return Cursor(Int32(0), Int32(0))

    def full(self, stage: Int) -> cute.Pointer:
        return self.barriers + 2 * stage

    def empty(self, stage: Int) -> cute.Pointer:
        return self.barriers + (2 * stage + 1)

    @primitive(SM80)
    def init_stage(self, stage: Int, *, releases: Int, fills: Int = 1) -> None:
        """Set up one stage for `fills` producer arrivals and `releases` consumer arrivals. One thread calls it."""
        mbarrier.init(self.full(stage), fills)
        mbarrier.init(self.empty(stage), releases)

    def next(self, cursor: Cursor) -> Cursor:
        wraps = cursor.stage + 1 == self.stages
        return Cursor(Int32(cutlass.select_(wraps, 0, cursor.stage + 1)), cursor.parity ^ Int32(wraps))

    @primitive(SM80)
    def wait_empty(self, cursor: Cursor) -> None:
        """Producer: wait until the consumers have released the stage. On the first lap it returns at once."""
        mbarrier.wait(self.empty(cursor.stage), cursor.parity ^ 1, name="the ring's empty barrier")

    @primitive(SM90)
    def acquire(self, cursor: Cursor, nbytes: Int) -> cute.Pointer:
        """Producer, one thread: `wait_empty`, then return the barrier to which copies of `nbytes` must be credited."""
        self.wait_empty(cursor)
        barrier = self.full(cursor.stage)
        mbarrier.arrive_expect(barrier, nbytes)
        return barrier

    @primitive(SM80)
    def wait_full(self, cursor: Cursor) -> None:
        """Consumer, every thread that reads the stage: wait until it is filled."""
        mbarrier.wait(self.full(cursor.stage), cursor.parity, name="the ring's full barrier")

    @primitive(SM80)
    def release(self, stage: Int, *, block: Int | None = None, when: Boolean | None = None) -> None:
        """Consumer: one release per thread in which `when` holds, to this block's producer or that of rank `block`."""
        barrier = self.empty(stage)
        mbarrier.arrive(barrier if block is None else cluster.peer(barrier, block), when=when)
