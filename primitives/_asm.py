"""Inline PTX with named, typed operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import Template
from typing import Any

from cutlass import Boolean, Numeric
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f", "f64": "d"}


@dataclass(frozen=True)
class Out:
    """`count` result registers of one type."""

    dtype: type[Numeric]
    count: int = 1


@dataclass(frozen=True)
class InOut:
    """Registers that the instruction reads and then overwrites in place."""

    values: Sequence[ir.Value]


def asm(text: str, *, pure: bool = False, **operands: Any) -> list[ir.Value]:
    """Emit `text` with each `$name` bound to the operand of that name, and return the result registers in order.

    An operand is a DSL number, an MLIR value, a Python int (an immediate), a sequence of those (joined by commas), an
    `Out` or an `InOut`. Unless it is `pure`, the statement has side effects and clobbers memory, so the compiler
    neither drops it nor moves loads and stores across it.
    """
    results: list[ir.Type] = []
    inputs: list[ir.Value] = []
    constraints: list[str] = []
    names: dict[str, str] = {}
    for name, operand in operands.items():
        first = len(results)
        if isinstance(operand, Out):
            results += [operand.dtype.mlir_type] * operand.count
        elif isinstance(operand, InOut):
            results += [operand.values[0].type] * len(operand.values)
            inputs += operand.values
            constraints += map(str, range(first, len(results)))
        else:
            continue
        names[name] = ", ".join(f"${i}" for i in range(first, len(results)))

    def bind(item: Any) -> str:
        if isinstance(item, int):
            return str(int(item))
        inputs.append(item.ir_value() if isinstance(item, Numeric) else item)
        constraints.append(_CONSTRAINTS[str(inputs[-1].type)])
        return f"${len(results) + len(inputs) - 1}"

    for name, operand in operands.items():
        if name not in names:
            names[name] = ", ".join(map(bind, operand)) if isinstance(operand, list | tuple) else bind(operand)

    constraints = ["=" + _CONSTRAINTS[str(kind)] for kind in results] + constraints + ([] if pure else ["~{memory}"])
    packed = llvm.StructType.get_literal(results) if len(results) > 1 else next(iter(results), None)
    value = llvm.inline_asm(
        packed, inputs, Template(text).substitute(names), ",".join(constraints), has_side_effects=not pure
    )
    if len(results) > 1:
        return [llvm.extractvalue(kind, value, [i]) for i, kind in enumerate(results)]
    return [value] if results else []


def guarded(when: Boolean | None, text: str, **operands: Any) -> None:
    """Emit one instruction without results, for the threads in which `when` holds, or for all if it is None."""
    if when is None:
        asm(text, **operands)
    else:
        asm("@$when " + text, when=Boolean(when), **operands)
