"""Turns one instruction into closures over register slots. Each instruction family registers its opcodes here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from . import special
from .errors import UnsupportedError
from .formats import FLOATS, PRED, TYPES, U32, U64, Float, Type, Value
from .syntax import Address, FloatBits, Instruction, Name, Operand, Scope, Variable
from .threads import Lanes, Strand, Team

Op: TypeAlias = Callable[[Strand], None]
Handler: TypeAlias = Callable[["Decoder"], None]
H = TypeVar("H", bound=Handler)
HANDLERS: dict[str, Handler] = {}
_JUNK = 0x7FF7_7FF7_7FF7_7FF7  # A NaN in every float type of 16 bits or more.


def instruction(*opcodes: str) -> Callable[[H], H]:
    """Register a handler. The longest registered prefix of an opcode wins; the rest are its modifiers."""

    def register(handler: H) -> H:
        HANDLERS.update(dict.fromkeys(opcodes, handler))
        return handler

    return register


class Gate(NamedTuple):
    """A condition that threads wait for."""

    passes: Callable[[Strand], Lanes | bool]
    """Which threads may go on."""
    explain: Callable[[Strand], str]
    """What the others are waiting for."""
    patience: int | None = None
    """After how many idle rounds of the scheduler the wait times out, if ever."""


class Jump(NamedTuple):
    """A branch to an instruction; a target past the last one ends the thread."""

    target: int
    condition: int | None = None
    """The slot of a predicate that must hold, if the instruction has no guard."""


class Pointer(NamedTuple):
    slot: int
    offset: int

    def at(self, base: int) -> int:
        """The 32-bit address, given the register's value."""
        return base + self.offset & 0xFFFFFFFF


class RegisterFile:
    """Gives every register, literal and launch-time value of a kernel a slot in one list."""

    def __init__(self, variables: dict[str, Variable]) -> None:
        self.variables = variables
        self.initial: list[Value] = []
        self.per_team: list[tuple[int, Callable[[Team], Value]]] = []
        self._slots: dict[object, int] = {}
        self._registers: dict[tuple[Scope, str], tuple[int, Type] | None] = {}

    def slot(self, key: object, initial: Value) -> int:
        if key not in self._slots:
            self._slots[key] = len(self.initial)
            self.initial.append(initial)
        return self._slots[key]

    def constant(self, value: int, of: Type) -> int:
        bits = of.bits(value & (1 << of.width) - 1)
        return self.slot((of.bits, int(bits)), bits)

    def computed(self, key: object, compute: Callable[[Team], Value]) -> int:
        """The slot of a value that is fixed when a team starts."""
        if key not in self._slots:
            self.per_team.append((len(self.initial), compute))
        return self.slot(key, None)

    def register(self, scope: Scope, name: str) -> tuple[int, Type] | None:
        if (scope, name) not in self._registers:
            found = None
            if declared := scope.register(name):
                if (of := TYPES.get(declared[1])) is None:
                    raise UnsupportedError(f"registers of type .{declared[1]} are not modelled")
                found = self.slot((declared[0], name), of.bits(_JUNK & (1 << of.width) - 1)), of
            self._registers[scope, name] = found
        return self._registers[scope, name]


