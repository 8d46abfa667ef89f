"""What `ck.gemm` would do for a linear layer in bfloat16, found without a GPU."""

import cutlass.cute as cute
import torch
from cutlass import Int32

from cute_kernels.gemm import architectures
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.indexing import ceil_div, round_up
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from cute_kernels.runtime.plans import fresh_view
from cute_kernels.sim import simulate


def _problem(m: int, n: int, k: int) -> Problem:
    """Rows of the operands are padded to 16 bytes, as they are after any repacking."""
    if not all(isinstance(size, int) and size > 0 for size in (m, n, k)):
        raise ValueError(f"m, n and k are {m}, {n} and {k}; pass three positive ints")
    a, b = (fresh_view((1, rows, round_up(k, 8)), torch.bfloat16) for rows in (m, n))
    out = fresh_view((1, m, n), torch.bfloat16)
    return Problem(a.restride((1, m, k), a.strides), b.restride((1, n, k), b.strides), out)


def gemm_config(m: int, n: int, k: int, *, arch: str = "sm_90a", sm_count: int = 132) -> GemmConfig:
    """The configuration that `ck.gemm(x, weight.T)` chooses for bfloat16 `x` (m, k) and `weight` (n, k)."""
    device = Device(arch, sm_count)
    architectures.check(device)
    return architectures.choose(_problem(m, n, k), device)


def scheduler_of(config: GemmConfig, sizes: tuple[int, int, int], sm_count: int) -> Scheduler:
    problem = _problem(*sizes)
    return Scheduler.of(problem.swapped() if config.tiling.swap else problem, config, sm_count)


@cute.kernel
def list_tiles(scheduler: Scheduler, corners: cute.Tensor) -> None:
    unit = cute.arch.block_idx()[0] * 128 + cute.arch.thread_idx()[0]
    if unit < corners.shape[0]:
        work = scheduler.work(unit, (Int32(0), Int32(0), Int32(0)))
        corners[unit, 0], corners[unit, 1] = work.row, work.col


def unit_corners(scheduler: Scheduler, count: int) -> list[list[int]]:
    """The first row and column of the first `count` units, from the kernels' own code in the simulator."""
    corners = torch.empty(count, 2, dtype=torch.int32, device="cpu")
    with simulate("sm_80"):
        Launch(list_tiles, scheduler, corners, grid=ceil_div(count, 128), block=128).run()
    return corners.tolist()
