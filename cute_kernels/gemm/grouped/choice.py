"""Choose a grouped product's configuration from its shapes alone. The host does not know the sizes of the groups.

So the estimate is that of a batch of dense products, averaged over a few sizes around the mean.
"""

import copy
import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from cute_kernels.gemm import architectures, cost, gated, rules
from cute_kernels.gemm.arithmetic import Arithmetic
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.grouped.scheduler import grain, strip_rows
from cute_kernels.gemm.operand import SPAN
from cute_kernels.gemm.problem import Problem, halves, tma_can_load
from cute_kernels.gemm.scales import BLOCK
from cute_kernels.gemm.timing_model import Array, Configs, Shape, microseconds
from cute_kernels.indexing import ceil_div
from cute_kernels.movement.move import CACHED_BYTES
from cute_kernels.runtime.device import Device

ROWS = (
    Tiling(64, 32, 256, swap=True),
    Tiling(64, 64, 128, swap=True),
    Tiling(64, 128, swap=True),
    Tiling(128, 32, 128, "pingpong", True),
    Tiling(128, 96, 64, "pingpong", True),
    Tiling(128, 192, 64, "pingpong", True),
    Tiling(128, 256, 64, "overlapped", True),
    Tiling(256, 160, swap=True),
    Tiling(128, 256, 64, "overlapped"),
)
PROMOTED_ROWS = (
    Tiling(64, 32, 128, swap=True),
    Tiling(128, 32, 128, swap=True),
    Tiling(128, 64, swap=True),
    Tiling(64, 128),
    Tiling(128, 128),
    Tiling(128, 192),
    Tiling(256, 128),
)
SUMS = (
    Tiling(64, 64, 128),
    Tiling(64, 128),
    Tiling(128, 128, 64, "pingpong"),
    Tiling(128, 192, 64, "pingpong"),
    Tiling(128, 256, 64, "overlapped"),
)

_MULTICASTS = ((1, 1), (2, 1), (1, 2))
_SIZES = np.array([0.6, 0.8, 1, 1.2, 1.4])
_BAND_ROWS = 1536
# Sums with fewer terms are bound by their writes.
_SHORT_SUM = 192
# A step over more rows is so long that what was fetched for the next would be evicted.
_SHORT_STRIP = 128
# The microseconds that a block takes to gather 128 bytes of a row.
_GATHER_TIME = 0.0032


def fuses_gates(problem: Problem, tiling: Tiling) -> bool:
    """Whether a thread can hold both the gate and the value of a result."""
    if not all(map(tma_can_load, halves(problem.b, -2))):
        return False
    if problem.scales is not None and problem.scales[1].height > 1 and problem.scales[1].lines > 1:
        if problem.sizes[1] // 2 % math.gcd(BLOCK, tiling.cols // 2):
            return False
    if tiling.swap:
        return tiling.on_wgmma and tiling.warpgroup_rows == 128 and not Arithmetic.of(problem).waits
    return gated.suits(tiling)


def for_rows(problem: Problem, device: Device, *, gathered: bool) -> GemmConfig:
    """`a` is [T, K] and `b` [G, N, K]."""
    (rows, n, _), count = problem.sizes, problem.b.shape[0]
    if device.arch in architectures.BLACKWELL:
        config = _for_tensor_memory(problem, device, count, ceil_div(rows, count))
        return _banded(GemmConfig(replace(config.tiling, schedule="tmem")) if gathered else config)
    promoted = Arithmetic.of(problem).waits
    # An overlapped tile leaves no registers for an activation, and does not hide it.
    plain = problem.activation is None and not gathered
    tilings = PROMOTED_ROWS if promoted else ROWS if plain else tuple(map(_not_overlapped, ROWS))
    entries, configs = _menu(tilings, device.sm_count, gathered)
    # Rows that are routed at random leave some groups empty.
    occupied = count * (1 - (1 - 1 / count) ** rows)
    sizes = np.tile(np.maximum(1, _SIZES * rows / occupied), len(entries))
    grains = np.repeat([grain(entry.tiling, promoted) for entry in entries], len(_SIZES))
    tiles = np.ceil(sizes / (configs.cols * configs.across)) * configs.across
    narrowed = copy.copy(configs)
    narrowed.cols = np.where(configs.swap, np.ceil(sizes / tiles / grains) * grains, configs.cols)
    shape = _shape(problem, m=sizes, batch=occupied)
    times = _times(problem, shape, narrowed, gathered)
    if problem.gated:
        times += [0 if fuses_gates(problem, entry.tiling) else cost.gate_time(rows * n) for entry in entries]
    return _banded(entries[times.argmin()])


