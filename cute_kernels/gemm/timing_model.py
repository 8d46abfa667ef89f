"""An estimate of the Hopper kernel's time, for many configurations at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cute_kernels.gemm import hopper
from cute_kernels.gemm.config import MAX_CLUSTER, GemmConfig
from cute_kernels.gemm.operand import SPAN
from cute_kernels.gemm.scheduler import resident_clusters

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Constants:
    """Times are in microseconds. tools/fit_gemm_model.py fits the values to measurements."""

    launch: float = 1.4
    cluster_launch: float = 0.1
    crowded_launch: float = 0.2
    mma_cycle: float = 1 / 1750
    mma_slowdown: float = 0.1
    shared_read_cycle: float = 1 / 1750
    step_overhead: float = 0.03
    load_row: float = 2 / 1750
    empty_row: float = 1 / 1750
    straddle: float = 0.3
    l2_megabyte: float = 0.11
    l2_straddle: float = 0.3
    latency: float = 0.8
    multicast_latency: float = 0.2
    step_sharpness: float = 6.0
    dram_megabyte: float = 0.33
    dram_short_rows: float = 0.02
    dram_reread: float = 0.5
    dram_write_megabyte: float = 0.3
    total_sharpness: float = 6.0
    hidden_by_prefetch: float = 0.3
    tile_overhead: float = 0.2
    store_subtile: float = 0.15
    store_kilobyte: float = 0.01
    transposed_store: float = 0.3
    strided_store: float = 0.3
    overlapped_exposure: float = 0.3
    pingpong_exposure: float = 0.1
    exchange: float = 0.15
    exchange_kilobyte: float = 0.03
    exchange_sender: float = 0.02
    reduce: float = 1.5
    reduce_megabyte: float = 0.4
    reduce_part: float = 0.03


@dataclass(frozen=True)
class Shape:
    """What the time depends on. Each field is a number, or an array with one for each configuration.

    `*_k_major` and `*_straddles` (rows that do not start on 128-byte lines) describe the operands.
    """

    m: float
    n: float
    k: float
    batch: float
    a_k_major: bool
    b_k_major: bool
    a_straddles: bool
    b_straddles: bool
    out_itemsize: float
    out_row_major: bool
    out_strided: bool


class Configs:
    """The fields of some configurations, as arrays."""

    def __init__(self, configs: Sequence[GemmConfig], sm_count: int) -> None:
        def column(values: Sequence[float]) -> Array:
            return np.array(values, dtype=np.float64)

        tilings = [config.tiling for config in configs]
        self.rows, self.cols = column([t.rows for t in tilings]), column([t.cols for t in tilings])
        self.depth, self.swap = column([t.depth for t in tilings]), column([t.swap for t in tilings]) > 0
        self.warpgroup_rows = column([t.warpgroup_rows for t in tilings])
        self.overlapped = column([t.schedule == "overlapped" for t in tilings]) > 0
        self.pingpong = column([t.schedule == "pingpong" for t in tilings]) > 0
        self.two_fit = column([hopper.blocks_per_sm(t) == 2 for t in tilings]) > 0
        self.col_width = column([np.gcd(t.cols, SPAN) for t in tilings])
        self.down, self.across = column([c.multicast[0] for c in configs]), column([c.multicast[1] for c in configs])
        self.cluster_split = column([config.cluster_split for config in configs])
        memories = [hopper.SharedMemory.of(config.tiling, 2, config.cluster_split) for config in configs]
        self.stages = column([memory.stages_within(hopper.SHARED_BYTES) for memory in memories])
        self.paired_stages = column([memory.stages_within(hopper.PAIRED_SHARED_BYTES) for memory in memories])
        self.cluster = self.down * self.across * self.cluster_split
        capacity = [0] + [size * resident_clusters(sm_count, size) for size in range(1, MAX_CLUSTER + 1)]
        self.capacity, self.sm_count = column(capacity)[self.cluster.astype(int)], sm_count

    def sides(self, shape: Shape) -> tuple[Array, Array]:
        """The extent of the output along the tiles' rows and columns."""
        return np.where(self.swap, shape.n, shape.m), np.where(self.swap, shape.m, shape.n)

    def blocks(self, shape: Shape) -> Array:
        """The blocks' worth of work before any global split, idle blocks at the edge of a cluster included."""
        height, width = self.sides(shape)
        clusters = np.ceil(height / (self.rows * self.down)) * np.ceil(width / (self.cols * self.across))
        return clusters * self.cluster * shape.batch


