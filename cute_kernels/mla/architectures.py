"""Which attention kernel a device gets."""

from collections.abc import Callable

from cute_kernels.gemm.architectures import BLACKWELL, HOPPER
from cute_kernels.mla.blackwell import kernel as blackwell
from cute_kernels.mla.hopper import kernel as hopper
from cute_kernels.mla.partition import Partition
from cute_kernels.mla.problem import Problem
from cute_kernels.mla.results import Outputs, Statistics
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch

Kernel = Callable[[Problem, Partition, Statistics, Outputs], Launch]
"""Makes the launch, of `partition.grid` blocks, that leaves every piece's results where `results` says."""

_KERNELS: dict[str, Kernel] = dict.fromkeys(HOPPER, hopper.launch) | dict.fromkeys(BLACKWELL, blackwell.launch)


def kernel(device: Device) -> Kernel:
    if device.arch not in _KERNELS:
        raise ValueError(f"q is on a GPU of architecture {device.arch}; move it to one of {', '.join(_KERNELS)}")
    return _KERNELS[device.arch]
