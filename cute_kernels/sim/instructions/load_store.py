"""Ordinary loads and stores."""

from __future__ import annotations

from ..decoder import Decoder, elements, instruction
from ..formats import Type, Value
from ..syntax import Address, Name
from ..threads import Strand, Team
from . import access
from .moves import copy

_STRONG = ("volatile", "relaxed", "acquire", "release", "mmio")


def _form(d: Decoder) -> tuple[str, Type, int, str]:
    """The state space, the type, the bytes per thread, and the memory order if it is not weak."""
    order = d.option(*_STRONG)
    d.ignore("weak", *_STRONG, *access.SCOPES, *access.CACHE_HINTS)
    space, count, of = access.state_space(d), int(d.option("v2", "v4", "v8")[1:] or 1), d.type()
    return space, of, count * of.size, order


def _call_argument(d: Decoder, space: str, address: object) -> Name | None:
    """The register that stands for an argument or result of a call."""
    if space == "param" and isinstance(address, Address) and address.base and address.base.text[0] != "%":
        return address.base if d.declared(address.base) else None
    return None


def _load_parameter(d: Decoder, name: str, offset: int, of: Type) -> None:
    """Parameters are constants, so they are read once for each team."""
    for place, target in enumerate(elements(d.operands[0])):
        start = offset + place * of.size

        def read(team: Team, start: int = start) -> Value:
            return of.bits(int.from_bytes(team.launch.parameters[name][start : start + of.size], "little"))

        copy(d, d.file.computed(("parameter", name, start, of.size), read), d.target(target, of))


@instruction("ld", "ldu")
def load(d: Decoder) -> None:
    (space, of, size, order), address, site = _form(d), d.operands[1], d.site
    if argument := _call_argument(d, space, address):
        copy(d, d.source(argument, of), d.target(d.operands[0], of))
        return
    variable = d.file.variables.get(address.base.text) if isinstance(address, Address) and address.base else None
    if isinstance(address, Address) and variable and variable.space == "param":
        _load_parameter(d, variable.name, address.offset, of)
        return
    pointer, targets = d.pointer(address), d.targets(d.operands[0], of)

    def run(s: Strand) -> None:
        found = access.places(s, space, access.addresses(s, pointer), size, site)
        values = access.load(s, found, size, of.bits, None if order else site)
        if order:
            access.synchronise(s)
        uniform = s.registers[pointer.slot].ndim == 0 and (values == values[0]).all()
        s.write_all(targets, values[:1] if uniform else values)

    d.emit(run)
    if order:
        access.yield_when_polling(d, pointer, targets)


@instruction("st")
def store(d: Decoder) -> None:
    (space, of, size, order), site = _form(d), d.site
    if argument := _call_argument(d, space, d.operands[0]):
        copy(d, d.source(d.operands[1], of), d.target(argument, of))
        return
    pointer, sources = d.pointer(d.operands[0]), d.sources(d.operands[1], of)

    def run(s: Strand) -> None:
        found = access.places(s, space, access.addresses(s, pointer), size, site)
        if order:
            access.synchronise(s)
        access.store(s, found, size, s.read_all(sources), None if order else site)

    d.emit(run)
