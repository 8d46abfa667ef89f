"""The block's shared memory: the stages, what the warpgroups tell each other of them, and the queue of pieces.

A stage is nine swizzled panels of 64 rows by 64 columns, which hold a block of keys. Once the keys are scored, their
weights replace the last panel, and after a piece's last block its output replaces the other eight.

Three stages do not quite fit. So a stage has a *body* of seven panels, of which there are three, and a *tail* of two,
of which there are two. The tail is scored last and summed first. Before each piece, a body carries the queries that
the scorers hold in registers.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Numeric

from cute_kernels.mla.problem import BLOCK, VALUE_WIDTH
from cute_kernels.mla.tiles import ROWS, SPAN, Place
from primitives import mbarrier, smem, threads
from primitives.ring import Cursor, Ring

ROW_BYTES = 2 * SPAN
PANEL_BYTES = ROWS * ROW_BYTES
ROPE = VALUE_WIDTH // SPAN
"""The panel of a key's columns that are no part of its value."""
BODY, TAIL = (0, 1, 2, 3, 4, 5, ROPE), (6, 7)
HELD = 6
"""The panels of the queries that the scorers hold in registers."""
BODIES, TAILS = 3, 2
"""A kernel that needs `spare` memory does with a body fewer."""
WARPS = 4
"""Those of a warpgroup."""

_QUEUED = 4
_TAIL_RING, _WEIGHTS_RING, _QUEUE_RING, _QUERY_RING, _FINISHED, _QUEUE, _SPARE_BARRIERS, _NOTES = (
    64,
    96,
    128,
    192,
    224,
    256,
    384,
    512,
)
_NOTE_BYTES = 3 * 256 + 64
_QUERIES = 3072
_TAILS = _QUERIES + (ROPE + 1 - HELD) * PANEL_BYTES
_BODIES = _TAILS + TAILS * len(TAIL) * PANEL_BYTES
NBYTES = _BODIES + BODIES * len(BODY) * PANEL_BYTES


def query_panel(number: int) -> cute.Pointer:
    """A panel of the queries from `HELD` on."""
    return smem.dynamic(_QUERIES + (number - HELD) * PANEL_BYTES)


def spare() -> cute.Pointer:
    return smem.dynamic(NBYTES - len(BODY) * PANEL_BYTES)


def spare_barrier(index: Int32) -> cute.Pointer:
    """One of `2 * WARPS` barriers that take one arrival."""
    return mbarrier.at(smem.dynamic(_SPARE_BARRIERS)) + index


def thread_in_group() -> Int32:
    return cute.arch.thread_idx()[0] & 127


def swizzled(panel: cute.Pointer, row: Int32, unit: Int32 | int) -> cute.Pointer:
    """One of the eight 16-byte units of a panel's row."""
    return smem.element(panel, 8 * row + (unit ^ (row & 7)), 16)


def fragment_row(panel: cute.Pointer, step: int) -> cute.Pointer:
    """What this thread names in a matrix load or store of its warp's 16 rows, and of 16 columns from `16 * step` on."""
    thread = thread_in_group()
    return swizzled(panel, (thread >> 5) * 16 + (thread & 15), 2 * step + (thread >> 4 & 1))


@dataclass(frozen=True)
class Section:
    """The body or the tail of a stage."""

    cursor: Cursor
    is_body: Constexpr[bool]
    count: Constexpr[int]

    @property
    def ring(self) -> Ring:
        return Ring.at(smem.dynamic(0 if self.is_body else _TAIL_RING), self.count)

    @property
    def full(self) -> cute.Pointer:
        return self.ring.full(self.cursor.stage)

    @property
    def start(self) -> cute.Pointer:
        first, panels = (_BODIES, BODY) if self.is_body else (_TAILS, TAIL)
        return smem.element(smem.dynamic(first), self.cursor.stage, len(panels) * PANEL_BYTES)

    def panels(self, width: int) -> list[tuple[int, int]]:
        """Its panels among the first `width`, each with its byte offset from `start`."""
        return [(panel, i * PANEL_BYTES) for i, panel in enumerate(BODY if self.is_body else TAIL) if panel < width]

    @property
    def following(self) -> Cursor:
        return self.ring.next(self.cursor)

    def wait_empty(self) -> None:
        self.ring.wait_empty(self.cursor)

    def wait_full(self) -> None:
        self.ring.wait_full(self.cursor)

    def release(self, sharers: int, times: Int32 | int = 1) -> None:
        """A whole warp: count `times` towards the next fill, in each block that takes part in it."""
        lane = threads.lane_index()
        self.ring.release(self.cursor.stage, block=lane & 1 if sharers > 1 else None, when=lane < times * sharers)


