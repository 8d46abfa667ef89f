"""Tools for testing kernels: test data, guard bands, references and comparisons.

`cute_kernels.testing.strategies` adds hypothesis strategies, and `cute_kernels.testing.fixtures` is a pytest plugin.
"""

from cute_kernels.testing.backend import Backend
from cute_kernels.testing.compare import (
    Reference,
    activated_reference,
    assert_close,
    assert_equal,
    chained_reference,
    matmul_reference,
)
from cute_kernels.testing.data import Guarded, Layout, random_values, small_integers

__all__ = [
    "Backend",
    "Guarded",
    "Layout",
    "Reference",
    "activated_reference",
    "assert_close",
    "assert_equal",
    "chained_reference",
    "matmul_reference",
    "random_values",
    "small_integers",
]
