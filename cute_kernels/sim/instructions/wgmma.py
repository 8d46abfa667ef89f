"""Hopper's warpgroup multiply. A product is computed when it is waited for; until then its registers are in flight."""

from __future__ import annotations

import re
from collections import deque
from operator import is_
from typing import NamedTuple

import numpy as np

from ..decoder import Decoder, instruction
from ..errors import Fault, Kind, UnsupportedError
from ..formats import PRED, U32, U64, Float, Type
from ..ordering import Access
from ..threads import InFlight, Strand, Team
from .operands import SharedMatrix, accumulate, from_fragments, numbers, shared_matrix, to_fragments
from .warp import converge_warpgroup

_SWIZZLES = (0, 128, 64, 32)
_ROWS, _WARPS = 64, 4


class _Accumulator:
    """A matrix that a chain of multiplies is adding to, and the marks that stand for it in registers."""

    def __init__(self, bits: np.ndarray | None, of: Type, registers: int, site: int) -> None:
        self.bits = bits
        self.of = of
        self.width = of.size // 2
        self.marks = [InFlight(self, site) for _ in range(registers)]
        self.outstanding = 0

    def hand_back(self, s: Strand) -> None:
        assert self.bits is not None
        words = np.ascontiguousarray(to_fragments(self.bits.reshape(_WARPS, 16, -1), self.width).T)
        values, registers = dict(zip(self.marks, words, strict=True)), s.registers
        for slot in s.team.launch.program.in_flight_slots:
            if type(mark := registers[slot]) is InFlight and mark.producer is self:
                registers[slot] = mark.resolve(values)


class _Multiply(NamedTuple):
    group: int
    accumulator: _Accumulator
    a: SharedMatrix | np.ndarray
    b: SharedMatrix
    adds: bool
    negates: bool
    saturating: bool

    def execute(self) -> None:
        product = (self.a.read() if isinstance(self.a, SharedMatrix) else self.a) @ self.b.read().T
        into = self.accumulator
        into.bits = accumulate(
            into.bits if self.adds else None, -product if self.negates else product, into.of, self.saturating
        )


class _Queue:
    def __init__(self, team: Team) -> None:
        self.team = team
        self.warps = slice(team.first_warp, team.first_warp + _WARPS)
        name = f"a wgmma of warpgroup {team.tids[0] // 128} of {team.block}"
        self.agent = team.wave.ordering.add_agent(name, "Release the tile only after wgmma.wait_group has covered it.")
        self.multiplies: deque[_Multiply] = deque()
        self.committed = self.issued = 0
        self.fenced = False

    def start(self, multiply: _Multiply, site: int) -> None:
        if not self.fenced:
            raise Fault(
                Kind.MISSING_FENCE, "the warpgroup has not executed wgmma.fence; put one before its first wgmma"
            )
        self.issued += 1
        self.multiplies.append(multiply)
        multiply.accumulator.outstanding += 1
        if shadow := self.team.wave.shadow:
            by = self.team.wave.ordering.by_agent(0, self.agent, self.issued, site)
            clocks = by.clocks[self.warps]
            everyone = by._replace(clocks=clocks.min(0, keepdims=True))
            shadow.read(multiply.b.cells, everyone)
            if isinstance(multiply.a, SharedMatrix):
                try:
                    shadow.read(multiply.a.cells, everyone)
                except Fault:
                    shadow.read(multiply.a.cells, _by_own_warps(multiply.a, by, clocks))

    def wait(self, s: Strand, pending: int) -> None:
        while self.multiplies and self.multiplies[0].group < self.committed - pending:
            multiply = self.multiplies.popleft()
            multiply.execute()
            multiply.accumulator.outstanding -= 1
            if not multiply.accumulator.outstanding:
                multiply.accumulator.hand_back(s)
        self.team.wave.ordering.learn(self.warps, self.agent, self.issued - len(self.multiplies))


