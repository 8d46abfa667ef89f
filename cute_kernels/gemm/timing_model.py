"""An estimate of the Hopper kernel's time, for many configurations at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cute_kernels.gemm import hopper
from cute_kernels.gemm.config import MAX_CLUSTER, GemmConfig, Tiling
from cute_kernels.gemm.operand import SPAN
from cute_kernels.gemm.scheduler import resident_clusters
from cute_kernels.gemm.shared_memory import SHARED_BYTES, SharedMemory

Array = NDArray[np.float64]

_SM_GROUPS = 8
_PARTS_IN_L2_MEGABYTES = 18
BAND_ROWS = 2048
"""The height of a band of tiles, which makes a wave of the largest tiles about square."""


@dataclass(frozen=True)
class Constants:
    """Times are in microseconds. tools/tune_gemm.py fits the values to measurements."""

    launch: float = 1.23
    cluster_launch: float = 0.0449
    crowded_launch: float = 0.256
    dense_launch: float = 0.177
    first_row: float = 0.000649
    ragged_reader: float = 0.00363
    mma_cycle: float = 0.000522
    mma_slowdown: float = 0.175
    shared_read_cycle: float = 0.000613
    step_overhead: float = 0.0459
    issue_row: float = 0.000878
    empty_row: float = 0.0026
    straddle_row: float = 0.000215
    split_sector_row: float = 0.000265
    l2_megabyte: float = 0.169
    l2_straddle: float = 0.0334
    l2_split_sector: float = 0.003
    l2_miss_megabyte: float = 0.00258
    multicast_merging: float = 0.842
    miss_latency: float = 0.0512
    split_wave: float = 2.09
    transposed_write: float = 0.693
    paired_crowding: float = 0.0182
    power_megabyte: float = 0.00112
    strided_exposure: float = 1.64
    miss_megabyte: float = 1.01
    tight_registers: float = 0.589
    ragged_write: float = 0.0836
    latency: float = 1.02
    multicast_latency: float = 0.0182
    step_sharpness: float = 6.21
    dram_megabyte: float = 0.288
    dram_short_rows: float = 0.00209
    dram_many_rows: float = 0.032
    dram_straddle: float = 0.0498
    dram_reread: float = 2.52
    dram_write_megabyte: float = 0.29
    write_split_sector: float = 0.586
    dram_partial_megabyte: float = 0.688
    dram_sharpness: float = 3.13
    tile_overhead: float = 0.0233
    store_subtile: float = 0.000745
    store_kilobyte: float = 0.0177
    store_megabyte: float = 0.139
    transposed_store: float = 0.0926
    strided_store: float = 0.21
    overlapped_exposure: float = 0.578
    pingpong_exposure: float = 0.248
    exchange: float = 0.145
    exchange_kilobyte: float = 0.0312
    exchange_sender: float = 0.0119
    reduce: float = 1.24
    reduce_megabyte: float = 0.327
    reduce_spill: float = 0.432
    reduce_part: float = 0.109
    span_latency: float = 0.0241
    promote_col: float = 0.000468
    fragment_latency: float = 0.0646
    split_latency: float = 0.0888
    scale_factor: float = 0.00905
    waiting_mma: float = 0.818
    shared_pause: float = 1.27
    copy_launch: float = 1.73
    copy_megabyte: float = 0.288


@dataclass(frozen=True)
class Shape:
    """What the time depends on. Each field is a number, or an array with one for each configuration.

    An operand's `alignment` is that of its rows in bytes, up to the 128 of a cache line. `k` counts pairs of
    bytes. A float32 operand is copied first if it must be split, if TMA cannot load it, or if the tensor cores would
    have to transpose it.
    """

    m: float
    n: float
    k: float
    batch: float
    a_k_major: bool
    b_k_major: bool
    a_alignment: float
    b_alignment: float
    out_itemsize: float
    out_row_major: bool
    out_strided: bool
    out_alignment: float
    float32: bool = False
    promoted: bool = False
    split: bool = False
    block_scales: bool = False


class Entry(NamedTuple):
    """What the model reads of a `GemmConfig`, which takes far longer to make."""

    tiling: Tiling
    multicast: tuple[int, int]
    cluster_split: int

    @property
    def cols(self) -> int:
        return self.tiling.cols


class Configs:
    """The fields of some configurations, as arrays in which each has its number of `copies` running."""

    def __init__(
        self, configs: Sequence[GemmConfig | Entry], sm_count: int, copies: Any = 1, split: bool = False
    ) -> None:
        def column(values: Sequence[float]) -> Array:
            return np.array(values, dtype=np.float64).repeat(copies)

        tilings = [config.tiling for config in configs]
        self.rows, self.cols = column([t.rows for t in tilings]), column([config.cols for config in configs])
        self.depth, self.swap = column([t.depth for t in tilings]), column([t.swap for t in tilings]) > 0
        self.warpgroup_rows = column([t.warpgroup_rows for t in tilings])
        self.overlapped = column([t.schedule == "overlapped" for t in tilings]) > 0
        self.pingpong = column([t.schedule == "pingpong" for t in tilings]) > 0
        self.tight = column([t.accumulators > 192 for t in tilings]) > 0
        self.two_fit = column([hopper.blocks_per_sm(t) == 2 for t in tilings]) > 0
        self.col_width = column([np.gcd(t.cols, SPAN) for t in tilings])
        self.down, self.across = column([c.multicast[0] for c in configs]), column([c.multicast[1] for c in configs])
        self.cluster_split = column([config.cluster_split for config in configs])
        memories = [SharedMemory.of(c.tiling, 2, c.cluster_split, split * c.tiling.b_bytes) for c in configs]
        self.stages = column([memory.stages_within(SHARED_BYTES) for memory in memories])
        self.paired_stages = column([memory.stages_within(hopper.PAIRED_SHARED_BYTES) for memory in memories])
        self.cluster = self.down * self.across * self.cluster_split
        capacity = [0] + [size * resident_clusters(sm_count, size) for size in range(1, MAX_CLUSTER + 1)]
        self.capacity, self.sm_count = np.array(capacity, dtype=np.float64)[self.cluster.astype(int)], sm_count

    def oriented(self, of_a: float, of_b: float) -> tuple[NDArray[Any], NDArray[Any]]:
        """A property of the two operands, for the one along the tiles' rows and the one along their columns."""
        return np.where(self.swap, of_b, of_a), np.where(self.swap, of_a, of_b)

    def sides(self, shape: Shape) -> tuple[Array, Array]:
        return self.oriented(shape.m, shape.n)

    def tiles(self, shape: Shape) -> tuple[Array, Array]:
        """The tiles down and across one matrix, idle ones at the edge of a cluster included."""
        height, width = self.sides(shape)
        down, across = np.ceil(height / (self.rows * self.down)), np.ceil(width / (self.cols * self.across))
        return down * self.down, across * self.across

    def blocks(self, shape: Shape) -> Array:
        """The blocks' worth of work before any global split."""
        down, across = self.tiles(shape)
        return down * across * self.cluster_split * shape.batch

    def waves(self, shape: Shape) -> tuple[Array, Array]:
        """The waves before the last, and the blocks of the last, which are those that a global split cuts up."""
        before, last = np.divmod(self.blocks(shape) - 1, self.capacity)
        return before, last + 1


