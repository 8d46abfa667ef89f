"""Choose the kernels of a scatter-add. The indices are never read on the host, so they are taken to be evenly spread.

The estimates are microseconds, fitted to an H100's times on random shapes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cute_kernels.indexing import ceil_div
from cute_kernels.movement import atomic_add, binned_add, bulk_add, scanned_add, sort, sorted_add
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


class Method(NamedTuple):
    microseconds: float
    launches: Callable[[], list[Launch]]


def launches(
    out: View, index: View, src: View, weights: View | None, repeatable: bool, scratch: Scratch, device: Device
) -> list[Launch]:
    if 0 in out.shape or 0 in src.shape:
        return []
    rows, targets = partial(Rows.of, out, src, weights), Index.of(index, out.shape[0])
    methods = _ordered_methods(rows(most_parts=4), targets, scratch, device)
    if not repeatable and device.sm >= 90 and out.itemsize == 4:
        methods |= _float32_methods(rows(most_share=4), targets)
    elif not repeatable and device.sm >= 90:
        methods |= _16_bit_methods(partial(rows, most_share=4), targets, scratch, device)
    return methods[choose(methods)].launches()


def choose(methods: dict[str, Method]) -> str:
    return min(methods, key=lambda name: methods[name].microseconds)


def _ordered_methods(rows: Rows, index: Index, scratch: Scratch, device: Device) -> dict[str, Method]:
    methods = {"sorted": Method(_sorted_time(rows, index), lambda: sorted_add.launches(rows, index, scratch, device))}
    if index.length <= scanned_add.MAX_ROWS:
        methods["scanned"] = Method(_scanned_time(rows, index), lambda: [scanned_add.launch(rows, index, device)])
    return methods


def _float32_methods(rows: Rows, index: Index) -> dict[str, Method]:
    time = _atomic_time(rows, index)
    methods = {"atomic": Method(time, lambda: [atomic_add.launch(rows, index)])}
    if bulk_add.can_add(rows):
        gain = 0.3 if bulk_add.suits(rows, index) else -math.inf
        methods["bulk"] = Method(time - gain, lambda: [bulk_add.launch(rows, index)])
    return methods


def _16_bit_methods(rows_of: Callable[..., Rows], index: Index, scratch: Scratch, device: Device) -> dict[str, Method]:
    rows, long, methods = rows_of(most_parts=2), rows_of(most_parts=4), {}
    elements, pooled = long.lanes * long.share, partial(atomic_add.pooled_launches, rows, index, scratch)
    if binned_add.fits(rows, index, device):
        methods["binned"] = Method(_binned_time(rows, index, device), lambda: [binned_add.launch(rows, index, device)])
    if 4 * index.limit * elements <= MAX_UNITS:
        methods["pooled"] = Method(_pooled_time(rows, index), partial(pooled, owned=False))
    if 4 * index.length * elements <= MAX_UNITS and index.limit <= max(_FEW_OWNERS, index.length * elements):
        methods["owned"] = Method(_owned_time(rows, index), partial(pooled, owned=True))
        methods["sparing"] = Method(
            _sparing_time(long, index), partial(atomic_add.sparing_launches, long, index, scratch)
        )
    return methods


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
    return 1.4 + 0.6 * _memory_time(rows, index) + searching + min(index.length / 40, 3)


def _missed_megabytes(rows: Rows, index: Index) -> float:
    """What the reductions to float32 rows read again because those rows exceed the cache."""
    row_bytes, hit = 4 * rows.columns * rows.width, distinct(index.length, index.limit)
    return max(0, 1 - CACHED_BYTES / (hit * row_bytes)) * (index.length - hit) * row_bytes / _MEGA


def _atomic_time(rows: Rows, index: Index) -> float:
    reductions = index.length * rows.lanes * (1.1 * rows.share + 0.65) / _MEGA
    return 1.5 + _memory_time(rows, index) + reductions + 1.35 * _missed_megabytes(rows, index)


def _pool_time(rows: Rows, slots: int) -> float:
    nbytes = 4 * slots * rows.lanes * rows.share
    return (0.83 * nbytes + 1.5 * max(nbytes - CACHED_BYTES, 0)) / _MEGA


def _pooled_time(rows: Rows, index: Index) -> float:
    reductions = index.length * rows.lanes * (1.6 * rows.share + 1.1) / _MEGA
    start = 3.0 if atomic_add.is_small(rows, index.length) else 3.3
    return start + _pool_time(rows, index.limit) + reductions + 0.8 * _missed_megabytes(rows, index)


def _owned_time(rows: Rows, index: Index) -> float:
    threads = (3.0 + 2.0 * (rows.width == 1)) * index.length * rows.lanes / _MEGA
    crowding = 0.85 * max(0, 4 * index.length * rows.lanes * rows.share / _MEGA - 4)
    return 3.7 + _pool_time(rows, index.length) + crowding + threads + 1.45 * _memory_time(rows, index)


def _sparing_time(rows: Rows, index: Index) -> float:
    shared = distinct(index.length, index.limit) / index.limit
    threads = index.length * (87 + rows.lanes * (2.4 * rows.parts + 12.2 * shared)) / _MEGA
    return 6.3 + 0.84 * (shared + _memory_time(rows, index)) + threads


def _binned_time(rows: Rows, index: Index, device: Device) -> float:
    bins, _ = binned_add.split(rows, index, device)
    terms = (index.length << bins.shift) / min(1 << bins.bits, index.limit)
    listing = 0.12 * index.length / 1000 + 0.07 * math.log2(1 + index.length / index.limit)
    return 2.3 + listing + 1.4 * _memory_time(rows, index) + 0.22 * rows.parts * terms / 1000
