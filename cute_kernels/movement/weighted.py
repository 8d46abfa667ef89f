"""The gradients of a weighted scatter-add, from the gathered rows of its result's gradient."""

import cutlass
import cutlass.cute as cute

from cute_kernels.movement.index import Index
from cute_kernels.movement.rows import THREADS, Rows, Sweep
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch
from primitives import View, grid, memory


@cute.kernel
def weigh_gradients(rows: Rows, index: Index, products: cute.Pointer, sweep: Sweep) -> None:
    """A warp stores the dot product of a row of `out` and of `src`, and multiplies the row of `out` by its weight."""
    row, lane, inside = sweep.place()
    grid.follow_previous()
    sums = rows.strip(lane).zeros()
    if inside & (index.row(row) < index.limit):
        weight = rows.weight(row, True)
        for place in cutlass.range(lane, rows.lanes, 32, unroll=1):
            strip = rows.strip(place)
            gradient = strip.load_out(row)
            sums += gradient * strip.load_src(row)
            strip.store_out(row, gradient * weight)
    product = cute.arch.warp_reduction_sum(sum(sums[i] for i in range(rows.share)))
    memory.store_if(inside & (lane == 0), products + row, product.to(products.dtype))


def launch(rows: Rows, index: Index, products: View, device: Device) -> Launch:
    sweep, start = Sweep.of(index.length, 32), Address(products, products.itemsize)
    return Launch(
        weigh_gradients, rows, index, start, sweep, grid=sweep.blocks, block=THREADS, dependent=device.sm >= 90
    )
