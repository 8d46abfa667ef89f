"""An estimate of a grouped product's time on Hopper, for many configurations at once.

The host knows only the mean size of the groups, so the work is averaged over a spread of sizes around it.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.grouped.scheduler import grain
from cute_kernels.gemm.operand import SPAN
from cute_kernels.gemm.timing_model import Array, Configs, smooth_max

# One row for each size: how many standard deviations it is from the mean.
_DEVIATIONS = np.array([[statistics.NormalDist().inv_cdf((i + 0.5) / 16)] for i in range(16)])
_THROTTLED_OPERATIONS = 2e12


@dataclass(frozen=True)
class Constants:
    """Times are in microseconds. tools/tune_grouped.py fits the values to measurements."""

    launch: float = 3.37
    cluster_launch: float = 0.269
    mma_cycle: float = 0.000545
    mma_slowdown: float = 0.0443
    shared_read_cycle: float = 0.000605
    power_row: float = 0.000117
    promote_col: float = 0.00136
    span_latency: float = 0.00408
    receive_row: float = 0.000291
    issue_row: float = 0.000537
    l2_row: float = 0.000777
    gather_row: float = 0.0035
    gather_multicast: float = 0.0261
    latency: float = 1.17
    step_sharpness: float = 3.99
    store_kilobyte: float = 0.0209
    transposed_store: float = 0.826
    activation_kilosum: float = 0.0315
    overlapped_exposure: float = 0.575
    pingpong_exposure: float = 0.694
    last_wave: float = 1.03
    uneven_waves: float = 0.533
    dram_megabyte: float = 0.326
    dram_write_megabyte: float = 0.391
    dram_reread: float = 0.102
    dram_short_rows: float = 0.0484
    transposed_write: float = 0.0657
    dram_sharpness: float = 4.27


@dataclass(frozen=True)
class Workload:
    """`count` groups of `rows` rows in all, whose matrices are `n` × `k`. `k` counts pairs of bytes.

    `along_k`, the groups cut the sum and the matrices are the results. `unevenness` is the standard deviation of a
    group's share over the mean, before the rows are routed at random.
    """

    count: int
    rows: int
    n: int
    k: float
    out_itemsize: int = 2
    along_k: bool = False
    gathered: bool = False
    activated: bool = False
    promoted: bool = False
    unevenness: float = 0.2

    @property
    def sizes(self) -> Array:
        mean = self.rows / self.count
        return np.maximum(0, np.round(mean + _DEVIATIONS * np.sqrt(mean + (self.unevenness * mean) ** 2)))


@dataclass(frozen=True)
class _Tiles:
    """For each size of group and each configuration: its units, their steps, and the sides that a tile has."""

    strips: Array
    units: Array
    steps: Array
    multiplied_cols: Array
    loaded: tuple[Array, Array]


class Menu:
    def __init__(self, entries: Sequence[GemmConfig], sm_count: int, promoted: bool) -> None:
        self.entries, self.configs = entries, Configs(entries, sm_count)
        self.grains = np.array([grain(entry.tiling, promoted) for entry in entries])

    def microseconds(self, work: Workload, c: Constants) -> Array:
        """The estimated time of each entry."""
        configs = self.configs
        tiles = self._tiles_of_sums(work) if work.along_k else self._tiles_of_rows(work)
        clusters, units = configs.capacity / configs.cluster, np.maximum(1, work.count * tiles.units.mean(0))
        multiply = tiles.steps * _step(work, tiles, configs, np.minimum(1, units / clusters), c)
        store = configs.rows * tiles.multiplied_cols / 1024 * _store_kilosum(work, configs, c)
        hidden = np.where(configs.pingpong, c.pingpong_exposure, c.overlapped_exposure)
        exposure = np.where(configs.pingpong | configs.overlapped & (work.out_itemsize == 2), hidden, 1)
        times = np.maximum(multiply + exposure * store, store / (1 + configs.pingpong))

        weights = (tiles.units + 1e-9) / (tiles.units + 1e-9).sum(0)
        mean = (weights * times).sum(0)
        deviation = np.sqrt((weights * (times - mean) ** 2).sum(0))
        waves = np.maximum(1, (units + _DEVIATIONS * np.sqrt(work.count * tiles.units.var(0))) / clusters)
        waves = (waves + c.last_wave * (np.ceil(waves) - waves)).mean(0)
        busiest = waves * mean + c.uneven_waves * np.sqrt(waves) * deviation
        start = c.launch + c.cluster_launch * (configs.cluster > 1) + (weights * (1 - exposure) * store).sum(0)
        return start + smooth_max(c.dram_sharpness, busiest, _dram(work, tiles, configs, c))

    def _tiles_of_rows(self, work: Workload) -> _Tiles:
        configs, sizes = self.configs, work.sizes
        height, width = np.where(configs.swap, (configs.cols, configs.rows), (configs.rows, configs.cols))
        down, across = np.where(configs.swap, (configs.across, configs.down), (configs.down, configs.across))
        strips, columns = np.ceil(sizes / (height * down)), np.ceil(work.n / (width * across))
        own = np.maximum(1, sizes / np.maximum(1, strips * down)), work.n / (columns * across) + 0 * sizes
        dealt = np.maximum(1, np.ceil(sizes / (self.grains * down))) * self.grains / np.maximum(1, strips)
        cols = np.where(configs.swap, dealt, configs.cols)
        loaded = np.where(configs.swap, own[1], own[0]), np.where(configs.swap, *own)
        return _Tiles(strips, strips * columns, np.ceil(work.k / configs.depth), cols, loaded)

    def _tiles_of_sums(self, work: Workload) -> _Tiles:
        configs, steps = self.configs, np.maximum(1, np.ceil(work.sizes / self.configs.depth))
        down, across = np.ceil((work.n / (configs.rows * configs.down), work.k / (configs.cols * configs.across)))
        loaded = work.n / (down * configs.down), work.k / (across * configs.across)
        return _Tiles(np.ones_like(steps), down * across + 0 * steps, steps, configs.cols, loaded)


def _step(work: Workload, tiles: _Tiles, configs: Configs, busy: Array, c: Constants) -> Array:
    """One stage: the slowest of the tensor cores, the loads, and the latency that the stages hide."""
    spans, cols, (a_rows, b_rows) = configs.depth / SPAN, tiles.multiplied_cols, tiles.loaded
    one = smooth_max(8, cols / 2 * c.mma_cycle * (1 + c.mma_slowdown * busy), (16 + cols / 4) * c.shared_read_cycle)
    issued = a_rows / configs.across + b_rows / configs.down
    # Traffic costs power, and so clock once a product has run for long enough.
    heat = min(1, 2 * work.rows * work.n * work.k / _THROTTLED_OPERATIONS)
    mma = spans * (configs.rows / 16 * one + c.power_row * issued * heat)
    pauses = spans * configs.warpgroup_rows / 64 * (c.span_latency + c.promote_col * cols * (1 + configs.swap))
    serial = work.promoted * (mma * configs.warpgroup_rows / configs.rows + pauses)
    loads = spans * (c.receive_row * (a_rows + b_rows) + (c.issue_row + c.l2_row * busy) * issued)
    gather = spans * c.gather_row * np.where(configs.swap, b_rows, a_rows) + c.gather_multicast * (configs.cluster > 1)
    return smooth_max(c.step_sharpness, mma, serial, loads, work.gathered * gather, c.latency / (configs.stages - 1))


def _store_kilosum(work: Workload, configs: Configs, c: Constants) -> Array:
    written = c.store_kilobyte * work.out_itemsize * (1 + c.transposed_store * configs.swap)
    return written + c.activation_kilosum * work.activated


def _dram(work: Workload, tiles: _Tiles, configs: Configs, c: Constants) -> Array:
    matrices, inputs, results = 1e-6 * np.array([work.count * work.n * work.k, work.rows * work.k, work.rows * work.n])
    if work.along_k:
        reads, writes = inputs + results, matrices
    else:
        reads, writes = inputs + matrices * (1 - (1 - 1 / work.count) ** work.rows), results
        reads += c.dram_reread * matrices * (tiles.strips > 1).mean(0)
    read = 2 * reads * c.dram_megabyte * (1 + c.dram_short_rows * SPAN / configs.depth)
    return read + work.out_itemsize * writes * c.dram_write_megabyte * (1 + c.transposed_write * configs.swap)
