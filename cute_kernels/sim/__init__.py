"""A CPU interpreter for PTX that checks kernels for hangs, races and bad addresses. See docs/simulator.md."""

from .errors import Finding, Kind, ParseError, UnsupportedError
from .history import Timeline
from .session import LaunchRecord, Simulation, run_ptx, simulate

__all__ = [
    "Finding",
    "Kind",
    "LaunchRecord",
    "ParseError",
    "Simulation",
    "Timeline",
    "UnsupportedError",
    "run_ptx",
    "simulate",
]