def reads_weights_once(problem: Problem, config: GemmConfig) -> bool:
    """Whether nearly every group should fit one short strip, and the weights cannot stay in L2 for the next call."""
    fits = _SIZES[-1] * problem.sizes[0] <= problem.b.shape[0] * min(strip_rows(config), _SHORT_STRIP)
    return fits and math.prod(problem.b.shape) * problem.b.itemsize > CACHED_BYTES


def for_sums(problem: Problem, device: Device) -> GemmConfig:
    """`a` is [G, M, T] and `b` [G, N, T]."""
    (rows, _, terms), (count,) = problem.sizes, problem.batch
    if device.arch in architectures.BLACKWELL:
        config = _for_tensor_memory(problem, device, count, rows)
        return replace(config, tiling=replace(config.tiling, swap=False))
    entries, configs = _menu(SUMS, device.sm_count, False)
    depths = np.maximum(1, np.ceil(np.tile(_SIZES * terms / count, len(entries)) / configs.depth)) * configs.depth
    times = _times(problem, _shape(problem, k=depths), configs)
    return _banded(entries[times.argmin()], evict_output=terms < _SHORT_SUM * count)


def _not_overlapped(tiling: Tiling) -> Tiling:
    return replace(tiling, schedule="cooperative") if tiling.schedule == "overlapped" else tiling


@functools.cache
def _menu(tilings: tuple[Tiling, ...], sm_count: int, gathered: bool) -> tuple[list[GemmConfig], Configs]:
    """Gathered rows are never multicast, so blocks gain nothing from having the same ones."""
    entries = [
        GemmConfig(tiling, multicast)
        for tiling in tilings
        for multicast in _MULTICASTS
        if not gathered or multicast[not tiling.swap] == 1
    ]
    return entries, Configs(entries, sm_count, len(_SIZES))


def _shape(problem: Problem, **sizes: Any) -> Shape:
    return replace(cost.shape_of(problem), **sizes)


def _times(problem: Problem, shape: Shape, configs: Configs, gathered: bool = False) -> Array:
    """Each entry's mean over the sizes. Gathering can be slower than all the rest."""
    constants = cost.fused_constants(problem)
    times = microseconds(shape, configs, np.ones_like(configs.rows), constants)
    if gathered:
        rows = np.minimum(shape.m, np.where(configs.swap, configs.cols, configs.rows))
        spans = np.ceil(configs.blocks(shape) / configs.capacity) * rows * shape.k / SPAN
        times = np.maximum(times, constants.launch + constants.latency + spans * _GATHER_TIME)
    return times.reshape(-1, len(_SIZES)).mean(1)


def _banded(config: GemmConfig, *, evict_output: bool = False) -> GemmConfig:
    return replace(config, band=max(1, _BAND_ROWS // strip_rows(config)), evict_output=evict_output)


def _for_tensor_memory(problem: Problem, device: Device, count: int, rows: int) -> GemmConfig:
    """What `count` dense products of `rows` rows would get, without a split."""
    a = problem.a.restride((count, rows, problem.sizes[2]), (0, 0, 1))
    config = rules.for_tensor_memory(replace(problem, a=a), device)
    return GemmConfig(config.tiling, config.multicast)
