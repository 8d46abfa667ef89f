"""What a kernel's loaders tell its other warps through shared memory: the pieces, and which keys to mask."""

from dataclasses import dataclass
from typing import ClassVar

import cutlass.cute as cute
from cutlass import Boolean, Int32

from cute_kernels.mla.keys import RUN
from cute_kernels.mla.problem import BLOCK
from cute_kernels.mla.tiles import Place
from primitives import mbarrier, smem, threads
from primitives.ring import Cursor, Ring

QUEUED = 4
QUEUE_START, QUEUE_END = 128, 320
"""The bytes of shared memory that the queue takes."""
_ENTRY_BYTES = 32


@dataclass(frozen=True)
class Queued:
    """The `number`-th piece of the block, as the loaders pass it on. One without blocks is the end.

    It is read from shared memory at each use, and so takes no registers.
    """

    number: Int32

    @staticmethod
    def ring() -> Ring:
        return Ring.at(smem.dynamic(QUEUE_START), QUEUED)

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.number & (QUEUED - 1), self.number >> (QUEUED.bit_length() - 1) & 1)

    @property
    def tile(self) -> Place:
        return Place(*(self._fields[i] for i in range(4)))

    @property
    def slot(self) -> Int32:
        return self._fields[4]

    @property
    def visible(self) -> Int32:
        """The keys that the tile's first token sees."""
        return self._fields[5]

    def put(self, tile: Place, slot: Int32, visible: Int32, blocks: Int32) -> None:
        """One whole warp, whose lanes all write the same."""
        self.ring().wait_empty(self.cursor)
        for i, number in enumerate((*tile.index, slot, visible, blocks)):
            self._fields[i] = number
        threads.sync_warp()
        mbarrier.arrive(self.ring().full(self.cursor.stage), when=threads.lane_index() == 0)

    def put_end(self) -> None:
        nothing = Int32(0)
        self.put(Place(nothing, nothing, nothing, nothing), nothing, nothing, nothing)

    def wait(self) -> Int32:
        """Whole warps: wait for the piece, and return its number of blocks."""
        self.ring().wait_full(self.cursor)
        return threads.shuffle(self._fields[6], 0)

    def done(self) -> "Queued":
        """Whole warps: give the entry back, and return the next."""
        threads.sync_warp()
        self.ring().release(self.cursor.stage, when=threads.lane_index() == 0)
        return Queued(self.number + 1)

    @property
    def _fields(self) -> cute.Tensor:
        entries = smem.dynamic(QUEUE_END - QUEUED * _ENTRY_BYTES)
        return smem.tensor(smem.element(entries, self.cursor.stage, _ENTRY_BYTES), Int32, (8,), (1,))


def lane_key() -> Int32:
    """The one of its warp's `RUN` keys that a lane of loaders looks up."""
    return threads.lane_index() & (RUN - 1)


@dataclass(frozen=True)
class Mask:
    """The position of each key of a block, or `NOWHERE`. A row attends to those below its limit."""

    start: cute.Pointer
    NBYTES: ClassVar[int] = 4 * (BLOCK + BLOCK // RUN)

    @property
    def positions(self) -> cute.Tensor:
        return smem.tensor(self.start, Int32, (BLOCK,), (1,))

    def write(self, warp: Int32, position: Int32, visible: Int32 | int) -> None:
        """Each warp of loaders, with the position of `lane_key`. No row's limit is below `visible`."""
        self.positions[warp * RUN + lane_key()] = position
        self._flags[warp] = Int32(cute.arch.vote_any_sync(position >= visible))

    def needed(self) -> Boolean:
        """Whether some row does not attend to some key."""
        flags = self._flags.load()
        return (flags[0] | flags[1] | flags[2] | flags[3]) != 0

    @property
    def _flags(self) -> cute.Tensor:
        return smem.tensor(self.start + 4 * BLOCK, Int32, (BLOCK // RUN,), (1,))
