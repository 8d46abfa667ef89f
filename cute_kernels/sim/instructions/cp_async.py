"""`cp.async`: each thread's own copies from global to shared memory, which land only when they are waited for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from ..decoder import Decoder, instruction
from ..errors import Fault, Kind
from ..formats import PRED, U32
from ..history import Action
from ..memory import check_alignment
from ..ordering import Cells
from ..origin import Origin
from ..threads import WARP, Strand, Team
from . import access, mbarrier


@dataclass
class _Copies:
    """What one instruction copies, with an entry for each thread whose copy has not landed."""

    site: int
    lanes: np.ndarray
    groups: np.ndarray
    index: np.ndarray
    data: np.ndarray

    @property
    def cells(self) -> Cells:
        return Cells(self.index, self.data.shape[1])

    def subset(self, chosen: np.ndarray) -> _Copies:
        return _Copies(self.site, self.lanes[chosen], self.groups[chosen], self.index[chosen], self.data[chosen])


class _Queue:
    def __init__(self, team: Team) -> None:
        self.team = team
        self.committed = np.zeros(team.width, np.int64)
        self.copies: list[_Copies] = []

    def take(self, mask: np.ndarray, pending: int) -> list[_Copies]:
        """Remove the copies of the threads in `mask`, except those in their newest `pending` committed groups."""
        taken, left = [], []
        for copies in self.copies:
            due = mask[copies.lanes] & (copies.groups < self.committed[copies.lanes] - pending)
            if due.all():
                taken.append(copies)
            elif due.any():
                taken.append(copies.subset(due))
                left.append(copies.subset(~due))
            else:
                left.append(copies)
        self.copies = left
        return taken

    def land(self, copies: _Copies, barrier: mbarrier.Barrier | None = None) -> None:
        wave, warps = self.team.wave, self.team.first_warp + copies.lanes[:, None] // WARP
        wave.shared.scatter(copies.index, copies.data.shape[1], copies.data)
        if wave.shadow:
            by = (
                barrier.copy_access(warps, copies.site, True) if barrier else wave.ordering.by_warps(warps, copies.site)
            )
            wave.shadow.stamp_write(copies.cells, by)

    def land_and_arrive(self, taken: list[_Copies], barrier: mbarrier.Barrier, count: int, clock: np.ndarray) -> None:
        for copies in taken:
            self.land(copies, barrier)
        for _ in range(count):
            barrier.arrive(1, clock)


def _fetch(s: Strand, at: np.ndarray, lengths: np.ndarray, size: int, site: int) -> np.ndarray:
    """`size` bytes for each thread, of which those past its length are zero."""
    data = np.zeros((len(at), size), np.uint8)
    if (lengths > size).any():
        raise Fault(Kind.ILLEGAL_OPERAND, f"the source size is {lengths.max()}, above the {size} bytes copied")
    if len(whole := (lengths == size).nonzero()[0]):
        for place in access.places(s, "global", at[whole], size, site, whole):
            data[place.who] = place.buffer.gather(place.items, size, np.uint8)
            access.note(s, place, size, site)
    for thread in ((lengths > 0) & (lengths < size)).nonzero()[0].tolist():
        start, length = int(at[thread]), int(lengths[thread])
        check_alignment(start, size, "the source address", thread)
        region = s.team.launch.memory.region(start, start + length, thread)
        data[thread, :length] = region.data[start - region.base :][:length]
    return data


@instruction("cp.async.ca", "cp.async.cg")
def copy(d: Decoder) -> None:
    hinted = d.flag("L2::cache_hint")
    d.ignore("shared", "shared::cta", "global", "L2::")
    target, source, size, site = d.pointer(d.operands[0]), d.pointer(d.operands[1]), d.literal(d.operands[2]), d.site
    limit = (*d.operands[: len(d.operands) - hinted], size)[3]
    skips = (register := d.declared(limit)) is not None and register[1] is PRED
    length = d.source(limit, PRED if skips else U32)

    def run(s: Strand) -> None:
        wave, queue, lanes = s.team.wave, s.team.state(_Queue), s.lanes.index
        (place,) = access.places(s, "shared", access.addresses(s, target), size, site)
        lengths = size * ~s.read(length) if skips else s.read(length)
        data = _fetch(s, access.addresses(s, source), lengths, size, site)
        queue.copies.append(_Copies(site, lanes, queue.committed[lanes], place.items, data))
        if wave.shadow:
            by = access.ordinary(s, access.ALL, site)
            wave.shadow.write(Cells(place.items, size), wave.ordering.by_agent(by.row, by.agent, None, site, False))

    d.emit(run)


@instruction("cp.async.commit_group")
def commit(d: Decoder) -> None:
    def run(s: Strand) -> None:
        s.team.state(_Queue).committed += s.lanes.mask

    d.emit(run)


@instruction("cp.async.wait_group", "cp.async.wait_all")
def wait(d: Decoder) -> None:
    if not d.operands:
        commit(d)
    pending = d.literal(d.operands[0]) if d.operands else 0

    def run(s: Strand) -> None:
        queue = s.team.state(_Queue)
        for copies in queue.take(s.lanes.mask, pending):
            queue.land(copies)

    d.emit(run)


@instruction("cp.async.mbarrier.arrive")
def arrive_when_landed(d: Decoder) -> None:
    pointer, counted, site = mbarrier.operand(d, 0), d.flag("noinc"), d.site

    def run(s: Strand) -> None:
        queue = s.team.state(_Queue)
        for lanes, warps, barrier, _ in mbarrier.groups(s, pointer):
            barrier.note(Action.COPY, warps)
            barrier.pending += 0 if counted else lanes.count
            taken, clock = queue.take(lanes.mask, -1), barrier.ordering.release(np.array(warps))
            finish = partial(queue.land_and_arrive, taken, barrier, lanes.count, clock)
            Origin(s.team, int(lanes.index[0]), site).later(finish)

    d.emit(run)