def _by_own_warps(a: SharedMatrix, by: Access, clocks: np.ndarray) -> Access:
    """Each warp reads only its own 16 rows of A, so it need not know of the others."""
    axis = int(a.mn_major)
    warps = np.indices(a.chunks.shape)[axis] * _WARPS // a.chunks.shape[axis]
    return by._replace(clocks=clocks, row=warps.reshape(-1, 1))


def _accumulator(s: Strand, slots: list[int], of: Type, adds: bool, site: int) -> _Accumulator:
    values = [s.registers[slot] for slot in slots]
    if type(values[0]) is InFlight:
        chained: _Accumulator = values[0].producer
        if len(chained.marks) == len(values) and all(map(is_, values, chained.marks)) and chained.of is of:
            return chained
    if adds and any(type(value) is InFlight for value in values):
        message = "part of its accumulator is in flight from a wgmma of another shape; wait for that one first"
        raise Fault(Kind.EARLY_READ, message)
    bits = from_fragments(s.read_all(slots), of, width=of.size // 2).reshape(_ROWS, -1) if adds else None
    fresh = _Accumulator(bits, of, len(slots), site)
    for slot, mark in zip(slots, fresh.marks, strict=True):
        s.registers[slot] = mark
    return fresh


def _matrix(s: Strand, slot: int, rows: int, of: Type, mn_major: bool) -> SharedMatrix:
    descriptor = s.uniform(slot, "the descriptor")
    return shared_matrix(s.team.block, descriptor, _SWIZZLES[descriptor >> 62], rows, of, mn_major)


@instruction("wgmma.mma_async.sync.aligned")
def multiply(d: Decoder) -> None:
    if not (shape := re.fullmatch(r"m64n(\d+)k(8|16|32)", d.modifiers.pop(0))):
        raise UnsupportedError("its shape is not modelled")
    columns, saturating, (result, left, right) = int(shape[1]), d.flag("satfinite"), [d.type() for _ in range(3)]
    in_registers, site = isinstance(d.operands[1], tuple), d.site
    immediates = [d.literal(operand) for operand in d.operands[4:]] if isinstance(result, Float) else [1, 1]
    negates, (a_major, b_major) = immediates[0] != immediates[1], (0, 0, *immediates[2:])[-2:]
    converge_warpgroup(d)
    a, b = d.sources(d.operands[1], U32 if in_registers else U64), d.source(d.operands[2], U64)
    scale, slots = d.source(d.operands[3], PRED), d.sources(d.operands[0], U32)
    d.targets(d.operands[0], U32)
    d.leaves_in_flight, d.carried = True, [(slot, slot) for slot in slots]

    def run(s: Strand) -> None:
        queue, adds = s.team.state(_Queue), bool(s.uniform(scale, "scale-d"))
        rows: SharedMatrix | np.ndarray
        if in_registers:
            rows = numbers(from_fragments(s.read_all(a), left), left).reshape(_ROWS, -1)
        else:
            rows = _matrix(s, a[0], _ROWS, left, bool(a_major))
        into, other = _accumulator(s, slots, result, adds, site), _matrix(s, b, columns, right, bool(b_major))
        queue.start(_Multiply(queue.committed, into, rows, other, adds, negates, saturating), site)

    d.emit(run)


@instruction("wgmma.fence.sync.aligned")
def fence(d: Decoder) -> None:
    d.per_warpgroup = True
    d.emit(lambda s: setattr(s.team.state(_Queue), "fenced", True))


@instruction("wgmma.commit_group.sync.aligned")
def commit(d: Decoder) -> None:
    def run(s: Strand) -> None:
        s.team.state(_Queue).committed += 1

    converge_warpgroup(d)
    d.emit(run)


@instruction("wgmma.wait_group.sync.aligned")
def wait(d: Decoder) -> None:
    pending = d.literal(d.operands[0])
    converge_warpgroup(d)
    d.emit(lambda s: s.team.state(_Queue).wait(s, pending))
