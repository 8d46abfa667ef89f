"""Scales for rows that a tile does not take in order. The main loop applies them, as it does block scales."""

import math
from dataclasses import dataclass, replace

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32

from cute_kernels.gemm.scales import Scale
from cute_kernels.movement.index import Index


@dataclass(frozen=True)
class GatheredScale(Scale):
    """Those of the rows that `index` names. A row of zeros has the line -1, which is not read."""

    index: Index

    @staticmethod
    def through(scale: Scale, index: Index) -> "GatheredScale":
        return GatheredScale(**vars(replace(scale, blocked=True)), index=index)

    def line(self, row: Int32, batch: tuple[Int32, ...]) -> Int64:
        named = self.index.row(row)
        return Int64(cutlass.select_(named < self.index.limit, Scale.line(self, named, batch), Int64(-1)))

    def valid_bytes(self, line: Int64) -> Int32:
        return 4 * Int32(line >= 0)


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
