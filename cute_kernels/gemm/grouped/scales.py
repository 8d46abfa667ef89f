"""Scales for rows that a tile does not take in order. The main loop applies them, as it does block scales."""

import math
from dataclasses import dataclass, replace

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32

from cute_kernels.gemm.scales import Scale
from cute_kernels.movement.index import Index


@dataclass(frozen=True)
class GatheredScale(Scale):
    """Those of the rows that `index` names. A row of zeros takes the first row's."""

    index: Index

    @staticmethod
    def through(scale: Scale, index: Index) -> "GatheredScale":
        return GatheredScale(**vars(replace(scale, blocked=True)), index=index)

    def line(self, row: Int32, batch: tuple[Int32, ...]) -> Int64:
        named = self.index.row(row)
        return Scale.line(self, Int32(cutlass.select_(named < self.index.limit, named, 0)), batch)


@dataclass(frozen=True)
class GatedScale(Scale):
    """Those of tiles that hold `half` columns of gates, and then the values that lie `gates` columns further on."""

    plain: Scale
    gates: Int32
    half: Constexpr[int]

    @staticmethod
    def halved(scale: Scale, gates: int, half: int) -> "GatedScale":
        own = replace(scale, height=math.gcd(scale.height, half), blocked=True)
        return GatedScale(**vars(own), plain=scale, gates=gates, half=half)

    def line(self, row: Int32, batch: tuple[Int32, ...]) -> Int64:
        run = Int32(Uint32(row) // self.half)
        return self.plain.line(row - (run + 1 >> 1) * self.half + (run & 1) * self.gates, batch)
