"""Branches, traps, printing, fences, and the hints that change nothing here."""

from __future__ import annotations

import operator
import re
import struct

import numpy as np

from ..decoder import Decoder, Gate, Jump, apply, elements, instruction
from ..errors import Fault, Kind, UnsupportedError
from ..formats import U32, U64
from ..syntax import Name, Operand
from ..threads import Strand
from . import access

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(hh?|ll?|z)?([diuoxXcpsfFeEgG%])")


def _destination(d: Decoder, label: Operand) -> int:
    if not isinstance(label, Name) or (target := d.instruction.scope.label(label.text)) is None:
        raise ValueError(label)
    return target


@instruction("bra")
def branch(d: Decoder) -> None:
    d.ignore("uni")
    d.emit(Jump(_destination(d, d.operands[0])))


@instruction("brx.idx")
def branch_by_table(d: Decoder) -> None:
    d.ignore("uni")
    index, table, chosen = d.source(d.operands[0], U32), d.operands[1], d.file.slot("chosen", np.False_)
    for number, label in enumerate(d.instruction.scope.tables[table.text if isinstance(table, Name) else ""]):
        d.emit(apply(operator.eq, chosen, [index, d.file.constant(number, U32)]))
        d.emit(Jump(_destination(d, label), chosen))


@instruction("ret", "exit")
def leave(d: Decoder) -> None:
    d.ignore("uni")
    d.emit(Jump(len(d.instructions)))


@instruction("trap", "brkpt")
def trap(d: Decoder) -> None:
    """It takes effect once no other thread can run, so that all can print their reports."""

    def run(s: Strand) -> None:
        printed = "".join(s.team.launch.output[-8:]).rstrip()
        raise Fault(
            Kind.TRAP,
            f"the kernel stopped itself after printing:\n{printed}" if printed else "the kernel stopped itself",
        )

    d.emit(Gate(lambda s: False, lambda s: "is about to trap", patience=1))
    d.emit(run)


@instruction("call")
def call(d: Decoder) -> None:
    d.ignore("uni")
    *results, callee, arguments = d.operands
    if callee not in (Name("vprintf"), Name("__assertfail")):
        raise UnsupportedError("calls other than printf and assert are not modelled; inline the function")
    first, second = d.sources(elements(arguments)[:2], U64)

    def printf(s: Strand) -> None:
        for position, (_, (text, values)) in enumerate(s.each([first, second])):
            s.team.launch.output.append(_format(s, position, text, values))
            print(s.team.launch.output[-1], end="")

    def fail(s: Strand) -> None:
        raise Fault(Kind.TRAP, f"an assertion failed: {_string(s, 0, int(s.read(first)[0]))}")

    d.emit(printf if callee == Name("vprintf") else fail)
    for result in results:
        d.emit(apply(lambda: np.uint64(0), d.target(elements(result)[0], U64), []))


def _read(s: Strand, position: int, address: int, size: int) -> bytes:
    (place,) = access.places(s, "", np.array([address]), size, 0, np.array([position]))
    return place.buffer.gather(place.items, size, np.uint8).tobytes()


def _string(s: Strand, position: int, address: int) -> str:
    text = bytearray()
    while (byte := _read(s, position, address + len(text), 1)) != b"\0":
        text += byte
    return text.decode(errors="replace")


def _format(s: Strand, position: int, text: int, values: int) -> str:
    def fill(match: re.Match[str]) -> str:
        nonlocal values
        flags, length, kind = match.groups("")
        if kind == "%":
            return kind
        code = "d" if kind in "fFeEgG" else "q" if kind in "ps" or length[:1] in ("l", "z") else "i"
        size = struct.calcsize(code)
        values += -values % size + size
        (value,) = struct.unpack(code.upper() if kind in "uoxXp" else code, _read(s, position, values - size, size))
        return (
            hex(value) if kind == "p" else f"%{flags}{kind}" % (_string(s, position, value) if kind == "s" else value)
        )

    return _CONVERSION.sub(fill, _string(s, position, text))


@instruction("fence.proxy.async")
def proxy_fence(d: Decoder) -> None:
    if access.state_space(d) != "global":
        d.emit(lambda s: s.team.wave.ordering.proxy_fence(s.warps))


@instruction("createpolicy")
def create_policy(d: Decoder) -> None:
    d.modifiers.clear()
    d.emit(apply(lambda: np.uint64(0), d.target(d.operands[0], U64), []))


@instruction(
    "applypriority",
    "cp.async.bulk.prefetch",
    "discard",
    "fence",
    "griddepcontrol",
    "membar",
    "nanosleep",
    "pmevent",
    "prefetch",
    "prefetchu",
    "tcgen05.fence::after_thread_sync",
    "tcgen05.fence::before_thread_sync",
)
def no_effect(d: Decoder) -> None:
    """There are no caches, memory is sequentially consistent, and launches never overlap."""
    d.modifiers.clear()