@dataclass(frozen=True)
class Stage:
    body_at: Cursor
    tail_at: Cursor
    bodies: Constexpr[int]

    @staticmethod
    def first(bodies: int) -> "Stage":
        return Stage(Ring.start(), Ring.start(), bodies)

    def next(self) -> "Stage":
        return Stage(self.body.following, self.tail.following, self.bodies)

    def after_queries(self) -> "Stage":
        return Stage(self.body.following, self.tail_at, self.bodies)

    @property
    def body(self) -> Section:
        return Section(self.body_at, True, self.bodies)

    @property
    def tail(self) -> Section:
        return Section(self.tail_at, False, TAILS)

    @property
    def sections(self) -> tuple[Section, Section]:
        return self.body, self.tail

    @property
    def rope(self) -> cute.Pointer:
        """The last panel of the keys, and then the weights."""
        return self.body.start + BODY.index(ROPE) * PANEL_BYTES

    @property
    def weighed(self) -> cute.Pointer:
        """The barrier whose phase ends when the weights and factors are written. Its parity is the tail's."""
        return mbarrier.at(smem.dynamic(_WEIGHTS_RING)) + 2 * self.tail_at.stage

    @property
    def turn(self) -> cute.Pointer:
        """The same, for when the scorers leave the tensor cores to the summers."""
        return self.weighed + 1

    @property
    def positions(self) -> cute.Tensor:
        """From the loaders: each key's position, or `NOWHERE`."""
        return self._note(0, Int32, BLOCK)

    @property
    def masked(self) -> cute.Tensor:
        """From each warp of loaders: whether some query does not attend to one of its keys."""
        return self._note(768, Int32, WARPS)

    @property
    def factors(self) -> cute.Tensor:
        """From the scorers: what this thread's two rows of sums are multiplied by before this block is added."""
        return self._note(256, Float32, 2, thread_in_group() >> 2)

    @property
    def normalisers(self) -> cute.Tensor:
        """From the scorers, with a piece's last block: what they are multiplied by in the end."""
        return self._note(512, Float32, 2, thread_in_group() >> 2)

    def _note(self, offset: int, dtype: type[Numeric], count: int, index: Int32 | int = 0) -> cute.Tensor:
        start = smem.element(smem.dynamic(_NOTES + offset), self.body_at.stage, _NOTE_BYTES)
        return smem.tensor(smem.element(start, index, 4 * count), dtype, (count,), (1,))


@dataclass(frozen=True)
class Queued:
    """The `number`-th piece of the block, as the loaders pass it on. One without blocks is the end.

    It is read from shared memory at each use, since the warpgroups that read it have no registers to spare.
    """

    number: Int32

    @staticmethod
    def ring() -> Ring:
        return Ring.at(smem.dynamic(_QUEUE_RING), _QUEUED)

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.number & (_QUEUED - 1), self.number >> (_QUEUED.bit_length() - 1) & 1)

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

    @property
    def queries(self) -> tuple[Ring, Cursor]:
        """The ring of one stage that guards the piece's `query_panel`s."""
        return Ring.at(smem.dynamic(_QUERY_RING), 1), Cursor(Int32(0), self.number & 1)

    @property
    def finished(self) -> cute.Pointer:
        """The barrier whose phase ends when the piece's normalisers are written. Its parity is the cursor's."""
        return mbarrier.at(smem.dynamic(_FINISHED)) + self.cursor.stage

    def put(self, tile: Place, slot: Int32, visible: Int32, blocks: Int32) -> None:
        """One whole warp, whose lanes all write the same."""
        self.ring().wait_empty(self.cursor)
        for i, number in enumerate((*tile.index, slot, visible, blocks)):
            self._fields[i] = number
        threads.sync_warp()
        mbarrier.arrive(self.ring().full(self.cursor.stage), when=threads.lane_index() == 0)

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
        return smem.tensor(smem.element(smem.dynamic(_QUEUE), self.cursor.stage, 32), Int32, (8,), (1,))


@cute.jit
def set_up(fills: Constexpr[int], sharers: Constexpr[int], bodies: Constexpr[int]) -> None:
    """A whole warp. A section is released by the eight warps that sum, and a piece also by the four that score."""
    lane = threads.lane_index()
    stage = Stage(Cursor(lane, Int32(0)), Cursor(lane, Int32(0)), bodies)
    for i in cutlass.range_constexpr(2):
        if lane < stage.sections[i].ring.stages:
            stage.sections[i].ring.init_stage(lane, releases=2 * WARPS * sharers, fills=fills)
    if lane < TAILS:
        mbarrier.init(stage.weighed, WARPS)
        mbarrier.init(stage.turn, WARPS)
    if lane == 0:
        Queued(lane).queries[0].init_stage(0, releases=WARPS)
    if lane < _QUEUED:
        Queued.ring().init_stage(lane, releases=3 * WARPS)
        mbarrier.init(Queued(lane).finished, WARPS)
    if lane < 2 * WARPS:
        mbarrier.init(spare_barrier(lane), 1)
    mbarrier.fence_init()
