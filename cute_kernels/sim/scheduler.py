"""Runs a launch: threads first, in seeded random order, and asynchronous work only when no thread can move."""

from __future__ import annotations

import math

import numpy as np

from .errors import Fault, Finding, Kind, UnsupportedError
from .history import Mark, Timeline
from .launch import Launch
from .machine import Wave
from .origin import Origin
from .program import Segment
from .threads import Strand, Team

IDLE_LIMIT = 1000
"""How often waits time out, with nothing changing in between, before the kernel counts as deadlocked."""
_TIMEOUT_NANOSECONDS = 10**8
_BATCH_THREADS = 8192
_REPORTED_WAITS = 12


def run(launch: Launch) -> tuple[int, Timeline]:
    """Run to the end. Returns the number of instructions dispatched, and the timeline of the first blocks."""
    with np.errstate(all="ignore"):
        return _Scheduler(launch).run()


class _Scheduler:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.waves: list[Wave] = []
        self.started = 0
        self.total = math.prod(launch.grid)
        per_sm = min(32, 2048 // launch.padded_threads, (launch.shared_limit + 1024) // launch.shared_end)
        self.capacity = max(per_sm * launch.options.sm_count, launch.cluster_size)
        batch = min(_BATCH_THREADS // launch.padded_threads, self.capacity)
        self.wave_size = launch.cluster_size if launch.per_warpgroup else batch
        self.executed = 0

    def run(self) -> tuple[int, Timeline]:
        launch = self.launch
        self._admit()
        (first,) = self.waves
        runnable, events, pick = launch.runnable, launch.events, launch.random.randrange
        while self.waves or self.started < self.total:
            if runnable:
                team = list(runnable)[pick(len(runnable))]
                _run_team(team)
                del runnable[team]
                if not team.alive.count and not team.wave.live.any():
                    self.waves.remove(team.wave)
                    team.wave.dissolve()
                    self.executed += sum(each.executed for each in team.wave.teams)
            elif events:
                events.pop(pick(len(events)))()
            elif self.waves:
                self._idle()
            else:
                self._admit()
        while events:
            events.pop(pick(len(events)))()
        self._flush()
        timeline = first.timeline()
        if launch.traffic:
            launch.traffic.check(timeline)
        return self.executed, timeline

    def _admit(self) -> bool:
        """Start the next wave, if there is one and the SMs have room for it."""
        count = min(self.wave_size, self.total - self.started)
        if not count or count + sum(len(wave.blocks) for wave in self.waves) > self.capacity:
            return False
        self.waves.append(Wave(self.launch, self.started, count))
        self.waves[-1].start()
        self.started += count
        self.launch.idle_rounds = 0
        return True

    def _flush(self) -> None:
        writes = list(self.launch.late_writes)
        self.launch.random.shuffle(writes)
        for write in writes:
            write()

    def _idle(self) -> None:
        """Nothing can run: let polling loops look again, then start more blocks, and only then let waits time out."""
        launch = self.launch
        launch.idle_rounds += 1
        waiting = [(team, pc, s) for wave in self.waves for team in wave.teams for pc, s in team.parked.items()]
        gates = [launch.program.segments[pc].gate for _, pc, _ in waiting]
        patience = [gate.patience if gate else None for gate in gates]
        if launch.idle_rounds == 2 and 1 in patience:
            self._flush()
            if self._admit():
                return
        if launch.idle_rounds > IDLE_LIMIT:
            raise self._deadlock(waiting)
        if launch.idle_rounds > 3:
            launch.nanoseconds += _TIMEOUT_NANOSECONDS
        for (_, _, strand), rounds in zip(waiting, patience, strict=True):
            if rounds is not None and rounds <= launch.idle_rounds:
                strand.impatient = True
        for team in dict.fromkeys(team for team, _, strand in waiting if strand.impatient):
            team.wake()

    def _deadlock(self, waiting: list[tuple[Team, int, Strand]]) -> Finding:
        program, wave, lines, marks = self.launch.program, waiting[0][0].wave, [], []
        for team, pc, strand in waiting:
            segment = program.segments[pc]
            assert segment.gate is not None
            who = f"{team.name(strand.lanes.index[0])}"
            who += f" and {strand.lanes.count - 1} more" if strand.lanes.count > 1 else ""
            reason = segment.gate.explain(strand)
            lines.append(f"- {who}: {program.describe(segment.site)}\n  {reason}")
            if team.wave is wave:
                marks.append(Mark(tuple(strand.warps.tolist()), program.brief(segment.site), reason))
        if len(lines) > _REPORTED_WAITS:
            lines[_REPORTED_WAITS:] = [f"- and {len(lines) - _REPORTED_WAITS} more groups of threads"]
        if self.started < self.total:
            lines.append(f"{self.total - self.started} blocks have not started.")
        message = "\n".join([f"no thread of kernel {program.name} can go on", *lines])
        return Finding(Kind.DEADLOCK, message, wave.timeline(Kind.DEADLOCK, marks))


def _run_team(team: Team) -> None:
    """Run until every strand waits or has exited. The earliest strand goes first, so that branches rejoin."""
    segments, ready = team.launch.program.segments, team.ready
    budget, end = team.launch.options.budget, len(segments) - 1
    while ready:
        pc = min(ready)
        strand = ready.pop(pc)
        while pc != end:
            segment = segments[pc]
            op = None
            try:
                if segment.gate and not _pass_gate(strand, segment, pc):
                    break
                for op in segment.ops:
                    op(strand)
                team.executed += segment.size
                if team.executed > budget:
                    remedy = "The kernel may loop for ever; if it does not, pass a larger `budget`."
                    raise Fault(Kind.BUDGET, f"these threads have executed more than {budget} instructions. {remedy}")
            except (Fault, UnsupportedError) as error:
                lanes, position = strand.lanes.index, getattr(error, "position", 0)
                site = segment.sites[segment.ops.index(op)] if op else segment.site
                raise Origin(team, int(lanes[position % len(lanes)]), site).locate(error) from None
            pc = pc + 1 if segment.target is None else _branch(strand, segment, segment.target, pc + 1)
            if ready and min(ready) <= pc:
                team.add(strand, pc, ready)
                break
        else:
            _exit(strand)


def _pass_gate(strand: Strand, segment: Segment, pc: int) -> bool:
    """Park the threads that must wait, and say whether any are left."""
    team = strand.team
    assert segment.gate is not None
    if pc in team.parked:
        strand.absorb(team.parked.pop(pc), segment.live)
    if strand.impatient:
        strand.impatient = False
        if segment.gate.patience is not None:
            return True
    passed = segment.gate.passes(strand)
    if passed is True:
        return True
    if passed is False or not passed.count:
        team.parked[pc] = strand
        return False
    if passed.count < strand.lanes.count:
        team.parked[pc] = strand.split(strand.lanes.without(passed))
    return True


def _branch(strand: Strand, segment: Segment, target: int, onwards: int) -> int:
    if segment.condition is None:
        return target
    if not segment.sense:
        target, onwards = onwards, target
    condition = strand.registers[segment.condition]
    if condition.ndim == 0:
        return target if condition else onwards
    taken = strand.lanes.where(condition)
    if taken.count == strand.lanes.count:
        return target
    if taken.count:
        strand.team.add(strand.split(taken), target, strand.team.ready)
    return onwards


def _exit(strand: Strand) -> None:
    team = strand.team
    team.launch.idle_rounds = 0
    try:
        team.wave.retire(team, strand.lanes)
    except Fault as fault:
        timeline = team.wave.timeline(fault.kind, [Mark(tuple(strand.warps.tolist()), "the exit", str(fault))])
        raise Finding(fault.kind, f"kernel {team.launch.program.name}: {fault}", timeline) from None
