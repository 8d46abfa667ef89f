"""The syntax tree of a PTX module."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


@dataclass(frozen=True, slots=True)
class Name:
    """A register, variable or label; `!p` is negated."""

    text: str
    negated: bool = False


@dataclass(frozen=True, slots=True)
class FloatBits:
    """A floating-point literal, as the bits of a number of `size` bytes."""

    bits: int
    size: int


@dataclass(frozen=True, slots=True)
class Address:
    """`[base + offset]`, or `[map, {x, y}]` with coordinates."""

    base: Name | None
    offset: int = 0
    coordinates: tuple[Operand, ...] = ()


# A tuple stands for `{a, b}`, `(a, b)` and `a|b` alike: the instruction says which it expects.
Operand: TypeAlias = "Name | int | FloatBits | Address | tuple[Operand, ...]"

_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d*)")


@dataclass(eq=False)
class Scope:
    """The registers and labels declared between a pair of braces."""

    parent: Scope | None = None
    registers: dict[str, str] = field(default_factory=dict)
    ranges: dict[str, tuple[int, str]] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    tables: dict[str, tuple[Operand, ...]] = field(default_factory=dict)
    """The labels that each jump table lists."""

    def register(self, name: str) -> tuple[Scope, str] | None:
        """The scope that declares register `name`, and its type."""
        if name in self.registers:
            return self, self.registers[name]
        if self.ranges and (numbered := _NUMBERED.fullmatch(name)):
            count, type_name = self.ranges.get(numbered[1], (0, ""))
            if int(numbered[2]) < count:
                return self, type_name
        return self.parent.register(name) if self.parent else None

    def label(self, name: str) -> int | None:
        """The index of the instruction that follows label `name`."""
        if name in self.labels:
            return self.labels[name]
        return self.parent.label(name) if self.parent else None


class Instruction(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: Name | None
    scope: Scope
    line: int
    """Line of the PTX text."""
    source: tuple[int, int] | None
    """File number and line of the code that it was compiled from."""


class Variable(NamedTuple):
    """A kernel parameter, or a variable in a state space. An extern array without a length has size 0."""

    name: str
    space: str
    type: str
    size: int
    alignment: int
    is_array: bool
    initial: tuple[Operand, ...] = ()


@dataclass(eq=False)
class Kernel:
    name: str
    parameters: list[Variable] = field(default_factory=list)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)


@dataclass(eq=False)
class Module:
    target: str = ""
    kernels: dict[str, Kernel] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    files: dict[int, str] = field(default_factory=dict)