def microseconds(shape: Shape, configs: Configs, global_split: Array, c: Constants) -> Array:
    """The estimated time of each configuration with its `global_split`."""
    blocks, (whole_waves, last_blocks) = configs.blocks(shape), configs.waves(shape)
    split_waves = np.ceil(last_blocks * global_split / configs.capacity) - 1
    # Row 0 is a full wave of whole tiles, row 1 a full wave of the last tiles' parts, and row 2 the very last wave.
    active = np.stack([configs.capacity] * 2 + [last_blocks * global_split - split_waves * configs.capacity])
    parts = np.stack([np.ones_like(global_split), global_split, global_split])
    steps, split = np.ceil(shape.k / (configs.depth * configs.cluster_split * parts)), parts > 1
    itemsize = np.where(split, 4, shape.out_itemsize)
    split_sectors = (shape.out_alignment < 32) | ~configs.swap & (configs.cols * itemsize % 32 > 0)
    write_factor = 1 + c.write_split_sector * (~split & split_sectors)
    write_factor = write_factor + c.transposed_write * (~split & (configs.swap == shape.out_row_major))
    write_factor = write_factor + c.ragged_write * (configs.cols % SPAN != 0)
    out_megabytes = shape.batch * shape.m * shape.n * 1e-6
    written = active / blocks * out_megabytes * itemsize * write_factor
    read = active / (blocks * parts) * _dram_megabytes(shape, configs, np.where(whole_waves, 1, global_split), c)
    streamed_rows = np.where(configs.swap == (shape.n > shape.m), configs.rows, configs.cols)
    rate = c.dram_megabyte * (1 + SPAN / configs.depth * c.dram_short_rows + streamed_rows / 128 * c.dram_many_rows)
    rate = rate * (1 + c.dram_straddle * (np.where(shape.m > shape.n, shape.a_alignment, shape.b_alignment) < 128))

    multiply = steps * _step(shape, configs, active, read / steps, c)
    store = _store(shape, configs, itemsize, split, c)
    exposure = np.where(shape.out_strided, c.strided_exposure, c.overlapped_exposure)
    exposure = np.where(configs.overlapped & (itemsize == 2), exposure, 1)
    between = np.where(
        configs.pingpong,
        (c.pingpong_exposure + c.tight_registers * (configs.tight & shape.out_strided)) * store
        + np.maximum(0, store - multiply),
        c.tile_overhead + exposure * store + (configs.cluster_split > 1) * c.split_wave,
    )
    writes = written * np.where(split, c.dram_partial_megabyte, c.dram_write_megabyte)
    full = smooth_max(c.dram_sharpness, (multiply + between)[:2], (rate * read + writes)[:2])
    waves = whole_waves * full[0] + split_waves * full[1] + smooth_max(c.dram_sharpness, multiply[2], rate * read[2])

    # A block that leaves room on its SM lets the next kernel set up beside it.
    two_fit = configs.two_fit & ~((shape.promoted | _fragments(shape, configs)) & (configs.rows > 64))
    all_steps = whole_waves * steps[0] + (split_waves + 1) * steps[2]
    sparse = 2 * blocks * global_split <= configs.capacity
    roomy = (two_fit & (all_steps <= configs.paired_stages)) | sparse
    start = (
        c.launch + c.cluster_launch * np.log2(configs.cluster) + c.crowded_launch * ~roomy + c.dense_launch * ~sparse
    )
    start = start + _first_stage(shape, configs, c)
    waves = waves * (1 + c.paired_crowding * (roomy & ~sparse))
    end = store[2] + c.store_megabyte * written[2]
    part_megabytes = last_blocks / blocks * out_megabytes * 4 * global_split
    spilled = np.maximum(0, part_megabytes - _PARTS_IN_L2_MEGABYTES)
    reduce = c.reduce + c.reduce_megabyte * part_megabytes + c.reduce_spill * spilled + c.reduce_part * global_split
    return start + waves + end + split[2] * reduce + _copies(shape, configs, c)


