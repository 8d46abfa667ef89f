"""Choose the kernels of a scatter-add."""

import math

from cutlass import Float32

from cute_kernels.movement import atomic_add, scanned_add, sorted_add
from cute_kernels.movement.index import Index
from cute_kernels.movement.move import CACHED_BYTES
from cute_kernels.movement.rows import Rows
from cute_kernels.movement.scratch import Scratch
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import View

# Costs on an H100, as the bytes that its memory moves in the same time.
_SORT_BYTES, _SORT_BYTES_PER_ROW, _CACHED_ATOMIC_BYTE = 45e6, 150, 1.5


def launches(
    out: View, index: View, src: View, weights: View | None, repeatable: bool, scratch: Scratch, device: Device
) -> list[Launch]:
    if 0 in out.shape or 0 in src.shape:
        return []
    rows, targets = Rows.of(out, src, weights), Index.of(index, out.shape[0])
    if out.dtype is Float32 and device.sm >= 90 and not repeatable and _seldom_collide(out, src):
        return [atomic_add.launch(rows, targets)]
    if targets.length <= scanned_add.MAX_ROWS:
        return [scanned_add.launch(rows, targets, device)]
    return sorted_add.launches(rows, targets, scratch, device)


def _seldom_collide(out: View, src: View) -> bool:
    """Whether, for evenly spread indices, the repeated updates of `out` cost less than a sort would."""
    count, row_bytes = src.shape[0], math.prod(src.shape[1:]) * src.itemsize
    touched = -out.shape[0] * math.expm1(-count / out.shape[0]) * row_bytes
    once = count * row_bytes + 2 * touched
    misses = max(0.0, 1 - CACHED_BYTES / touched) * (count * row_bytes - touched)
    atomic = max(once + 2 * misses, _CACHED_ATOMIC_BYTE * count * row_bytes)
    return atomic < once + _SORT_BYTES + _SORT_BYTES_PER_ROW * count
