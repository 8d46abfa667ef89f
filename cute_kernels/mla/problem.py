"""The one form that all three kinds of attention take before a kernel is chosen."""

from dataclasses import dataclass

from primitives import View

VALUE_WIDTH = 512
"""A key's first columns, which are also its value."""
KEY_WIDTH = 576
SCALE_GROUP = 128
"""The values of a quantised key that share a scale."""
SCALES_OFFSET, ROPE_OFFSET, QUANTISED_BYTES = 512, 528, 656
"""A quantised key is 512 e4m3 values, 4 float32 scales and 64 bfloat16 values."""
BLOCK = 64
"""The keys that a kernel takes at a time. Work is dealt out in these."""


@dataclass(frozen=True)
class Problem:
    """Each query attends to the keys that `table` names for its request, up to that request's length.

    `q` and `out` are [batch, kv heads, tokens, heads of a group, width], and `lse` and `max_logits` lack the width.
    `cache` is [pages, page size, kv heads, width], of bytes if it is quantised. `table` is [batch, tokens, entries]:
    its entries are slots of the cache if the problem is `sparse`, and otherwise pages, which all tokens share. `q` and
    `cache` have contiguous rows that start on 16 bytes, and `cache` has a page even if `pages` is 0.
    """

    q: View
    cache: View
    pages: int
    table: View
    sparse: bool
    lengths: View | None
    causal: bool
    scale: float
    sink: View | None
    out: View
    lse: View
    max_logits: View | None

    @property
    def quantised(self) -> bool:
        return self.cache.itemsize == 1

    @property
    def capacity(self) -> int:
        """The most keys that a request can have."""
        return self.table.shape[2] * (1 if self.sparse else self.cache.shape[1])
