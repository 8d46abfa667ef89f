"""Choose the kernels of a scatter-add. The indices are never read on the host, so they are taken to be evenly spread.

The estimates are microseconds, fitted to an H100's times on random shapes.
"""

import math

from cute_kernels.indexing import ceil_div
from cute_kernels.movement import atomic_add, scanned_add, sort, sorted_add
from cute_kernels.movement.index import Index
from cute_kernels.movement.move import CACHED_BYTES, MAX_UNITS
from cute_kernels.movement.rows import Rows
from cute_kernels.movement.scratch import Scratch
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import View

_MEGA = 1e6
# A pool may need a word for each row of `out`. This many are allowed however small the job is.
_FEW_OWNERS = 2**20


def launches(
    out: View, index: View, src: View, weights: View | None, repeatable: bool, scratch: Scratch, device: Device
) -> list[Launch]:
    if 0 in out.shape or 0 in src.shape:
        return []
    rows, narrow = Rows.of(out, src, weights, most_parts=4), Rows.of(out, src, weights, most_width=4)
    targets = Index.of(index, out.shape[0])
    method = choose(rows, narrow, targets, ordered=repeatable or device.sm < 90)
    if method == "atomic":
        return atomic_add.launches(narrow, targets, scratch)
    if method == "scanned":
        return [scanned_add.launch(rows, targets, device)]
    return sorted_add.launches(rows, targets, scratch, device)


def choose(rows: Rows, narrow: Rows, index: Index, *, ordered: bool) -> str:
    """The quickest method. `narrow` is the same rows as the reductions take them."""
    times = {"sorted": _sorted_time(rows, index)}
    if index.length <= scanned_add.MAX_ROWS:
        times["scanned"] = _scanned_time(rows, index)
    if not ordered:
        times["atomic"] = _atomic_time(narrow, index)
    return min(times, key=times.__getitem__)


def distinct(count: int, rows: int) -> float:
    """How many different rows `count` even draws are expected to hit."""
    return -rows * math.expm1(-count / rows)


def _memory_time(rows: Rows, index: Index) -> float:
    """What it adds to read `src` and to update each named row of `out` once."""
    row_bytes = rows.columns * rows.width * rows.out.view.itemsize
    return 0.26 * (index.length + 2 * distinct(index.length, index.limit)) * row_bytes / _MEGA


def _sorted_time(rows: Rows, index: Index) -> float:
    slots = min(index.length, index.limit)
    sorting = len(sort.shifts(index.limit)) * (5.4 + 57 * index.length / _MEGA)
    threads = (0.4 * index.length * rows.parts + 8.6 * slots) * rows.lanes / _MEGA
    return sorting + _memory_time(rows, index) + threads + 0.23 * min(index.length / slots, math.sqrt(index.length))


def _scanned_time(rows: Rows, index: Index) -> float:
    """With an allowance for a crowded target, which slows this method most."""
    blocks = index.length * ceil_div(rows.lanes, 32)
    searching = blocks * (0.48 + 0.22 * scanned_add.warp_count(index.length)) / 1000
    return 1.4 + 0.6 * _memory_time(rows, index) + searching + min(index.length / 100, 1.2)


def _atomic_time(rows: Rows, index: Index) -> float:
    elements, hit = rows.columns * rows.width, distinct(index.length, index.limit)
    missed_bytes = max(0, 1 - CACHED_BYTES / (4 * hit * elements)) * 4 * (index.length - hit) * elements
    reductions = index.length * (1.1 * elements + 0.65 * rows.lanes)
    time = 1.5 + _memory_time(rows, index) + (reductions + 1.35 * missed_bytes) / _MEGA
    if rows.out.view.itemsize == 4:
        return time
    pool_bytes = 4 * min(index.length, index.limit) * elements
    if pool_bytes > MAX_UNITS or index.limit > max(_FEW_OWNERS, index.length * elements):
        return math.inf
    return time + 2.4 + (1.05 * pool_bytes + 0.57 * max(pool_bytes - CACHED_BYTES, 0)) / _MEGA
