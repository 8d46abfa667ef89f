"""Choose the kernels of a scatter-add, from the shapes alone: the indices are never read on the host."""

from cute_kernels.indexing import ceil_div
from cute_kernels.movement import atomic_add, scanned_add, sorted_add
from cute_kernels.movement.index import Index
from cute_kernels.movement.rows import Rows
from cute_kernels.movement.scratch import Scratch
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import View

LEAST = 4


def launches(
    out: View, index: View, src: View, weights: View | None, repeatable: bool, scratch: Scratch, device: Device
) -> list[Launch]:
    if 0 in out.shape or 0 in src.shape:
        return []
    rows, targets = Rows.of(out, src, weights, least=LEAST), Index.of(index, out.shape[0])
    method = choose(rows, targets, src.itemsize, repeatable or device.sm < 90)
    if method == "atomic":
        return atomic_add.launches(Rows.of(out, src, weights, most=4), targets, scratch)
    if method == "scanned":
        return [scanned_add.launch(rows, targets, device)]
    return sorted_add.launches(rows, targets, scratch, device)


def choose(rows: Rows, index: Index, itemsize: int, ordered: bool) -> str:
    elements = index.length * rows.columns * rows.width
    if not ordered and itemsize == 4 and elements < 2e7:
        return "atomic"
    if (
        index.length <= scanned_add.MAX_ROWS
        and index.length * ceil_div(rows.lanes, 32) * scanned_add.warp_count(index.length) < 10000
    ):
        return "scanned"
    return "atomic" if not ordered and elements < 4e6 else "sorted"
