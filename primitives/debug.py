"""The debug switch: device-side checks, and a report in place of a barrier wait that never ends.

Kernels traced inside `with debug.checks():`, or with `CUTE_KERNELS_DEBUG=1` in the environment at import, get
them. A failed
check prints its report and traps, which ends the process's use of the GPU. With the switch off nothing is emitted.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32
from cutlass.cutlass_dsl import if_generate

from primitives._asm import Out, asm
from primitives._define import SM75, primitive

_DEFAULT_TIMEOUT = 2.0
_LIBRARIES = (os.path.dirname(__file__) + os.sep, os.path.dirname(cutlass.__file__) + os.sep)
_timeout: ContextVar[float | None] = ContextVar(
    "timeout", default=None if os.environ.get("CUTE_KERNELS_DEBUG", "0") in ("", "0") else _DEFAULT_TIMEOUT
)


@contextlib.contextmanager
def checks(timeout: float = _DEFAULT_TIMEOUT) -> Iterator[None]:
    """Turn the switch on. An `mbarrier.wait` that lasts `timeout` seconds is reported."""
    if not 0 < timeout <= 3600:
        raise ValueError(f"timeout is {timeout}; pass the seconds that a barrier may take, above 0 and at most 3600")
    token = _timeout.set(timeout)
    try:
        yield
    finally:
        _timeout.reset(token)


def timeout() -> float | None:
    """The seconds that a barrier may take, or None if the switch is off. It belongs in the key of any kernel cache."""
    return _timeout.get()


def enabled() -> bool:
    """Whether the switch is on."""
    return timeout() is not None


@primitive(SM75)
def require(condition: Boolean, message: str, *values: Any) -> None:
    """With the switch on: where `condition` is false, print `message` with `values` for its `{}`s, and `trap`.

    Any thread calls it. The report names the calling line, the block and the warp.
    """
    if enabled():
        if_generate(Boolean(condition) == Boolean(False), lambda: _report(f"{_caller()}: {message}", values))


def _report(message: str, values: tuple[Any, ...]) -> None:
    (x, y, z), (width, height, _) = cute.arch.thread_idx(), cute.arch.block_dim()
    thread = x + width * (y + height * z)
    lanes_below = Int32(asm("activemask.b32 $d;", d=Out(Int32))[0]) & ((1 << (thread & 31)) - 1)
    text = message.replace("%", "%%") + " [block ({}, {}, {}), warp {}]"
    if_generate(lanes_below == 0, lambda: cute.printf(text, *values, *cute.arch.block_idx(), thread >> 5))
    # A trap ends every warp, so the others first get 0.1 s to reach their own reports.
    asm(
        "{\n.reg .pred more;\n.reg .u32 naps;\nmov.u32 naps, 0;\nNAP:\nnanosleep.u32 1000000;\n"
        "add.u32 naps, naps, 1;\nsetp.lt.u32 more, naps, 100;\n@more bra NAP;\ntrap;\n}"
    )


def _caller() -> str:
    """The innermost line on the stack that is outside this package and the DSL."""
    frame: FrameType = sys._getframe()
    while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
