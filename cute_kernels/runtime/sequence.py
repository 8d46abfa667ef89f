"""Launches that run one after another on tensors supplied at each call."""

from collections.abc import Mapping, Sequence
from operator import itemgetter

import torch

from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch, Placeholder
from cute_kernels.runtime.plans import allocator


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
        slots = {placeholder: i for i, placeholder in enumerate([*arguments, *buffers])}
        self._steps = [(launch.prepare(device), [slots.get(t, 0) for t in launch.tensors]) for launch in launches]
        where = torch.device("cpu") if device.anchor is None else device.anchor.device
        self._allocators = [allocator((nbytes,), torch.uint8, where) for nbytes in buffers.values()]
        # One launch on a GPU, the usual case, can skip `run`: `native(*pick(addresses))`.
        direct = len(self._steps) == 1 and not buffers and len(self._steps[0][1]) > 1
        self.native = self._steps[0][0].native if direct else None
        self.pick = itemgetter(*self._steps[0][1]) if direct else tuple

    def run(self, *tensors: torch.Tensor | None) -> None:
        everything = (*tensors, *[allocate() for allocate in self._allocators])
        for prepared, slots in self._steps:
            prepared.run(*[everything[slot] for slot in slots])
