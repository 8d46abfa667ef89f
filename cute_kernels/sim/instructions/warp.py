"""Instructions that the threads of a warp execute together."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..decoder import Decoder, Gate, instruction
from ..errors import Fault, Kind
from ..formats import PRED, U32, Value
from ..threads import WARP, WARPGROUP, Lanes, Strand

_LANE = np.arange(WARP, dtype=np.uint32)
_EVERYONE = 0xFFFFFFFF


def _by_warp(s: Strand, value: Value) -> np.ndarray:
    return (np.full(s.team.width, value) if value.ndim == 0 else value).reshape(-1, WARP)


def _ballot(condition: np.ndarray) -> np.ndarray:
    """For each thread, the bit mask of the threads of its warp for which `condition` holds."""
    return np.packbits(condition, bitorder="little").view(np.uint32).repeat(WARP)


def _absent(s: Strand) -> np.ndarray:
    return _ballot(s.team.alive.mask & ~s.lanes.mask)


def _simplified(s: Strand, values: np.ndarray) -> Value:
    """A scalar if the strand's threads agree, which keeps later arithmetic and branches cheap."""
    mine = s.active(values)
    return mine[0] if (mine == mine[0]).all() else values


def converge(d: Decoder, members: int | None = None) -> None:
    """Wait for the warp's other threads, or for those named by the mask in slot `members`, unless they have exited."""

    def passes(s: Strand) -> Lanes | bool:
        if s.lanes.whole_warps:
            return True
        return s.lanes.where(_absent(s) & (_EVERYONE if members is None else s.registers[members]) == 0)

    def explain(s: Strand) -> str:
        return f"waits for the lanes {int(_absent(s)[s.lanes.index[0]]):#010x} of its warp to reach this instruction"

    d.emit(Gate(passes, explain))


def require_whole_warps(s: Strand) -> None:
    if not s.lanes.whole_warps:
        raise Fault(
            Kind.ILLEGAL_OPERAND, "all 32 threads of the warp must execute it, but some have exited or never were"
        )


def converge_warpgroup(d: Decoder) -> None:
    d.per_warpgroup = True

    def explain(s: Strand) -> str:
        return f"needs all {WARPGROUP} threads of the warpgroup, and has {s.lanes.count}"

    d.emit(Gate(lambda s: s.lanes.count == WARPGROUP, explain))


def _members(d: Decoder) -> int:
    members = d.source(d.operands[-1], U32)
    converge(d, members)
    return members


@instruction("shfl.sync")
def shuffle(d: Decoder) -> None:
    mode, of = d.require("idx", "up", "down", "bfly"), d.type()
    _members(d)
    value, which, bounds = (d.source(operand, of) for operand in d.operands[1:4])
    result, in_range = d.target_and_flag(of)

    def run(s: Strand) -> None:
        r, thread = s.registers, np.arange(s.team.width)
        lane, b, c = thread & 31, r[which].astype(np.int64) & 31, r[bounds].astype(np.int64)
        segment = c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        if mode == "idx":
            source = lane & segment | b & ~segment
        else:
            source = lane ^ b if mode == "bfly" else lane + b if mode == "down" else lane - b
        valid = source >= limit if mode == "up" else source <= limit
        if r[value].ndim:
            moved = r[value][np.where(valid, thread - lane + source, thread)]
            r[result] = _simplified(s, moved) if mode == "idx" else moved
        else:
            r[result] = r[value]
        r[in_range] = valid

    d.emit(run)


@instruction("vote.sync")
def vote(d: Decoder) -> None:
    modes: dict[str, Callable[[Value, Value], Value]] = {
        "ballot": lambda yes, no: yes,
        "all": lambda yes, no: no == 0,
        "any": lambda yes, no: yes != 0,
        "uni": lambda yes, no: (yes == 0) | (no == 0),
    }
    decide, of, members = modes[d.require(*modes)], d.type(), _members(d)
    condition, result = d.source(d.operands[1], PRED), d.target(d.operands[0], of)

    def run(s: Strand) -> None:
        r = s.registers
        yes, no = (_ballot(s.lanes.mask & side) & r[members] for side in (r[condition], ~r[condition]))
        r[result] = _simplified(s, decide(yes, no))

    d.emit(run)


@instruction("elect.sync")
def elect(d: Decoder) -> None:
    members = _members(d)
    leader, chosen = d.target_and_flag(U32)

    def run(s: Strand) -> None:
        present = _ballot(s.lanes.mask) & s.registers[members]
        first = np.bitwise_count((present & -present) - 1).astype(np.uint32)
        s.registers[leader], s.registers[chosen] = first, first == s.team.threads & 31

    d.emit(run)


@instruction("activemask")
def active_mask(d: Decoder) -> None:
    result = d.target(d.operands[0], d.type())
    d.emit(lambda s: s.registers.__setitem__(result, _ballot(s.lanes.mask)))


def _partners(s: Strand, members: int) -> np.ndarray:
    """For each warp, thread and lane, whether that lane takes part in the thread's operation."""
    return (_ballot(s.lanes.mask) & s.registers[members]).reshape(-1, WARP, 1) >> _LANE & 1 != 0


@instruction("redux.sync")
def reduce(d: Decoder) -> None:
    operations: dict[str, np.ufunc] = {"add": np.add, "min": np.fmin, "max": np.fmax}
    operations |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    name, of, members = d.require(*operations), d.type(), _members(d)
    source, result = d.source(d.operands[1], of), d.target(d.operands[0], of)

    def run(s: Strand) -> None:
        values = of.decode(_by_warp(s, s.registers[source]))
        neutral = values[:, :, None] if name in ("min", "max", "and") else values.dtype.type(0)
        terms = np.where(_partners(s, members), values[:, None, :], neutral)
        s.registers[result] = operations[name].reduce(terms, 2, values.dtype).ravel().view(of.bits)

    d.emit(run)


@instruction("match.any.sync")
def match(d: Decoder) -> None:
    of, members = d.type(), _members(d)
    source, result = d.source(d.operands[1], of), d.target(d.operands[0], U32)

    def run(s: Strand) -> None:
        values = _by_warp(s, s.registers[source])
        same = _partners(s, members) & (values[:, :, None] == values[:, None, :])
        s.registers[result] = np.packbits(same, bitorder="little").view(np.uint32)

    d.emit(run)
