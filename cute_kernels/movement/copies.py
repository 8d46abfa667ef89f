"""Choose the kernels of a copy and of a gather."""

import math

from cute_kernels.movement import bulk_gather, direct, staged, transpose
from cute_kernels.movement.index import Index
from cute_kernels.movement.move import CACHED_BYTES, MAX_UNITS, Move
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import View

_LONG_RUN_BYTES = 128
# With fewer units than this for each SM, a copy's time is its latency, which is least without shared memory.
FEW_UNITS = 1024


def copy(source: View, target: View, device: Device) -> list[Launch]:
    """The launches that copy between two views of one shape and element size."""
    if 0 in source.shape:
        return []
    return [_copy(piece, device) for piece in Move.of(source, target).widened().pieces()]


def _copy(move: Move, device: Device) -> Launch:
    if move.units < FEW_UNITS * device.sm_count or _reads_in_order(move):
        return direct.launch(move, device)
    return transpose.launch(move, device) or staged.launch(move, device)


def _reads_in_order(move: Move) -> bool:
    """Whether threads that follow the target's order also read long runs, of as much as the source has."""
    axes = [axis for axis in move.axes if axis.source and axis.size > 1]
    run = move.unit
    for written, read in zip(reversed(axes), sorted(axes, key=lambda axis: axis.source), strict=True):
        if written != read:
            return run >= _LONG_RUN_BYTES
        run *= read.size
    return True


def gather(x: View, index: View, target: View, device: Device) -> list[Launch]:
    """The launches that gather rows into a contiguous `target`."""
    if 0 in target.shape:
        return []
    launches, step = [], max(MAX_UNITS // math.prod(target.shape[1:]), 1)
    for first in range(0, target.shape[0], step):
        shape = (min(step, target.shape[0] - first), *target.shape[1:])
        part = target.restride(shape, target.strides, first * target.strides[0])
        move = Move.of(x.restride(shape, x.strides), part, indexed=True).widened()
        rows = Index.of(index.restride(shape[:1], index.strides, first * index.strides[0]), x.shape[0])
        # The copy engine keeps up with memory, but not with L2.
        bulky = min(x.shape[0], shape[0]) * (move.nbytes // shape[0]) > CACHED_BYTES
        launches.append((bulky and bulk_gather.launch(move, device, rows)) or direct.launch(move, device, rows))
    return launches
