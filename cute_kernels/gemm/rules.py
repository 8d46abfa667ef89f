"""Choose a configuration by simple rules, on the architectures that have no timing model.

A small side of the output goes on the MMA's flexible N. Otherwise the tile is the largest that fills most of the GPU,
and K is split if even the smallest does not.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from cute_kernels.gemm.arithmetic import Arithmetic
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.multistage import room_for_stages
from cute_kernels.gemm.problem import Problem
from cute_kernels.indexing import ceil_div
from cute_kernels.runtime.device import Device

# Each from the smallest to the largest.
MULTISTAGE = tuple(Tiling(*size, schedule="multistage") for size in [(128, 16), (128, 64), (128, 128), (256, 128)])
TENSOR_MEMORY = (
    Tiling(128, 16, 128, "tmem"),
    Tiling(128, 64, schedule="tmem"),
    Tiling(128, 128, schedule="tmem"),
    Tiling(128, 256, schedule="tmem"),
    Tiling(128, 256, schedule="tmem_pair"),
)

_LEAST_SLICE_BYTES = 1024
_PREFETCH_BYTES = 32 * 1024


def multistage_tilings(device: Device) -> list[Tiling]:
    """The menu, with shallower stages where fewer than three would fit."""
    return [tiling if room_for_stages(tiling, device) >= 3 else replace(tiling, depth=32) for tiling in MULTISTAGE]


def _usable(problem: Problem) -> int | None:
    """How many tilings of a menu leave registers for the problem's sums."""
    return 3 if Arithmetic.of(problem).promoted else None


def for_multistage(problem: Problem, device: Device) -> GemmConfig:
    return _choose(problem, device, multistage_tilings(device)[: _usable(problem)])


def for_tensor_memory(problem: Problem, device: Device) -> GemmConfig:
    config = _choose(problem, device, TENSOR_MEMORY[: _usable(problem)])
    if config.tiling.cta_group == 1:
        return replace(config, prefetch=_PREFETCH_BYTES)
    # Two pairs side by side share their rows. Clusters of four leave SMs unused, so only long products take them.
    tiles = _blocks(problem, config.tiling)
    shares = tiles >= 8 * device.sm_count and ceil_div(problem.sizes[1], config.tiling.cols) % 2 == 0
    return replace(config, multicast=(2, 2 if shares else 1))


def _blocks(problem: Problem, tiling: Tiling) -> int:
    m, n, _ = (problem.swapped() if tiling.swap else problem).sizes
    return math.prod(problem.batch) * ceil_div(m, tiling.rows) * ceil_div(n, tiling.cols)


def _choose(problem: Problem, device: Device, tilings: Sequence[Tiling]) -> GemmConfig:
    m, n, k = problem.sizes
    narrow = [tiling for tiling in tilings if min(m, n) <= tiling.cols < tiling.rows and tiling.cols <= 64]
    if narrow:
        tiling = replace(narrow[0], swap=m < n)
    else:
        wide = [t for t in tilings if t.cols >= 64 and 2 * m > t.rows * t.cta_group and 2 * n > t.cols]
        tiling = next((t for t in reversed(wide) if 4 * _blocks(problem, t) >= 3 * device.sm_count), wide[0])
    splits = min(device.sm_count // _blocks(problem, tiling), k * problem.a.itemsize // _LEAST_SLICE_BYTES)
    return GemmConfig(tiling, (tiling.cta_group, 1), global_split=max(1, splits))
