"""Choose a route and its configuration from the shapes alone.

The GEMM's timing model prices the product, and this adds what a convolution changes: its repacks, the pixels that come
from L2 and not from memory, and each method's own loads. Other GPUs take the route that Hopper would.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cute_kernels.conv.geometry import CHUNK, Convolution
from cute_kernels.conv.im2col import spanned_depth
from cute_kernels.conv.patch_pipeline import Buffers
from cute_kernels.conv.patches import patch_bytes, sides, tiled_pixels
from cute_kernels.conv.route import Method, Route, as_product, routes
from cute_kernels.gemm import architectures, cost
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.operand import SPAN, SPAN_BYTES
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.shapes import MAX_SIZE
from cute_kernels.gemm.timing_model import Array, Configs, Constants, Shape, smooth_max
from cute_kernels.indexing import ceil_div, round_up
from cute_kernels.runtime.device import Device
from primitives import View

# The copiers keep two registers for every twelfth pixel of a tile, so these have at most 128, and none is swapped.
_GATHERED = (
    Tiling(64, 16, 128),
    Tiling(64, 32, 128),
    Tiling(64, 64, 128),
    Tiling(64, 128),
    Tiling(128, 32),
    Tiling(128, 64),
    Tiling(128, 64, schedule="pingpong"),
    Tiling(128, 128, schedule="pingpong"),
)
_LOADED = (
    *_GATHERED,
    Tiling(64, 32, 128, swap=True),
    Tiling(128, 96),
    Tiling(128, 160, schedule="pingpong"),
    Tiling(128, 192, schedule="pingpong", swap=True),
)
_PATCH_TILINGS = tuple(Tiling(64, cols, schedule="pingpong", swap=True) for cols in (256, 224, 192, 128))
_PREFETCH_BYTES, _SECTOR_BYTES = 32 * 1024, 32

# Microseconds, measured on an H100. A repack's launch and each megabyte that it moves; a megabyte of plain traffic.
_REPACK_LAUNCH, _REPACK_MEGABYTE, _FOLD_MEGABYTE, _MEMORY_MEGABYTE = 2.0, 0.42, 0.45, 0.35
# Until the first multiply. One span of a pixel: copied, copied from astride sectors, and filled with zeros by TMA.
_START, _GATHERED_ROW, _SPLIT_SECTOR_ROW, _EMPTY_ROW = 2.5, 0.0033, 0.0042, 0.006
# With patches: the shortest step, and for each pixel of a tile its share of a step and of the epilogue.
_LEAST_STEP, _STEP_PIXEL, _STORED_PIXEL, _ACTIVATED_PIXEL = 0.235, 0.00121, 0.004, 0.009
# A fold may take this many times the bytes of the arguments and the result, and this many more, if it has a rival.
_FOLD_GROWTH, _FOLD_ALLOWANCE = 3, 32 << 20


def choose(conv: Convolution, device: Device) -> Route:
    return estimates(conv, device)[0][1]


def estimates(conv: Convolution, device: Device) -> list[tuple[float, Route]]:
    """The microseconds of each route that can take the convolution, in its best configuration. The best is first."""
    found, limit = [], _FOLD_GROWTH * (_megabytes(conv.x) + _megabytes(conv.out)) + _FOLD_ALLOWANCE / 1e6
    for route, packed in routes(conv, device):
        problem = as_product(packed, route.method)
        if route.method == "patches":
            best = min(_by_patches(packed, device.sm_count), key=lambda each: each[0], default=None)
        else:
            best = _best(packed, problem, route.method, device.sm_count)
        if best is not None:
            configured = replace(route, config=_config(problem, route, best[1], device))
            found.append((_megabytes(packed.x) > limit, best[0] + _repacks(conv, packed, route), configured))
    return [(time, route) for _, time, route in sorted(found, key=lambda each: each[:2])]


def _megabytes(view: View) -> float:
    """With the channels rounded up to a chunk, as they are in a repack."""
    return 1e-6 * math.prod(view.shape[:-1]) * round_up(view.shape[-1], CHUNK) * view.itemsize


def _repacks(conv: Convolution, packed: Convolution, route: Route) -> float:
    time = 0.0
    for old, new in zip(conv.views, packed.views, strict=True):
        if old.source is not new.source:
            rate = _FOLD_MEGABYTE if route.folds and old is conv.x else _REPACK_MEGABYTE
            time += _REPACK_LAUNCH + rate * (min(_megabytes(old), _megabytes(new)) + _megabytes(new))
    return time


def _config(problem: Problem, route: Route, on_hopper: GemmConfig, device: Device) -> GemmConfig | None:
    """A convolution that is a plain product as it stands gets the GEMM's own choice, which has more tilings."""
    if device.arch in architectures.HOPPER and (route.method != "product" or route.folds):
        return on_hopper
    if route.method == "product":
        return None
    config = architectures.choose(problem, device)
    if route.method == "gather":
        return replace(config, tiling=replace(config.tiling, schedule="tmem"), multicast=(1, 1))
    return config


