"""Atomic read-modify-write operations."""

from __future__ import annotations

import operator

import numpy as np

from ..decoder import Decoder, instruction
from ..formats import F32, Float, Function, Pair, Type, Value, flush_subnormals
from ..threads import Strand
from . import access
from .floating import on_halves

_OPERATIONS: dict[str, Function] = {
    "add": operator.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "inc": lambda old, top: np.where(old >= top, 0, old + 1),
    "dec": lambda old, top: np.where((old == 0) | (old > top), top, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}
OPERATIONS = tuple(_OPERATIONS)


def combiner(operation: str, of: Type, flush: bool = False) -> Function:
    """The function from the bits in memory and the operands' bits to the new bits in memory."""
    if isinstance(of, Pair):
        return on_halves(combiner(operation, of.half), of)
    function = _OPERATIONS[operation]
    if not isinstance(of, Float):
        return lambda *bits: function(*[of.decode(each) for each in bits]).view(of.bits)
    if flush and of is F32:
        return lambda *bits: of.encode(flush_subnormals(function(*[flush_subnormals(of.decode(b)) for b in bits])))
    return lambda *bits: of.encode(function(*[of.decode(each) for each in bits]))


def _turns(index: np.ndarray) -> list[np.ndarray]:
    """Split accesses into turns, in each of which no item appears twice."""
    order = np.argsort(index, kind="stable")
    ranks = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    by_turn = order[np.argsort(ranks, kind="stable")]
    return np.split(by_turn, np.cumsum(np.bincount(ranks))[:-1])


def _update(place: access.Place, size: int, combine: Function, operands: list[np.ndarray]) -> Value:
    before = np.empty_like(operands[0])
    for turn in _turns(place.items):
        before[turn] = place.buffer.gather(place.items[turn], size, before.dtype)
        place.buffer.scatter(place.items[turn], size, combine(before[turn], *[each[turn] for each in operands]))
    return before


@instruction("atom", "red")
def atomic(d: Decoder) -> None:
    ordered = d.option("acquire", "release", "acq_rel")
    d.ignore("relaxed", "noftz", *access.SCOPES, *access.CACHE_HINTS)
    space, operation, site = access.state_space(d), d.require(*OPERATIONS), d.site
    count, of, returns = int(d.option("v2", "v4", "v8")[1:] or 1), d.type(), d.name == "atom"
    address, *values = d.operands[returns:]
    pointer, size = d.pointer(address), count * of.size
    sources = [d.sources(value, of) for value in values[: 1 + (operation == "cas")]]
    targets = d.targets(d.operands[0], of) if returns else []
    in_shared, in_global = combiner(operation, of), combiner(operation, of, flush=True)

    def run(s: Strand) -> None:
        operands = [s.read_all(slots) for slots in sources]
        before = np.empty_like(operands[0])
        for place in access.places(s, space, access.addresses(s, pointer), size, site):
            combine = in_shared if place.is_shared else in_global
            before[place.who] = _update(place, size, combine, [each[place.who] for each in operands])
            if ordered or place.is_shared:
                access.synchronise(s)
        if targets:
            s.write_all(targets, before)

    d.emit(run)
    if returns:
        access.yield_when_polling(d, pointer, targets)
