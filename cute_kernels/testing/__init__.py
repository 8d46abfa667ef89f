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
    float32_precision,
    matmul_reference,
    scaled_reference,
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
    "float32_precision",
    "matmul_reference",
    "random_values",
    "scaled_reference",
    "small_integers",
]
