"""Which kernel a device gets."""

from cute_kernels.gemm import blackwell, cost, hopper, multistage, rules
from cute_kernels.gemm.config import GemmConfig, Schedule
from cute_kernels.gemm.global_sum import GlobalSum
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch

SUPPORTED = (80, 86, 87, 89, 90, 100, 103, 120, 121)
HOPPER, BLACKWELL = ("sm_90a",), ("sm_100a", "sm_100f", "sm_103a")
_OWN_SCHEDULES: dict[str, tuple[Schedule, ...]] = {
    **dict.fromkeys(HOPPER, ("cooperative", "overlapped", "pingpong")),
    **dict.fromkeys(BLACKWELL, ("tmem", "tmem_pair")),
}


def schedules(arch: str) -> tuple[Schedule, ...]:
    return (*_OWN_SCHEDULES.get(arch, ()), "multistage")


def check(device: Device, config: GemmConfig | None = None) -> None:
    """Refuse a device that has no kernel, or a configuration that is for another."""
    if device.sm not in SUPPORTED:
        names = ", ".join(f"sm_{sm}" for sm in SUPPORTED)
        raise ValueError(f"a is on a GPU of architecture {device.arch}; move it to one of {names}")
    if config is not None and config.tiling.schedule not in schedules(device.arch):
        raise ValueError(
            f"config has the schedule {config.tiling.schedule!r}, which {device.arch} cannot run; "
            f"use one of {schedules(device.arch)}, or pass config=None"
        )


def choose(problem: Problem, device: Device) -> GemmConfig:
    if device.arch in HOPPER:
        return cost.choose(problem, device)
    return (rules.for_tensor_memory if device.arch in BLACKWELL else rules.for_multistage)(problem, device)


def launch(problem: Problem, config: GemmConfig, device: Device, scheduler: Scheduler, sums: GlobalSum) -> Launch:
    if config.tiling.schedule == "multistage":
        return multistage.launch(problem, config, device, scheduler, sums)
    return (blackwell if device.arch in BLACKWELL else hopper).launch(problem, config, scheduler, sums)