class Decoder:
    """One instruction, as its handler sees it. The handler takes the modifiers and emits the steps."""

    def __init__(self, file: RegisterFile, instructions: Sequence[Instruction], site: int) -> None:
        self.file = file
        self.instructions = instructions
        self.site = site
        self.instruction = instructions[site]
        self.operands = self.instruction.operands
        self.name = self.instruction.opcode
        self.modifiers: list[str] = []
        self.steps: list[Op | Gate | Jump] = []
        self.reads: list[int] = []
        self.writes: list[int] = []
        self.per_warpgroup = False
        """Set by instructions that need every team to be one warpgroup of one block."""
        self.carried: list[tuple[int, int]] = []
        """The (from, to) slots through which it passes an unfinished result on without looking at it."""
        self.leaves_in_flight = False
        self._after: list[Op] = []

    def decode(self) -> None:
        while self.name not in HANDLERS:
            if "." not in self.name:
                raise UnsupportedError("the instruction is not modelled")
            self.name, modifier = self.name.rsplit(".", 1)
            self.modifiers.insert(0, modifier)
        HANDLERS[self.name](self)
        if self.modifiers:
            raise UnsupportedError(f"the modifier .{self.modifiers[0]} is not modelled")
        self.steps += self._after

    def emit(self, step: Op | Gate | Jump) -> None:
        self.steps.append(step)

    def option(self, *names: str) -> str:
        """Take the first modifier that is one of `names`, or starts with one that ends in '::'; '' if none is."""
        for modifier in self.modifiers:
            if modifier in names or ("::" in modifier and modifier.startswith(_prefixes(names))):
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def require(self, *names: str) -> str:
        if not (found := self.option(*names)):
            raise UnsupportedError(f"only the forms with one of .{', .'.join(names)} are modelled")
        return found

    def flag(self, name: str) -> bool:
        return bool(self.option(name))

    def ignore(self, *names: str) -> None:
        while self.option(*names):
            pass

    def type(self) -> Type:
        for modifier in self.modifiers:
            if modifier in TYPES:
                self.modifiers.remove(modifier)
                return TYPES[modifier]
        raise UnsupportedError("its type is not modelled")

    def literal(self, operand: Operand) -> int:
        if not isinstance(operand, int):
            raise UnsupportedError(f"expected an integer literal, not {operand}")
        return operand

    def declared(self, operand: Operand) -> tuple[int, Type] | None:
        """The slot and type of `operand`, if it is a declared register."""
        return self.file.register(self.instruction.scope, operand.text) if isinstance(operand, Name) else None

    def source(self, operand: Operand, of: Type) -> int:
        """The slot in which `operand` can be read as the bits of a value of type `of`."""
        if isinstance(operand, int):
            return self.file.constant(int(of.encode(np.float64(operand))) if isinstance(of, Float) else operand, of)
        if isinstance(operand, FloatBits):
            if operand.size == of.size:
                return self.file.constant(operand.bits, of)
            written, wanted = FLOATS[f"f{8 * operand.size}"], FLOATS[f"f{of.width}"]
            return self.file.constant(int(wanted.encode(written.decode(written.bits(operand.bits)))), of)
        if isinstance(operand, tuple):
            (only,) = operand
            return self.source(only, of)
        if isinstance(operand, Address) or not (register := self.declared(operand)):
            return self._launch_value(operand, of)
        slot, held = register
        self.reads.append(slot)
        if operand.negated:
            return self._converted(slot, np.logical_not, PRED)
        return slot if held.bits is of.bits else self._converted(slot, lambda value: value.astype(of.bits), of)

    def sources(self, operand: Operand, of: Type) -> list[int]:
        return [self.source(each, of) for each in elements(operand)]

    def _converted(self, slot: int, convert: Callable[[Value], Value], of: Type) -> int:
        scratch = self.file.slot(("converted", len(self.reads), of.bits), of.bits(0))
        self.emit(apply(convert, scratch, [slot]))
        self.reads.append(scratch)
        return scratch

    def _launch_value(self, operand: Name | Address, of: Type) -> int:
        base, offset = (operand, 0) if isinstance(operand, Name) else (operand.base, operand.offset)
        name = base.text if base else ""
        if name in self.file.variables:
            return self.file.computed((name, offset, of.bits), lambda team: of.bits(team_address(team, name) + offset))
        if name in special.REGISTERS:
            read = special.REGISTERS[name]
            return self.file.computed((name, of.bits), lambda team: np.asarray(read(team)).astype(of.bits)[()])
        if name in special.CLOCKS:
            slot = self.file.slot((name, of.bits), None)
            self.emit(lambda s: s.registers.__setitem__(slot, np.uint64(s.team.launch.tick()).astype(of.bits)))
            return slot
        raise UnsupportedError(f"{name} is neither declared nor a special register that is modelled")

    def target(self, operand: Operand, of: Type) -> int:
        """The slot to which a result of type `of` goes. A wider register receives it extended."""
        if operand == Name("_"):
            return self.file.slot(("discarded", of.bits), of.bits(0))
        if not (register := self.declared(operand)):
            raise UnsupportedError(f"the destination {operand} is not a declared register")
        slot, held = register
        self.writes.append(slot)
        if held.bits is not of.bits:
            self._after.append(apply(lambda value: value.view(of.number).astype(held.bits), slot, [slot]))
        return slot

    def targets(self, operand: Operand, of: Type) -> list[int]:
        return [self.target(each, of) for each in elements(operand)]

    def target_and_flag(self, of: Type) -> tuple[int, int]:
        """The slots of a destination written `d` or `d|p`."""
        value, flag, *_ = (*elements(self.operands[0]), Name("_"))
        return self.target(value, of), self.target(flag, PRED)

    def pointer(self, operand: Operand) -> Pointer:
        if not isinstance(operand, Address):
            return Pointer(self.source(operand, U32), 0)
        if operand.base is None:
            return Pointer(self.file.constant(0, U64), operand.offset)
        register = self.declared(operand.base)
        return Pointer(self.source(operand.base, register[1] if register else U64), operand.offset)

    def compute(self, function: Callable[..., Value], result: Type, *inputs: Type) -> None:
        """Emit `operands[0] = function(*operands[1:])`, on bits."""
        slots = [self.source(operand, of) for operand, of in zip(self.operands[1:], inputs, strict=True)]
        self.emit(apply(function, self.target(self.operands[0], result), slots))


@cache
def _prefixes(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name.endswith("::"))


def team_address(team: Team, name: str) -> int:
    """A variable's address in its state space. As on the GPU, a shared address has the block's rank in its top byte."""
    launch = team.launch
    rank = team.block.rank if launch.program.variables[name].space == "shared" else 0
    return launch.addresses[name] + (rank << 24)


def elements(operand: Operand) -> tuple[Operand, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def apply(function: Callable[..., Value], target: int, slots: Sequence[int]) -> Op:
    """The step `registers[target] = function(*registers[slots])`; the common arities are spelt out for speed."""
    a, b, c = (*slots, 0, 0, 0)[:3]

    def unary(s: Strand) -> None:
        r = s.registers
        r[target] = function(r[a])

    def binary(s: Strand) -> None:
        r = s.registers
        r[target] = function(r[a], r[b])

    def ternary(s: Strand) -> None:
        r = s.registers
        r[target] = function(r[a], r[b], r[c])

    def general(s: Strand) -> None:
        r = s.registers
        r[target] = function(*[r[slot] for slot in slots])

    return {1: unary, 2: binary, 3: ternary}.get(len(slots), general)
