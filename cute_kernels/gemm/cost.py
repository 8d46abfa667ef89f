"""Choose a configuration from the shapes alone, with no autotuning."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cute_kernels.gemm import gated, hopper, menus
from cute_kernels.gemm.arithmetic import Arithmetic
from cute_kernels.gemm.config import MAX_CLUSTER, MAX_STAGES, GemmConfig, Tiling
from cute_kernels.gemm.operand import SPAN
from cute_kernels.gemm.problem import Problem, is_row_major, memory_order, tma_can_store
from cute_kernels.gemm.shared_memory import SHARED_BYTES, SharedMemory
from cute_kernels.gemm.timing_model import BAND_ROWS, Array, Configs, Constants, Entry, Shape, microseconds
from cute_kernels.indexing import ceil_div
from cute_kernels.runtime.device import Device
from primitives import View

_MULTICASTS = ((1, 1), (2, 1), (1, 2), (3, 1), (1, 3), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4))
_CLUSTER_SPLITS = (1, 2, 3, 4, 6, 8)
# The waves of blocks that a global split aims to fill.
_AIMS = (0, 0.5, 1, 2, 3)
# With a shorter side, a product waits for memory. A block then prefetches its share of a quarter of its K.
_STREAMING_SIDE = 256
_PREFETCH_DEPTHS, _LEAST_PREFETCH, _MOST_PREFETCH, _MOST_PREFETCH_IN_CLUSTER = (256, 512), 16 << 10, 64 << 10, 40 << 10
# With less K, it costs more to write parts of sectors than to multiply a few more columns.
_LONG_K = 1024
# The microseconds by which a narrowed tile must win, since its kernel takes twice as long to compile.
_NARROWING_MARGIN = 0.3
# The most that block scales add to two stages.
_SCALE_BYTES = 8192
_L2_BYTES, _RESIDENT_BYTES = 32 << 20, 8 << 20
# The microseconds that an SM spends on the activation of 1024 sums, estimated from the instructions.
_RELU_TIME, _ACTIVATION_TIME = 0.008, 0.09
# And on loading their residual, or keeping them.
_DIRECT_TIME = 0.1
# A gate that is not fused: its launch, and the whole GPU's time for the extra traffic of 1024 sums.
_GATE_LAUNCH, _GATE_TIME = 1.5, 0.003
# The spare registers that an epilogue needs for each of these.
_ACTIVATION_REGISTERS, _TALL_REGISTERS, _STRIDED_REGISTERS, _DIRECT_REGISTERS = 48, 64, 64, 80


@functools.cache
def _launches(tiling: Tiling, split: bool) -> list[Entry]:
    def fits(slices: int) -> bool:
        memories = (SharedMemory.of(tiling, size, slices, split * tiling.b_bytes) for size in (2, 4))
        return all(memory.stages_within(SHARED_BYTES - _SCALE_BYTES) >= 2 for memory in memories)

    clusters = itertools.product(_MULTICASTS, list(filter(fits, _CLUSTER_SPLITS if tiling.sums_in_cluster else (1,))))
    return [Entry(tiling, shape, slices) for shape, slices in clusters if math.prod(shape) * slices <= MAX_CLUSTER]


class Menu:
    """Every way to launch some tilings. Each appears with no global split, and with several sizes of one."""

    def __init__(self, tilings: Sequence[Tiling], sm_count: int, split: bool = False, narrows: bool = False) -> None:
        """With `split`, a stage holds both parts of the second operand. With `narrows`, large swapped tiles do."""
        launches = [launch for tiling in tilings for launch in _launches(tiling, split)]
        # A width of 0 stands for none.
        widths = [
            e.tiling.widths if narrows and e.tiling.swap and e.tiling.accumulators > 64 else [0] for e in launches
        ]
        copies = [len(each) * len(_AIMS) for each in widths]
        self.tilings = tuple(tilings)
        self.entries = [launch for launch, count in zip(launches, copies, strict=True) for _ in range(count)]
        self.widths = np.repeat([width for each in widths for width in each], len(_AIMS))
        self.configs = Configs(launches, sm_count, np.array(copies), split)
        self.configs.cols = np.where(self.widths, self.widths, self.configs.cols)
        self.can_gate = np.repeat([gated.suits(e.tiling) and e.cluster_split == 1 for e in launches], copies)
        self.aims = np.resize(_AIMS, len(self.entries))

    def rank(self, shape: Shape, constants: Constants) -> tuple[Array, Array]:
        """Each entry's estimated time, infinite if it does not apply, and its global split."""
        configs = self.configs
        steps = np.ceil(shape.k / configs.depth)
        wanted = self.aims * configs.capacity // configs.waves(shape)[1]
        splits = np.maximum(1, np.minimum(wanted, steps // configs.cluster_split))
        times = microseconds(shape, configs, splits, constants)
        times = times + _NARROWING_MARGIN * (self.widths > 0)
        return np.where(configs.cluster_split <= steps, times, np.inf), splits

    def config(self, index: int, global_split: int, shape: Shape) -> GemmConfig:
        """An entry with the settings that follow from simple rules."""
        entry = GemmConfig(*self.entries[index], width=int(self.widths[index]) or None)
        tiling = entry.tiling
        steps = ceil_div(math.ceil(shape.k), tiling.depth * entry.cluster_split)
        whole_waves, last_blocks = (int(count[index]) for count in self.configs.waves(shape))
        split_waves = math.ceil(last_blocks * global_split / self.configs.capacity[index])
        down, across = (min(16, tiles[index]) for tiles in self.configs.tiles(shape))
        shared_rows = tiling.rows / across + entry.cols / down
        streaming = min(shape.m, shape.n) < _STREAMING_SIDE
        depth = np.clip(streaming * shape.k / (4 * entry.cluster_split), *_PREFETCH_DEPTHS)
        most = _MOST_PREFETCH if entry.multicast == (1, 1) else _MOST_PREFETCH_IN_CLUSTER
        return replace(
            entry,
            global_split=global_split,
            stages=max(2, min(whole_waves * steps + split_waves * ceil_div(steps, global_split), MAX_STAGES)),
            band=max(1, BAND_ROWS // (tiling.rows * entry.multicast[0])),
            prefetch=int(np.clip(2 * depth * shared_rows, _LEAST_PREFETCH, most)),
            evict_output=_overflows_l2(shape) and shape.k < 512,
        )


def _overflows_l2(shape: Shape) -> bool:
    return shape.batch * shape.m * shape.n * shape.out_itemsize > _L2_BYTES


def _suits_whole_rows(config: GemmConfig, shape: Shape) -> bool:
    paired = math.prod(config.multicast) == 2 and not config.tiling.swap
    short = shape.k <= 2 * _LONG_K and 2 * shape.n * shape.k <= _RESIDENT_BYTES
    return paired and short and shape.m >= 2 * BAND_ROWS and _overflows_l2(shape)


def _by_whole_rows(config: GemmConfig) -> GemmConfig:
    """With `b` staying in L2, a wave writes a few whole rows of the output, which is what memory takes fastest."""
    return replace(config, multicast=(2, 1), band=max(1, 256 // config.tiling.rows), evict_output=True)


def shape_of(problem: Problem) -> Shape:
    a, b, out, (m, n, k), arithmetic = problem.a, problem.b, problem.out, problem.sizes, Arithmetic.of(problem)
    return Shape(
        m,
        n,
        k * a.itemsize / 2,
        math.prod(problem.batch),
        is_row_major(a),
        is_row_major(b),
        _alignment(a),
        _alignment(b),
        out.itemsize,
        is_row_major(out),
        not tma_can_store(out),
        _alignment(out),
        a.itemsize == 4,
        arithmetic.promoted,
        arithmetic.split,
        problem.has_block_scales,
    )


def _alignment(view: View) -> int:
    return math.gcd(memory_order(view).strides[-2] * view.itemsize, 128)


@functools.lru_cache(maxsize=256)
def _menu(tilings: tuple[Tiling, ...], sm_count: int, split: bool, narrows: bool) -> Menu:
    return Menu(tilings, sm_count, split, narrows)


def fused_constants(problem: Problem) -> Constants:
    """Fused work counts as a slower store. Ping-pong hides that; the overlapped schedule hides only the rest."""
    plain = Constants()
    time = {None: 0, "relu": _RELU_TIME}.get(problem.activation, _ACTIVATION_TIME)
    time += _DIRECT_TIME * ((problem.residual is not None) + (problem.kept is not None))
    extra = time / (problem.out.itemsize << problem.gated)
    if not extra:
        return plain
    total = plain.store_kilobyte + extra
    exposure = (plain.overlapped_exposure * plain.store_kilobyte + extra) / total
    return replace(plain, store_kilobyte=total, overlapped_exposure=exposure)


def gate_time(sums: float) -> float:
    """What a gate that is not fused adds."""
    return _GATE_LAUNCH + _GATE_TIME * sums / 1024


def narrows(shape: Shape) -> bool:
    """Whether swapped tiles can take a `width`."""
    plain = not (shape.promoted or (shape.float32 and not shape.b_k_major))
    return plain and shape.a_k_major and shape.out_row_major and not shape.out_strided


def grain(shape: Shape, paired: bool = False) -> int:
    """The multiple to which tiles are trimmed. `paired` groups of 8 columns are for gates and for integers."""
    if not shape.b_k_major:
        return SPAN
    return 16 if paired or shape.k < _LONG_K else 8


def _tilings(problem: Problem, shape: Shape) -> tuple[Tiling, ...]:
    if shape.split:
        return menus.SPLIT
    if shape.promoted:
        # A tile that meets many blocks of scales has no registers for their products.
        few = tuple(t for t in menus.PROMOTED if (t.cols <= 128 if t.swap else t.cols % 32 == 0))
        return few if problem.has_block_scales else menus.PROMOTED
    if Arithmetic.of(problem).through_registers or Arithmetic.of(problem.swapped()).through_registers:
        return menus.TRANSPOSING
    n, multiple = problem.sizes[1], grain(shape, problem.gated or problem.a.itemsize == 1)
    return tuple(dict.fromkeys(menus.trimmed(_roomy(t, problem), n, multiple) for t in menus.for_columns(n)))


def _roomy(tiling: Tiling, problem: Problem) -> Tiling:
    """The tiling, or the nearest that leaves the epilogue enough registers."""
    if problem.activation is None and problem.residual is None and problem.scales is None:
        return tiling
    needed = _ACTIVATION_REGISTERS if problem.residual is None and problem.kept is None else _DIRECT_REGISTERS
    needed = needed if tma_can_store(problem.out) else max(needed, _STRIDED_REGISTERS)
    # A heavy activation makes the overlapped and the tallest tiles spill a few registers.
    heavy = not problem.gated and problem.activation not in (None, "relu")
    if tiling.schedule == "overlapped" and (heavy or hopper.spare_registers(tiling, tiling.held_registers) < needed):
        tiling = replace(tiling, schedule="cooperative")
    needed = max(needed, _TALL_REGISTERS) if heavy and tiling.rows == 256 else needed
    while hopper.spare_registers(tiling, tiling.held_registers) < needed and tiling.cols > 128:
        tiling = replace(tiling, cols=tiling.cols - 16)
    return tiling


def choose(problem: Problem, device: Device) -> GemmConfig:
    """The configuration that the timing model expects to be fastest."""
    shape = shape_of(problem)
    menu = _menu(_tilings(problem, shape), device.sm_count, shape.split, narrows(shape))
    times, splits = menu.rank(shape, fused_constants(problem))
    if problem.gated:
        fused = menu.can_gate & (splits == 1) & gated.can_load(problem)
        # An MN-major half tile is loaded in narrower boxes than the model assumes.
        fused &= shape.b_k_major | (menu.configs.cols % 64 == 0)
        times = times + ~fused * gate_time(shape.batch * shape.m * shape.n)
    best = int(times.argmin())
    config = menu.config(best, int(splits[best]), shape)
    return _by_whole_rows(config) if _suits_whole_rows(config, shape) else config
