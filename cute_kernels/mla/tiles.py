"""Tiles of query rows. A tile is some heads of one group, for one or more tokens; all its rows read the same keys."""

import math
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Int32

from cute_kernels.indexing import Divisor, ceil_div, unravel
from cute_kernels.mla.problem import Problem
from cute_kernels.runtime.arguments import SmallerBox
from primitives import View, tensor_map

ROWS = 64
SPAN = 64
"""The columns of a panel: one TMA box, which is as wide as the 128-byte swizzle."""


@dataclass(frozen=True)
class Place:
    """A query row, or the first row of a tile. `head` counts within the group of `kv_head`."""

    batch: Int32
    kv_head: Int32
    token: Int32
    head: Int32

    @property
    def index(self) -> tuple[Int32, ...]:
        return self.batch, self.kv_head, self.token, self.head

    def coordinates(self, column: Int32 | int) -> tuple[Int32 | int, ...]:
        """Those of the tile's panel at this column, in a map from `Tiles.panels`."""
        return column, *self.index[::-1]


@dataclass(frozen=True)
class Tiles:
    """A tile has `heads` rows for each of `tokens` tokens, `ROWS` at most. `counts` are the tiles along each axis."""

    heads: Divisor
    tokens: Int32
    counts: tuple[Divisor, ...]
    all_tokens: Int32
    all_heads: Int32

    @staticmethod
    def of(problem: Problem) -> "Tiles":
        _, kv_heads, all_tokens, group, _ = problem.q.shape
        heads = min(group, ROWS)
        tokens = 1 if problem.sparse else min(all_tokens, ROWS // heads)
        counts = kv_heads, ceil_div(all_tokens, tokens), ceil_div(group, heads)
        return Tiles(Divisor.of(heads), tokens, tuple(map(Divisor.of, counts)), all_tokens, group)

    @property
    def rows(self) -> Int32:
        return self.tokens * self.heads.value

    @property
    def per_request(self) -> int:
        return math.prod(count.value for count in self.counts)

    def panels(self, view: View) -> Any:
        """A map of a view shaped like `q`, whose box fills the first `rows` rows of a swizzled `ROWS`×`SPAN` panel."""
        map = tensor_map.tiled(view, (SPAN, ROWS, 1, 1, 1), swizzle=128)
        return SmallerBox(map, (SPAN, self.heads.value, self.tokens, 1, 1))

    def corner(self, tile: Int32) -> Place:
        batch, kv_head, down, across = unravel(tile, self.counts)
        return Place(batch, kv_head, down * self.tokens, across * self.heads.value)

    def row(self, corner: Place, row: Int32) -> tuple[Place, Boolean]:
        """A row of a tile, and whether it is a query at all."""
        token, head = self.heads.divmod(row)
        place = Place(corner.batch, corner.kv_head, corner.token + token, corner.head + head)
        return place, (token < self.tokens) & (place.token < self.all_tokens) & (place.head < self.all_heads)
