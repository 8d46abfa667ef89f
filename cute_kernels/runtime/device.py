"""Where a launch runs: a CUDA device, or the simulator while one is active."""

import functools
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from cuda.bindings import driver

Dim3 = tuple[int, int, int]

_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}


class _Thread(threading.local):
    has_context = False


this_thread = _Thread()


class Simulator(Protocol):
    arch: str
    sm_count: int

    def launch(self, launch: Any, ptx: str, tensors: Sequence[torch.Tensor]) -> None:
        """Take a `Launch`, compiled to `ptx`, with the tensors that it is to run on."""


simulator: ContextVar[Simulator | None] = ContextVar("simulator", default=None)


@dataclass(frozen=True)
class Device:
    """What planning needs to know of a GPU. `anchor`, an empty tensor on it, is None if it is simulated."""

    arch: str
    sm_count: int
    anchor: torch.Tensor | None = field(default=None, compare=False, repr=False)

    @property
    def sm(self) -> int:
        return int(self.arch.removeprefix("sm_").rstrip("af"))

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return 1024 * _SHARED_KIB.get(self.sm, 48)


def device_of(**tensors: torch.Tensor | None) -> Device:
    """The device that will run a kernel on these tensors. Their names go into the errors."""
    (first, device), *others = ((name, t.device) for name, t in tensors.items() if t is not None)
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other} but {first} is on {device}; move them to one device")
    active = simulator.get()
    if active is not None and device.type == "cpu":
        return Device(active.arch, active.sm_count)
    if active is not None:
        raise ValueError(f"{first} is on {device} inside ck.simulate; pass CPU tensors or leave the simulation")
    if device.type != "cuda":
        raise ValueError(
            f"{first} is on {device}; move it to a CUDA device, or simulate one with `with ck.simulate('sm_90a'):`"
        )
    if not this_thread.has_context:
        _bind_context(device)
    return _cuda_device(device.index)


def _bind_context(device: torch.device) -> None:
    """Encoding a tensor map needs a current CUDA context, which a thread lacks until it has used the GPU."""
    if not int(driver.cuCtxGetCurrent()[1] or 0):
        torch.cuda.mem_get_info(device)
    this_thread.has_context = True


@functools.cache
def _cuda_device(index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    arch = f"sm_{properties.major}{properties.minor}{'a' if properties.major >= 9 else ''}"
    return Device(arch, properties.multi_processor_count, torch.empty(0, dtype=torch.uint8, device=f"cuda:{index}"))
