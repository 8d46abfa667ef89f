"""The block's shared memory: the stages, and what the warpgroups tell each other of them.

A stage is nine swizzled panels of 64 rows by 64 columns, which hold a block of keys. Once the keys are scored, their
weights replace the last panel, and after a piece's last block its output replaces the other eight.

Three stages do not quite fit. So a stage has a *body* of seven panels, of which there are three, and a *tail* of two,
of which there are two. The tail is scored last and summed first. Before each piece, a body carries the queries that
the scorers hold in registers.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from cute_kernels.mla.messages import QUEUE_END, Mask, Queued
from cute_kernels.mla.panels import PANEL_BYTES, ROPE, swizzled
from cute_kernels.mla.tiles import ROWS
from primitives import mbarrier, smem, threads
from primitives.ring import Cursor, Ring

BODY, TAIL = (0, 1, 2, 3, 4, 5, ROPE), (6, 7)
HELD = 6
"""The panels of the queries that the scorers hold in registers."""
BODIES, TAILS = 3, 2
"""A kernel may do with a body fewer, and then has `spare` memory."""
WARPS = 4
"""Those of a warpgroup."""

# Byte offsets. The queue of pieces lies among the barriers.
_TAIL_RING, _WEIGHTS_RING = 64, 96
_QUERY_RING, _FINISHED, _SPARE_BARRIERS = QUEUE_END, QUEUE_END + 32, QUEUE_END + 64
_NOTES = 512
_NOTE_BYTES = Mask.NBYTES + 2 * 4 * ROWS
_QUERIES = 3072
_TAILS = _QUERIES + (ROPE + 1 - HELD) * PANEL_BYTES
_BODIES = _TAILS + TAILS * len(TAIL) * PANEL_BYTES
NBYTES = _BODIES + BODIES * len(BODY) * PANEL_BYTES


def query_panel(number: int) -> cute.Pointer:
    """A panel of the queries from `HELD` on."""
    return smem.dynamic(_QUERIES + (number - HELD) * PANEL_BYTES)


def query_ring(piece: Queued) -> tuple[Ring, Cursor]:
    """The ring of one stage that guards the `query_panel`s, and a piece's place in it."""
    return Ring.at(smem.dynamic(_QUERY_RING), 1), Cursor(Int32(0), piece.number & 1)


def finished(piece: Queued) -> cute.Pointer:
    """The barrier whose phase ends when a piece's normalisers are written. Its parity is that of the piece's cursor."""
    return mbarrier.at(smem.dynamic(_FINISHED)) + piece.cursor.stage


def spare() -> cute.Pointer:
    return smem.dynamic(NBYTES - len(BODY) * PANEL_BYTES)


def spare_barrier(index: Int32) -> cute.Pointer:
    """One of `2 * WARPS` barriers that take one arrival."""
    return mbarrier.at(smem.dynamic(_SPARE_BARRIERS)) + index


def thread_in_group() -> Int32:
    return cute.arch.thread_idx()[0] & 127


def fragment_row(panel: cute.Pointer, step: int) -> cute.Pointer:
    """What this thread names in a matrix load or store of its warp's 16 rows, and of 16 columns from `16 * step` on."""
    thread = thread_in_group()
    first = swizzled(panel, (thread >> 5) * 16 + (thread & 15), thread >> 4 & 1)
    # Derived from the whole address, the steps' offsets do not each hold a register through the loops.
    return cute.make_ptr(first.dtype, first.toint() ^ 32 * step, first.memspace, assumed_align=16)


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
    def mask(self) -> Mask:
        return Mask(self._note(0))

    @property
    def factors(self) -> cute.Tensor:
        """From the scorers: what this thread's two rows of sums are multiplied by before this block is added."""
        return self._pair(Mask.NBYTES)

    @property
    def normalisers(self) -> cute.Tensor:
        """From the scorers, after a piece's last block: what they are multiplied by in the end."""
        return self._pair(Mask.NBYTES + 4 * ROWS)

    def _note(self, offset: int) -> cute.Pointer:
        return smem.element(smem.dynamic(_NOTES + offset), self.body_at.stage, _NOTE_BYTES)

    def _pair(self, offset: int) -> cute.Tensor:
        return smem.tensor(smem.element(self._note(offset), thread_in_group() >> 2, 8), Float32, (2,), (1,))


@cute.jit
def set_up(warp: Int32, fills: Constexpr[int], sharers: Constexpr[int], bodies: Constexpr[int]) -> None:
    """One thread of each of the 16 warps, since a warp initialises barriers one at a time.

    A section is released by the eight warps that sum, and a piece also by the four that score.
    """
    group, index = warp >> 2, warp & 3
    stage = Stage(Cursor(index, Int32(0)), Cursor(index & 1, Int32(0)), bodies)
    if group == 0:
        if index < bodies:
            stage.body.ring.init_stage(index, releases=2 * WARPS * sharers, fills=fills)
        if index == WARPS - 1:
            query_ring(Queued(index))[0].init_stage(0, releases=WARPS)
    elif group == 1:
        if index < TAILS:
            stage.tail.ring.init_stage(index, releases=2 * WARPS * sharers, fills=fills)
        else:
            mbarrier.init(stage.weighed, WARPS)
            mbarrier.init(stage.turn, WARPS)
    elif group == 2:
        Queued.ring().init_stage(index, releases=3 * WARPS)
        mbarrier.init(finished(Queued(index)), WARPS)
    elif cutlass.const_expr(bodies < BODIES):
        mbarrier.init(spare_barrier(2 * index), 1)
        mbarrier.init(spare_barrier(2 * index + 1), 1)
    mbarrier.fence_init()
