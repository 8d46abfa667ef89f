"""Panels in shared memory: `ROWS` rows of queries, keys or weights by `SPAN` columns, under the 128-byte swizzle."""

import cutlass.cute as cute
from cutlass import Int32, Numeric

from cute_kernels.mla.problem import BLOCK, VALUE_WIDTH
from cute_kernels.mla.tiles import ROWS, SPAN
from primitives import layouts, smem

ROW_BYTES = 2 * SPAN
PANEL_BYTES = ROWS * ROW_BYTES
ROPE = VALUE_WIDTH // SPAN
"""The panel of a key's columns that are no part of its value."""


def swizzled(panel: cute.Pointer, row: Int32, unit: Int32 | int) -> cute.Pointer:
    """One of the eight 16-byte units of a panel's row."""
    return smem.element(panel, 8 * row + (unit ^ (row & 7)), layouts.CHUNK)


def vector(unit: cute.Pointer, dtype: type[Numeric] = Int32) -> cute.Tensor:
    """The elements of a unit."""
    return smem.tensor(unit, dtype, (8 * layouts.CHUNK // dtype.width,), (1,))


def by_rows(start: cute.Pointer, dtype: type[Numeric], count: int = 1, rows: int = ROWS) -> cute.Tensor:
    """`count` panels of `rows` rows, as an operand that is summed along its rows."""
    return smem.tensor(start, dtype, (rows, (SPAN, count)), (SPAN, (1, rows * SPAN)), ROW_BYTES)


def by_columns(start: cute.Pointer, dtype: type[Numeric], count: int) -> cute.Tensor:
    """`count` panels of values, as an operand that is summed over the keys."""
    return smem.tensor(start, dtype, ((SPAN, count), BLOCK), ((1, BLOCK * SPAN), SPAN), ROW_BYTES)


def part(fragment: cute.Tensor, first: int, count: int) -> cute.Tensor:
    """Some of the elements of a fragment in registers."""
    return cute.make_tensor(fragment.iterator + first, cute.make_layout(count))
