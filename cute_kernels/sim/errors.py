"""What the simulator raises."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .history import Timeline


class Kind(StrEnum):
    """The classes of defect that the simulator reports."""

    DEADLOCK = "deadlock"
    BYTE_COUNT = "wrong byte count"
    BARRIER = "barrier misuse"
    OUT_OF_BOUNDS = "out-of-bounds access"
    MISALIGNED = "misaligned access"
    EARLY_READ = "read before the wait"
    OVERWRITE = "overwritten while in use"
    GLOBAL_RACE = "race between blocks"
    MISSING_FENCE = "missing fence"
    EXITED_BLOCK = "access to an exited block"
    TENSOR_MEMORY = "tensor memory misuse"
    ILLEGAL_OPERAND = "illegal operand"
    TRAP = "trap"
    BUDGET = "instruction budget spent"


class Finding(RuntimeError):
    """A defect in the simulated kernel. `kind` is its class; the text says where it is and how to mend it.

    `timeline` has the events that led to it, and draws them.
    """

    def __init__(self, kind: Kind, message: str, timeline: Timeline | None = None) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message
        self.timeline = timeline

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class UnsupportedError(NotImplementedError):
    """The kernel uses something that the simulator does not model."""


class ParseError(ValueError):
    """The text is not PTX that the simulator can read."""


class Fault(Exception):
    """A finding that does not know its place in the kernel yet; the scheduler adds that.

    `position` counts among the threads that executed the instruction.
    """

    def __init__(self, kind: Kind, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.kind = kind
        self.position = position
