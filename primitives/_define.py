"""The decorator that makes a function a primitive, and the GPU targets that a primitive may need."""

import contextlib
import functools
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from cutlass import dsl_user_op
from cutlass._mlir import ir
from cutlass.cutlass_dsl import CuTeDSL

P = ParamSpec("P")
R = TypeVar("R")

_inside_primitive = ContextVar("inside_primitive", default=False)


@dataclass(frozen=True)
class Targets:
    """A set of GPU targets: its name for error messages, and a test of the SM number and suffix ("", "a" or "f")."""

    name: str
    includes: Callable[[int, str], bool]

    def include_current(self) -> bool:
        number, suffix = re.findall(r"(\d+)([af]?)", current_target())[0]
        return self.includes(int(number), suffix)

    def require(self, what: str) -> None:
        if not self.include_current():
            raise ValueError(
                f"{what} needs {self.name}, but this kernel is being compiled for {current_target()}; "
                "compile for such a target or use another instruction"
            )


def since(sm: int) -> Targets:
    return Targets(f"sm_{sm} or later", lambda number, _: number >= sm)


SM75, SM80, SM90, SM100 = since(75), since(80), since(90), since(100)
SM90A = Targets("sm_90a", lambda number, suffix: (number, suffix) == (90, "a"))
SM90A_AND_LATER = Targets("sm_90a or a later target ending in a or f", lambda n, suffix: n >= 90 and suffix != "")
TCGEN05 = Targets("sm_100a, sm_100f or sm_103a", lambda number, suffix: 100 <= number < 120 and suffix != "")
TCGEN05_INT8 = Targets("sm_100a", lambda number, suffix: number in (100, 101, 110) and suffix == "a")


def current_target() -> str:
    """The target of the kernel being traced, such as "sm_90a"."""
    return CuTeDSL._get_dsl().get_arch_enum().name


def primitive(targets: Targets) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Check the target at each call, and attribute the emitted instructions to the caller's source line.

    A primitive that another calls keeps the line of the outer call. Like the DSL's own operations, the result accepts
    `loc=` and `ip=`.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"

        @functools.wraps(function)
        def located(*args: Any, loc: ir.Location | None = None, ip: ir.InsertionPoint | None = None, **kw: Any) -> R:
            if ir.Context.current is None:
                raise RuntimeError(f"{name} was called outside a kernel; call it from a @cute.kernel function")
            targets.require(name)
            loc, token = None if _inside_primitive.get() else loc, _inside_primitive.set(True)
            try:
                with loc or contextlib.nullcontext(), ip or contextlib.nullcontext():
                    return function(*args, **kw)
            finally:
                _inside_primitive.reset(token)

        return dsl_user_op(located)

    return decorate
