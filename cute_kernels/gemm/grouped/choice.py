"""Choose a grouped product's configuration from its shapes alone, with no autotuning."""

import functools
import math
from dataclasses import replace

import numpy as np

from cute_kernels.gemm import architectures, cost, gated, rules
from cute_kernels.gemm.arithmetic import Arithmetic
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.grouped.groups import table_bytes
from cute_kernels.gemm.grouped.scheduler import strip_rows
from cute_kernels.gemm.grouped.timing_model import Constants, Menu, Workload
from cute_kernels.gemm.problem import Problem, halves, tma_can_load
from cute_kernels.gemm.scales import BLOCK
from cute_kernels.gemm.shared_memory import SHARED_BYTES, SharedMemory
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

_ROOMY_ROWS = tuple(replace(t, schedule="cooperative") if t.schedule == "overlapped" else t for t in ROWS)
_MULTICASTS = ((1, 1), (2, 1), (1, 2))
_BAND_ROWS = 1536
# Sums with fewer terms are bound by their writes.
_SHORT_SUM = 192
# A step over more rows is so long that what was fetched for the next would be evicted.
_SHORT_STRIP = 128
# Few groups are larger than this many times the mean.
_LARGE_GROUP = 1.4
# The tiles of a choice must suit groups of nearly one size, and groups from none to twice the mean.
_UNEVENNESS = (0.1, 0.6)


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
    (rows, n, k), count = problem.sizes, problem.b.shape[0]
    if device.arch in architectures.BLACKWELL:
        config = _for_tensor_memory(problem, device, count, ceil_div(rows, count))
        return _banded(GemmConfig(replace(config.tiling, schedule="tmem")) if gathered else config)
    options = {"gathered": gathered, "activated": bool(problem.activation), "promoted": Arithmetic.of(problem).waits}
    work = Workload(count, rows, n, k * problem.a.itemsize / 2, problem.out.itemsize >> problem.gated, **options)
    menu = menu_for(work, device.sm_count)
    times = np.mean([menu.microseconds(replace(work, unevenness=each), Constants()) for each in _UNEVENNESS], 0)
    if problem.gated:
        times += [0 if fuses_gates(problem, entry.tiling) else cost.gate_time(rows * n) for entry in menu.entries]
    return menu.entries[int(times.argmin())]


def reads_weights_once(problem: Problem, config: GemmConfig) -> bool:
    """Whether nearly every group should fit one short strip, and the weights cannot stay in L2 for the next call."""
    fits = _LARGE_GROUP * problem.sizes[0] <= problem.b.shape[0] * min(strip_rows(config), _SHORT_STRIP)
    return fits and math.prod(problem.b.shape) * problem.b.itemsize > CACHED_BYTES


def for_sums(problem: Problem, device: Device) -> GemmConfig:
    """`a` is [G, M, T] and `b` [G, N, T]."""
    (rows, cols, terms), (count,) = problem.sizes, problem.batch
    if device.arch in architectures.BLACKWELL:
        config = _for_tensor_memory(problem, device, count, rows)
        return replace(config, tiling=replace(config.tiling, swap=False))
    work = Workload(count, terms, rows, cols, problem.out.itemsize, along_k=True)
    menu = menu_for(work, device.sm_count)
    best = menu.entries[int(menu.microseconds(work, Constants()).argmin())]
    return replace(best, evict_output=terms < _SHORT_SUM * count)


def menu_for(work: Workload, sm_count: int) -> Menu:
    # An overlapped tile leaves no registers for an activation or for gathering.
    crowded = work.activated or work.gathered
    tilings = SUMS if work.along_k else PROMOTED_ROWS if work.promoted else _ROOMY_ROWS if crowded else ROWS
    return _menu(tilings, sm_count, work.gathered, work.promoted, table_bytes(work.count))


@functools.cache
def _menu(tilings: tuple[Tiling, ...], sm_count: int, gathered: bool, promoted: bool, table: int) -> Menu:
    """Gathered rows are never multicast, so blocks gain nothing from having the same ones."""
    entries = [
        _banded(GemmConfig(_beside_table(tiling, table), multicast))
        for tiling in tilings
        for multicast in _MULTICASTS
        if not gathered or multicast[not tiling.swap] == 1
    ]
    return Menu(entries, sm_count, promoted)


def _beside_table(tiling: Tiling, table: int) -> Tiling:
    """A tile a little narrower, if the groups' table would otherwise cost it its fourth stage."""
    if not tiling.swap:
        return tiling
    narrower = replace(tiling, cols=tiling.cols - 16)
    stages, more = (SharedMemory.of(t, 2, 1, 0, table).stages_within(SHARED_BYTES) for t in (tiling, narrower))
    return narrower if stages < 4 <= more else tiling


def _banded(config: GemmConfig) -> GemmConfig:
    return replace(config, band=max(1, _BAND_ROWS // strip_rows(config)))


def _for_tensor_memory(problem: Problem, device: Device, count: int, rows: int) -> GemmConfig:
    """What `count` dense products of `rows` rows would get, without a split."""
    a = problem.a.restride((count, rows, problem.sizes[2]), (0, 0, 1))
    config = rules.for_tensor_memory(replace(problem, a=a), device)
    return GemmConfig(config.tiling, config.multicast)
