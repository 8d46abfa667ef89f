"""Where kernels run: on the GPU, or in the simulator."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from cute_kernels.runtime.device import device_of
from cute_kernels.sim import simulate


@dataclass(frozen=True)
class Backend:
    """Put tensors on `device`, and outside a pytest case, launch inside `with backend.active():`."""

    arch: str
    simulated: bool

    @staticmethod
    def of(*archs: str) -> "Backend":
        """The GPU if it runs one of `archs`, and otherwise the simulator for the first.

        A target without a suffix stands for every later GPU too.
        """
        if not archs:
            raise TypeError("no target is given; pass one or more, such as 'sm_90a'")
        if torch.cuda.is_available():
            gpu = device_of(probe=torch.empty(0, device="cuda"))
            if any(wanted == gpu.arch or (wanted[3:].isdigit() and int(wanted[3:]) <= gpu.sm) for wanted in archs):
                return Backend(gpu.arch, False)
        return Backend(archs[0], True)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.simulated else "cuda")

    def active(self, **options: Any) -> contextlib.AbstractContextManager[Any]:
        """`simulate(arch, **options)` if this is the simulator. On a GPU it does nothing."""
        return simulate(self.arch, **options) if self.simulated else contextlib.nullcontext()

    def __str__(self) -> str:
        return f"{self.arch}, {'simulated on the CPU' if self.simulated else f'on {torch.cuda.get_device_name()}'}"