def microseconds(shape: Shape, configs: Configs, global_split: Array, c: Constants) -> Array:
    """The estimated time of each configuration with its `global_split`."""
    blocks = configs.blocks(shape) * global_split
    waves, active = np.ceil(blocks / configs.capacity), np.minimum(blocks, configs.capacity)
    steps = np.ceil(shape.k / (configs.depth * configs.cluster_split * global_split))
    split = global_split > 1
    itemsize = np.where(split, 4, shape.out_itemsize)

    multiply = steps * _step(shape, configs, active, c)
    store = _store(shape, configs, itemsize, split, c)
    exposure = np.where(configs.overlapped & (itemsize == 2), c.overlapped_exposure, 1)
    between = np.where(
        configs.pingpong,
        c.pingpong_exposure * store + np.maximum(0, store - multiply),
        c.tile_overhead + exposure * store + (configs.cluster_split > 1) * c.latency,
    )
    busy = waves * multiply + (waves - 1) * between
    out_megabytes = shape.batch * shape.m * shape.n * 1e-6 * itemsize * global_split
    memory = _dram_reads(shape, configs, active, c) + c.dram_write_megabyte * out_megabytes * (1 - 1 / waves)

    # A block that leaves room on its SM lets the next kernel set up beside it.
    roomy = (configs.two_fit & (steps * waves <= configs.paired_stages)) | (2 * blocks <= configs.sm_count)
    start = c.launch + c.cluster_launch * np.log2(configs.cluster) + c.crowded_launch * ~roomy
    reduce = split * (c.reduce + c.reduce_megabyte * out_megabytes + c.reduce_part * global_split)
    return start + _smooth_max(c.total_sharpness, busy, memory) + store + reduce


def _step(shape: Shape, configs: Configs, active: Array, c: Constants) -> Array:
    """One stage: the slowest of the tensor cores, shared memory, TMA, L2, and the latency that the stages hide."""
    rows, cols, depth = configs.rows, configs.cols, configs.depth
    instructions = rows / 64 * depth / 16
    mma = instructions * cols / 2 * c.mma_cycle * (1 + c.mma_slowdown * (active / configs.sm_count) ** 2)
    shared = instructions * (16 + cols / 4) * c.shared_read_cycle + c.step_overhead

    height, width = configs.sides(shape)
    filled = np.minimum(1, shape.k / depth) * depth / SPAN
    real_rows, real_cols = height / np.ceil(height / rows) * filled, width / np.ceil(width / cols) * filled
    straddling = np.where(configs.swap, shape.b_straddles, shape.a_straddles) * real_rows
    straddling_cols = np.where(configs.swap, shape.a_straddles, shape.b_straddles) * real_cols
    narrow = np.where(np.where(configs.swap, shape.a_k_major, shape.b_k_major), 1, SPAN / configs.col_width)
    real = real_rows + real_cols * narrow
    empty = (rows + cols * narrow) * depth / SPAN - real
    tma = c.load_row * (real + c.straddle * (straddling + straddling_cols)) + c.empty_row * empty + c.step_overhead
    lines = (real_rows + c.l2_straddle * straddling) / configs.across
    lines = lines + (real_cols + c.l2_straddle * straddling_cols) / configs.down
    l2 = c.l2_megabyte * 128e-6 * lines * active
    latency = (c.latency + c.multicast_latency * np.log2(configs.down * configs.across)) / (configs.stages - 1)
    return _smooth_max(c.step_sharpness, np.maximum(mma, shared), tma, l2, latency)


def _store(shape: Shape, configs: Configs, itemsize: Array, split: NDArray[np.bool_], c: Constants) -> Array:
    """From a tile's last multiply to its last store."""
    subtiles = configs.warpgroup_rows / 64 * np.ceil(configs.cols * itemsize / 128)
    kilobytes = configs.rows * configs.cols / 1024
    transposed = configs.swap == (split | shape.out_row_major)
    write = c.store_kilobyte * kilobytes * itemsize * (1 + c.transposed_store * transposed) / configs.cluster_split
    strided = c.strided_store * (~split & shape.out_strided) * configs.warpgroup_rows * configs.cols / 4096
    senders = configs.cluster_split - 1
    sent = 4 * kilobytes * senders / configs.cluster_split
    exchange = (senders > 0) * c.exchange + c.exchange_kilobyte * sent + c.exchange_sender * senders * subtiles
    return c.store_subtile * subtiles + write + strided + exchange


def _dram_reads(shape: Shape, configs: Configs, active: Array, c: Constants) -> Array:
    """Each operand once, and again in every wave if the two do not stay in L2."""
    once = shape.batch * (shape.m + shape.n) * shape.k * 2e-6
    tiles_per_wave = active / configs.cluster_split
    per_wave = 2 * np.sqrt(tiles_per_wave * configs.rows * configs.cols)
    every_wave = per_wave * shape.batch * shape.m * shape.n / (tiles_per_wave * configs.rows * configs.cols)
    again = np.maximum(0, every_wave * shape.k * 2e-6 - once) * np.minimum(1, np.minimum(shape.m, shape.n) * shape.k / 2e7)
    rate = c.dram_megabyte * (1 + c.dram_short_rows * SPAN / configs.depth)
    return np.maximum(0, rate * (once + c.dram_reread * again) - c.hidden_by_prefetch)


def _smooth_max(sharpness: float, *times: Array) -> Array:
    """The maximum, plus a little where the others come close to it."""
    return np.power(sum(time**sharpness for time in times), 1 / sharpness)
