"""Check and time cases beside their peers."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from cute_kernels.bench import timing
from cute_kernels.bench.case import Case, floor, h100_floor
from cute_kernels.testing import float32_precision

OURS = "ours"


@dataclass(frozen=True)
class Row:
    """One case's microseconds per call, the operations and bytes that its floor counts, and each call's memory."""

    name: str
    ours: float
    peers: dict[str, float]
    floor: float | None
    flops: int = 0
    nbytes: int = 0
    peak_bytes: dict[str, int] = field(default_factory=dict)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def setting(case: Case) -> AbstractContextManager[None]:
    """A case of float32 operands says which of torch's precisions it is for."""
    return float32_precision(getattr(case, "precision", "highest"))


def run(cases: Sequence[Case], peers: Sequence[str], interface: str) -> list[Row]:
    """Time each case through `interface`: "graph", "eager" or "compile"."""
    if any(peer.startswith("quack") for peer in peers):
        # Importing quack changes the DSL for the whole process, so our kernels are compiled before that.
        progress("compiling")
        for case in cases:
            with setting(case):
                case.ours(*case.inputs()[0])
    rows = []
    for i, case in enumerate(cases):
        progress(f"[{i + 1}/{len(cases)}] {case.name}")
        with setting(case):
            rows.append(_measure(case, peers, interface))
        torch.cuda.empty_cache()
    return rows


def _measure(case: Case, peers: Sequence[str], interface: str) -> Row:
    sets = case.inputs()
    if interface == "compile" or "compiled" in peers:
        torch.compiler.reset()
    contenders: dict[str, Callable[..., Any]] = {OURS: _through(interface, case.ours)}
    case.check(contenders[OURS], sets[0], ours=True)
    for name in peers:
        try:
            if (peer := case.peer(name)) is not None:
                peer = _through(interface, peer) if name == "torch" else peer
                case.check(peer, sets[0], ours=False)
                contenders[name] = peer
        except Exception as error:
            progress(f"  {name} is left out: {type(error).__name__}: {str(error)[:200]}")
    times = timing.compare(contenders, sets, h100_floor(case), graphs=interface == "graph")
    peaks = {name: timing.peak_bytes(function, sets[0]) for name, function in contenders.items()}
    return Row(case.name, times.pop(OURS), times, floor(case), case.flops, case.nbytes, peaks)


def _through(interface: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if interface != "compile":
        return function
    return torch.compile(lambda *inputs: function(*inputs), fullgraph=True, dynamic=False)