@functools.cache
def _menu(method: str, sm_count: int) -> cost.Menu:
    return cost.Menu(_GATHERED if method == "gather" else _LOADED, sm_count)


def _best(conv: Convolution, problem: Problem, method: Method, sm_count: int) -> tuple[float, GemmConfig]:
    """The time of the product alone, by a method other than "patches"."""
    menu, shape, constants = _menu(method, sm_count), cost.shape_of(problem), cost.fused_constants(problem)
    if method == "product":
        constants = replace(constants, empty_row=_EMPTY_ROW)
    else:
        # The model takes the operands to be read from memory in full, where most taps find their pixels in L2.
        weight, nominal = _megabytes(conv.weight), _megabytes(problem.a)
        read = (min(_megabytes(conv.x), nominal) + weight) / (nominal + weight)
        names = ("dram_megabyte", "miss_megabyte", "l2_miss_megabyte")
        constants = replace(constants, **{name: getattr(constants, name) * read for name in names})
        shape = replace(shape, a_alignment=_alignment(conv.x))
    if method == "im2col":
        shape = replace(shape, b_alignment=_alignment(conv.weight))
        constants = replace(constants, issue_row=constants.issue_row + _fill(conv))
    times, splits = menu.rank(shape, constants)
    if method == "gather":
        times = smooth_max(3, times, _gathering(conv, shape, menu.configs, splits))
    best = int(times.argmin())
    return times[best], menu.config(best, int(splits[best]), shape)


def _gathering(conv: Convolution, shape: Shape, configs: Configs, splits: Array) -> Array:
    """The copiers' time. They cannot share pixels, and are held up by waiting for more than one other block."""
    whole_waves, last_blocks = configs.waves(shape)
    waves = np.stack([whole_waves, np.ceil(last_blocks * splits / configs.capacity)])
    slices = configs.cluster_split * np.stack([np.ones_like(splits), splits])
    spans = np.ceil(shape.k / (configs.depth * slices)) * configs.depth / SPAN
    # With few channels, neighbouring taps fill each other's sectors.
    row = _SPLIT_SECTOR_ROW if shape.a_alignment < _SECTOR_BYTES and 2 * conv.channels > SPAN else _GATHERED_ROW
    # Finding a tile's pixels takes about as long as copying one span of them.
    time = _START + (waves * (spans + 1)).sum(0) * configs.rows * row
    return np.where((configs.across > 1) | (configs.down > 2), np.inf, time)


def _alignment(view: View) -> int:
    return math.gcd(round_up(view.shape[-1], CHUNK) * view.itemsize, SPAN_BYTES)


def _fill(conv: Convolution) -> float:
    """What the zeros after the last channel add to TMA's time for one span of one pixel or filter, on average."""
    return _EMPTY_ROW * (1 - conv.channels / round_up(conv.channels, SPAN))


def _by_patches(conv: Convolution, sm_count: int) -> Iterator[tuple[float, GemmConfig]]:
    """A block's tiles follow each other with no gap, at the pace of the tensor cores, of TMA or of the epilogue."""
    steps, taps = spanned_depth(conv) // SPAN, conv.axes[-1].taps * conv.axes[-2].taps
    traffic = _MEMORY_MEGABYTE * sum(map(_megabytes, conv.views))
    for tiling, sharers in itertools.product(_PATCH_TILINGS, (2, 1)):
        (pixels, filters), buffers = sides(tiling), Buffers.of(conv, tiling)
        if buffers is None or tiled_pixels(conv, pixels) > MAX_SIZE or (buffers.resident and sharers > 1):
            continue
        bands = ceil_div(conv.filters, filters)
        waves = ceil_div(round_up(tiled_pixels(conv, pixels) // pixels, sharers) * bands, sm_count)
        rows = patch_bytes(conv, pixels) / SPAN_BYTES / taps + filters / sharers * (not buffers.resident)
        step = smooth_max(6, max(_LEAST_STEP, pixels * _STEP_PIXEL), rows * (Constants.issue_row + _fill(conv)))
        store = pixels * (_STORED_PIXEL if conv.activation in (None, "relu") else _ACTIVATED_PIXEL)
        time = _START + store + smooth_max(6, waves * max(steps * step, (steps * step + store) / 2), traffic)
        yield time, GemmConfig(tiling, (1, sharers), band=bands, prefetch=_PREFETCH_BYTES)
