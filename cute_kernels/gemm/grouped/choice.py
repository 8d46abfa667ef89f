"""Choose a grouped product's configuration from its shapes alone: the sizes of the groups are not known."""

from cute_kernels.gemm import architectures
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.grouped.groups import table_bytes
from cute_kernels.gemm.operand import SPAN
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.shared_memory import SHARED_BYTES, SharedMemory
from cute_kernels.runtime.device import Device


def room_for_stages(tiling: Tiling, out_itemsize: int, count: int) -> int:
    return SharedMemory.of(tiling, out_itemsize, 1).stages_within(SHARED_BYTES - table_bytes(count))


def fuses_gates(tiling: Tiling) -> bool:
    """Whether a thread can hold both the gate and the value of a result."""
    if tiling.schedule.startswith("tmem"):
        return False
    return tiling.warpgroup_rows == 128 if tiling.swap else tiling.depth == SPAN and tiling.cols % 16 == 0


def for_rows(problem: Problem, device: Device, *, gathered: bool) -> GemmConfig:
    if device.arch in architectures.BLACKWELL:
        return GemmConfig(Tiling(128, 128, schedule="tmem"))
    return GemmConfig(Tiling(128, 64, schedule="pingpong", swap=True))


def for_sums(problem: Problem, device: Device) -> GemmConfig:
    if device.arch in architectures.BLACKWELL:
        return GemmConfig(Tiling(128, 128, schedule="tmem"))
    return GemmConfig(Tiling(128, 128, schedule="pingpong"))
