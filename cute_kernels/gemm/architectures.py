"""Which kernel a device gets."""

import torch
from cutlass import Int8, Uint8

from cute_kernels.gemm import blackwell, cost, hopper, multistage, rules
from cute_kernels.gemm.config import GemmConfig, Schedule
from cute_kernels.gemm.global_sum import GlobalSum
from cute_kernels.gemm.problem import Precision, Problem
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch

SUPPORTED = (80, 86, 87, 89, 90, 100, 103, 120, 121)
HOPPER, BLACKWELL = ("sm_90a",), ("sm_100a", "sm_100f", "sm_103a")
_OWN_SCHEDULES: dict[str, tuple[Schedule, ...]] = {
    **dict.fromkeys(HOPPER, ("cooperative", "overlapped", "pingpong")),
    **dict.fromkeys(BLACKWELL, ("tmem", "tmem_pair")),
}


def schedules(arch: str, integers: bool = False) -> tuple[Schedule, ...]:
    """Of the Blackwell targets, only sm_100a multiplies integers into tensor memory."""
    return (*(() if integers and arch in BLACKWELL[1:] else _OWN_SCHEDULES.get(arch, ())), "multistage")


def fp8_precision(device: Device) -> Precision:
    """The one that gives accurate sums. Tensor memory holds them in full."""
    return "plain" if device.arch in BLACKWELL else "promoted"


def check(device: Device, config: GemmConfig | None = None, dtype: torch.dtype = torch.bfloat16) -> None:
    """Refuse a device that has no kernel for operands of this type, or a configuration that is for another."""
    if device.sm not in SUPPORTED:
        names = ", ".join(f"sm_{sm}" for sm in SUPPORTED)
        raise ValueError(f"a is on a GPU of architecture {device.arch}; move it to one of {names}")
    if dtype.itemsize == 1 and dtype.is_floating_point and device.sm < 89:
        raise ValueError(f"a has dtype {dtype}, which {device.arch} cannot multiply; convert it to torch.bfloat16")
    usable = schedules(device.arch, not dtype.is_floating_point)
    if config is not None and config.tiling.schedule not in usable:
        raise ValueError(
            f"config has the schedule {config.tiling.schedule!r}, which {device.arch} cannot run on {dtype}; "
            f"use one of {usable}, or pass config=None"
        )


def choose(problem: Problem, device: Device) -> GemmConfig:
    if device.arch in HOPPER:
        return cost.choose(problem, device)
    tensor_memory = "tmem" in schedules(device.arch, problem.a.dtype in (Int8, Uint8))
    return (rules.for_tensor_memory if tensor_memory else rules.for_multistage)(problem, device)


def launch(problem: Problem, config: GemmConfig, device: Device, scheduler: Scheduler, sums: GlobalSum) -> Launch:
    if config.tiling.schedule == "multistage":
        return multistage.launch(problem, config, device, scheduler, sums)
    return (blackwell if device.arch in BLACKWELL else hopper).launch(problem, config, scheduler, sums)