def _first_stage(shape: Shape, configs: Configs, c: Constants) -> Array:
    """Nothing hides the first loads. Blocks that read one tile without multicast queue up if its rows are ragged."""
    (height, width), (down, across) = configs.sides(shape), configs.tiles(shape)
    rows = (np.minimum(configs.rows, height) + np.minimum(configs.cols, width)) * configs.depth / SPAN
    readers = np.maximum(across / configs.across, down / configs.down)
    return c.first_row * rows + c.ragged_reader * readers * (-shape.k % SPAN / SPAN)


def _fragments(shape: Shape, configs: Configs) -> NDArray[np.bool_]:
    """Whether the first operand goes through registers."""
    return shape.float32 & (shape.split | ~configs.oriented(shape.a_k_major, shape.b_k_major)[0])


def _copies(shape: Shape, configs: Configs, c: Constants) -> Array | float:
    """The kernels that prepare float32 operands."""
    if not np.any(shape.float32):
        return 0
    megabytes = [2e-6 * shape.batch * side * shape.k for side in configs.sides(shape)]
    rows_copied, cols_copied = (alignment < 16 for alignment in configs.oriented(shape.a_alignment, shape.b_alignment))
    cols_copied |= ~configs.oriented(shape.a_k_major, shape.b_k_major)[1] | shape.split
    rows = rows_copied * (c.copy_launch + c.copy_megabyte * 2 * megabytes[0])
    return shape.float32 * (rows + cols_copied * (c.copy_launch + c.copy_megabyte * (2 + shape.split) * megabytes[1]))


