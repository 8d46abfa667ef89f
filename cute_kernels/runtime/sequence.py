"""Launches that run one after another on tensors supplied at each call."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy
import torch

from cute_kernels.indexing import round_up
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch, Placeholder
from cute_kernels.runtime.plans import allocator

_ALIGNMENT = 512
_CPU = torch.device("cpu")


class LaunchSequence:
    """`launches` on the tensors that stand behind `arguments`, and on `buffers` (with their bytes) of their own.

    A placeholder that is in neither stands for memory that the kernel will not touch, and gets the first argument.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        arguments: Sequence[Placeholder],
        buffers: Mapping[Placeholder, int],
        device: Device,
    ) -> None:
        slots = {placeholder: i for i, placeholder in (*enumerate(arguments), *enumerate(buffers, -len(buffers)))}
        self._steps = [(launch.prepare(device), [slots.get(t, 0) for t in launch.tensors]) for launch in launches]
        self._natives = [(step.native, _picker(places)) for step, places in self._steps if step.native is not None]
        self._sizes = list(buffers.values())
        # On a GPU the buffers share one allocation. The simulator keeps them apart, to see accesses past their ends.
        *self._offsets, total = accumulate((round_up(nbytes, _ALIGNMENT) for nbytes in self._sizes), initial=0)
        self._allocate = allocator((total,), torch.uint8, _CPU if device.anchor is None else device.anchor.device)
        # On a GPU, `native(*pick(addresses))` is `run` for a caller that has the addresses. One launch needs no Python.
        self.native: Callable[..., None] | None = None if device.anchor is None else self._run_at
        self.pick: Callable[[Sequence[Any]], Sequence[Any]] = tuple
        if len(self._natives) == 1 and not buffers:
            self.native, self.pick = self._natives[0]

    def run(self, *tensors: torch.Tensor | None) -> None:
        if self.native is not None:
            self.native(*self.pick([None if tensor is None else tensor.data_ptr() for tensor in tensors]))
            return
        everything = (*tensors, *(_simulated_buffer(nbytes) for nbytes in self._sizes))
        for step, places in self._steps:
            step.run(*[everything[place] for place in places])

    def _run_at(self, *addresses: int) -> None:
        if self._offsets:
            workspace = self._allocate()
            addresses += tuple(map(workspace.data_ptr().__add__, self._offsets))
        for native, pick in self._natives:
            native(*pick(addresses))


def _simulated_buffer(nbytes: int) -> torch.Tensor:
    """Aligned as on a GPU, and with no storage past its end."""
    memory = numpy.empty(nbytes + _ALIGNMENT, numpy.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][:nbytes])


def _picker(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return itemgetter(*places) if len(places) > 1 else lambda values: [values[place] for place in places]
