"""What the benchmark needs to know of one workload."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from cute_kernels.bench.timing import Inputs

# The best rates measured on an H100 SXM, per microsecond. An H200 multiplies as fast and has more bandwidth.
_FLOPS = 826e6
_BYTES = {"H100": 3.02e6, "H200": 4.3e6}


class Case(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def flops(self) -> int:
        """The 16-bit tensor-core operations, counting a multiply-add as two."""

    @property
    def nbytes(self) -> int:
        """The bytes of reading each input once and writing each output once."""

    def inputs(self) -> list[Inputs]:
        """The sets of arguments that the calls rotate through."""

    def ours(self, *inputs: Any) -> Any:
        """Our public call, with its default settings."""

    def peer(self, name: str) -> Callable[..., Any] | None:
        """The peer of this name, or None if it is not installed or does not take this case."""

    def check(self, function: Callable[..., Any], inputs: Inputs, *, ours: bool) -> None:
        """Call a contender, and raise AssertionError if its result is wrong."""


def rates(gpu: str) -> tuple[float, float] | None:
    """The operations and the bytes per microsecond of the card with this name, if they are known."""
    known = [card for card in _BYTES if card in gpu and "PCIe" not in gpu and "NVL" not in gpu]
    return (_FLOPS, _BYTES[known[0]]) if known else None


def h100_floor(case: Case, best: tuple[float, float] = (_FLOPS, _BYTES["H100"])) -> float:
    """The microseconds that the arithmetic or the memory traffic takes at best, without launch latency."""
    return max(case.flops / best[0], case.nbytes / best[1])


def floor(case: Case) -> float | None:
    """The floor on the current GPU, if its rates are known."""
    best = rates(torch.cuda.get_device_name())
    return h100_floor(case, best) if best else None
