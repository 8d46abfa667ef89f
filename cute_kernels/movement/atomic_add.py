"""Scatter-add of float32 rows with vector reductions, in no fixed order."""

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, range_constexpr

from cute_kernels.indexing import ceil_div
from cute_kernels.movement.index import Index
from cute_kernels.movement.rows import THREADS, Rows, Sweep
from cute_kernels.runtime.launch import Launch
from primitives import atomic, grid

BATCH = 8


@cute.kernel
def add_atomically(rows: Rows, index: Index, sweep: Sweep, batch: Constexpr[int]) -> None:
    item, column, inside = sweep.place()
    numbers, rows = [item * batch + i for i in range(batch)], rows.column(column)
    grid.follow_previous()
    targets = [index.row(number) for number in numbers]
    terms = rows.terms(numbers, [inside & (number < index.length) for number in numbers])
    # Reductions to one address queue up in L2, so a thread first combines the rows that share a target.
    for i in range_constexpr(batch):
        value, first = terms[i], Boolean(inside & (targets[i] < index.limit))
        for j in range_constexpr(i):
            first &= targets[j] != targets[i]
        for j in range_constexpr(i + 1, batch):
            if targets[j] == targets[i]:
                value += terms[j]
        if first:
            atomic.add(rows.out_at(targets[i]), value)


def launch(rows: Rows, index: Index) -> Launch:
    sweep = Sweep.of(ceil_div(index.length, BATCH), rows.columns)
    return Launch(add_atomically, rows, index, sweep, BATCH, grid=sweep.blocks, block=THREADS, dependent=True)
