"""Moves between registers, and conversions of addresses."""

from __future__ import annotations

import operator

import numpy as np

from ..decoder import Decoder, apply, instruction
from ..formats import TYPES, U32, Type, Value
from ..machine import OFFSET_MASK, RANK_SHIFT
from ..syntax import Operand
from ..threads import InFlight, Strand
from .access import WINDOW_SHIFT, WINDOWS, state_space


@instruction("mov")
def move(d: Decoder) -> None:
    of = d.type()
    target, source = d.operands
    if isinstance(source, tuple):
        _pack(d, of, source)
    elif isinstance(target, tuple):
        _unpack(d, of, target)
    else:
        copy(d, d.source(source, of), d.target(target, of))


def copy(d: Decoder, source: int, target: int) -> None:
    def run(s: Strand) -> None:
        r = s.registers
        r[target] = r[source]

    d.emit(run)
    d.carried.append((source, target))


def _pack(d: Decoder, of: Type, parts: tuple[Operand, ...]) -> None:
    part, bits = TYPES[f"b{of.width // len(parts)}"], of.bits

    def pack(first: Value, *rest: Value) -> Value:
        if InFlight in (type(first), type(rest[-1])):
            return InFlight.rejoined(first, rest[-1])
        whole = first.astype(bits)
        for place, value in enumerate(rest, 1):
            whole = whole | value.astype(bits) << place * part.width
        return whole

    sources = d.sources(parts, part)
    target = d.target(d.operands[0], of)
    d.emit(apply(pack, target, sources))
    d.carried += [(source, target) for source in sources] * (of.size == 4)


def _unpack(d: Decoder, of: Type, parts: tuple[Operand, ...]) -> None:
    part = TYPES[f"b{of.width // len(parts)}"]
    source, targets = d.source(d.operands[1], of), d.targets(parts, part)

    def run(s: Strand) -> None:
        whole = s.registers[source]
        for place, target in enumerate(targets):
            if type(whole) is InFlight:
                s.registers[target] = InFlight(whole.producer, whole.site, whole, place)
            else:
                s.registers[target] = (whole >> place * part.width).astype(part.bits)

    d.emit(run)
    d.carried += [(source, target) for target in targets] * (part.size == 2)


@instruction("cvta")
def convert_address(d: Decoder) -> None:
    from_generic, space, of = d.flag("to"), state_space(d), d.type()
    if space == "param":
        window = d.file.computed("constant base", lambda team: np.uint64(team.launch.constant_base))
    else:
        window = d.file.constant(WINDOWS.get(space, 0) << WINDOW_SHIFT, of)
    address = d.source(d.operands[1], of)
    d.emit(apply(operator.sub if from_generic else operator.add, d.target(d.operands[0], of), [address, window]))


@instruction("isspacep")
def test_space(d: Decoder) -> None:
    window = WINDOWS.get(state_space(d), 0)
    d.compute(lambda address: address >> WINDOW_SHIFT == window, TYPES["pred"], TYPES["u64"])


@instruction("mapa")
def map_to_peer(d: Decoder) -> None:
    state_space(d)
    of = d.type()
    keep = ~of.bits(0xFFFFFFFF & ~OFFSET_MASK)
    d.compute(lambda address, rank: address & keep | (rank << RANK_SHIFT).astype(of.bits), of, of, U32)


@instruction("getctarank")
def rank_of_address(d: Decoder) -> None:
    state_space(d)
    d.compute(lambda address: address.astype(np.uint32) >> RANK_SHIFT, U32, d.type())