def _step(shape: Shape, configs: Configs, active: Array, missed_megabytes: Array, c: Constants) -> Array:
    """One stage: the slowest of the tensor cores, shared memory, TMA, L2, and the latency that the stages hide."""
    rows, cols, depth = configs.rows, configs.cols, configs.depth
    instructions = rows / 64 * depth / 16 * (1 + 2 * shape.split)
    mma = instructions * cols / 2 * c.mma_cycle * (1 + c.mma_slowdown * (active / configs.sm_count) ** 2)
    fragments = _fragments(shape, configs)
    shared = instructions * (16 / (1 + 2 * shape.split) + cols / 4) * c.shared_read_cycle + c.step_overhead
    # A warpgroup that waits for each span does its own share of the multiplies and these pauses in turn.
    pause = (
        c.span_latency
        + c.promote_col * cols * shape.promoted
        + c.fragment_latency * fragments
        + c.split_latency * shape.split
        + c.scale_factor * shape.block_scales * cols / np.where(configs.swap, 8, np.gcd(cols.astype(int), 128))
    )
    pause = pause * (1 + c.shared_pause * (rows > 64))
    serial = (
        np.maximum(mma, shared) * configs.warpgroup_rows / rows + configs.warpgroup_rows / 64 * depth / SPAN * pause
    )
    mma = np.where(fragments | shape.promoted, smooth_max(c.step_sharpness, c.waiting_mma * mma, serial), mma)

    height, width = configs.sides(shape)
    tiles_down, tiles_across = configs.tiles(shape)
    wave_down = np.minimum(tiles_down, np.maximum(BAND_ROWS / rows, active / configs.cluster_split / tiles_across))
    wave_across = np.clip(active / configs.cluster_split / wave_down, configs.across, tiles_across)
    narrow = np.where(
        np.where(configs.swap, shape.a_k_major, shape.b_k_major) | shape.float32, 1, SPAN / configs.col_width
    )
    alignments = configs.oriented(shape.a_alignment, shape.b_alignment)
    filled = shape.k / np.ceil(shape.k / depth) / SPAN
    padding = depth / SPAN - filled
    tma, l2 = c.step_overhead + 0 * mma, c.l2_miss_megabyte * missed_megabytes
    planes = 1 + shape.split
    for side, extent, tiles, pieces, alignment, multicast, readers in (
        (rows, height, tiles_down, 1, alignments[0], configs.across, wave_across),
        (cols * planes, width * planes, tiles_across, narrow, alignments[1], configs.down, wave_down),
    ):
        real = np.minimum(side, extent) * filled
        straddles, splits = alignment < 128, alignment < 32
        row = c.straddle_row * straddles + c.split_sector_row * splits + c.issue_row * pieces / multicast
        tma += real * row + c.empty_row * np.minimum(side, extent) * padding
        # The SMs of one group merge their requests for the same line, and blocks are dealt to the groups in turn.
        requests, distinct = np.maximum(active / multicast / _SM_GROUPS, 1), active / readers
        unique = np.minimum(1, distinct / requests * (1 - (1 - 1 / np.maximum(distinct, 1)) ** requests))
        merging = np.where(multicast > 1, c.multicast_merging, 1)
        merged = np.where(splits, 1, unique**merging)
        megabytes = 128e-6 * extent / tiles * filled * active / multicast
        # Traffic costs power, and so clock.
        mma = mma + c.power_megabyte * megabytes
        l2 = l2 + c.l2_megabyte * megabytes * merged * (1 + c.l2_straddle * straddles + c.l2_split_sector * splits)
    # One SM can have only so many misses under way.
    tma = smooth_max(2, tma, c.miss_megabyte * missed_megabytes / active)
    missing = np.minimum(1, missed_megabytes / (128e-6 * active * (rows + cols) * depth / SPAN))
    latency = c.latency + c.miss_latency * missing + c.multicast_latency * np.log2(configs.down * configs.across)
    latency = latency / (configs.stages - 1)
    return smooth_max(c.step_sharpness, np.maximum(mma, shared), tma, l2, latency)


def _store(shape: Shape, configs: Configs, itemsize: Array, split: NDArray[np.bool_], c: Constants) -> Array:
    """From a tile's last multiply to its last store."""
    subtiles = configs.warpgroup_rows / 64 * np.ceil(configs.cols * itemsize / 128)
    kilobytes = configs.rows * configs.cols / 1024
    transposed = ~split & (configs.swap == shape.out_row_major)
    write = c.store_kilobyte * kilobytes * itemsize * (1 + c.transposed_store * transposed) / configs.cluster_split
    strided = c.strided_store * (~split & shape.out_strided) * subtiles
    senders = configs.cluster_split - 1
    sent = 4 * kilobytes * senders / configs.cluster_split
    exchange = (senders > 0) * c.exchange + c.exchange_kilobyte * sent + c.exchange_sender * senders * subtiles
    return c.store_subtile * subtiles * ~split + write + strided + exchange


def _dram_megabytes(shape: Shape, configs: Configs, global_split: Array, c: Constants) -> Array:
    """Each operand once, and again in later waves to the extent that the smaller one does not stay in L2."""
    once = shape.batch * (shape.m + shape.n) * shape.k * 2e-6
    wave_side = np.sqrt(configs.capacity / configs.cluster_split * configs.rows * configs.cols)
    in_every_wave = 2 * shape.batch * shape.m * shape.n / wave_side * shape.k * 2e-6
    evicted = np.minimum(1, np.minimum(shape.m, shape.n) * shape.k / global_split / 2e7)
    return once + c.dram_reread * evicted * np.maximum(0, in_every_wave - once)


def smooth_max(sharpness: float, *times: Any) -> Any:
    """The maximum, plus a little where the others come close to it."""
    return np.power(sum(time**sharpness for time in times), 1 / sharpness)
