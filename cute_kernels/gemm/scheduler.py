"""Which tiles a block computes, in which order, and over which slice of K."""

import math
from dataclasses import dataclass
from typing import ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.problem import Problem
from cute_kernels.indexing import Divisor, ceil_div, pick, unravel

# A cluster must lie within one group of SMs, and the groups are uneven: measured on an H100 with 132 SMs.
_CLUSTERS_IN_132_SMS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}


def resident_clusters(sm_count: int, size: int) -> int:
    """About how many clusters of `size` blocks run at once. A wrong guess only costs time."""
    return max(1, _CLUSTERS_IN_132_SMS[size] * sm_count // 132)


@dataclass(frozen=True)
class Work:
    """One tile: its first row and column, its batch index, and its K steps. `slot` numbers a global split's parts.

    The `slices` of a split take every n-th step, so that together they read whole runs of each row at the same time.
    """

    row: Int32
    col: Int32
    batch: tuple[Int32, ...]
    slot: Int32
    first_step: Int32
    steps: Int32
    slices: Int32

    @property
    def is_whole(self) -> Boolean:
        """Whether the sums go to the output, and are no part of a global split."""
        return self.slot < 0

    def step(self, number: Int32) -> Int32:
        """Which step of K is the tile's `number`-th."""
        return self.first_step + number * self.slices


@dataclass(frozen=True)
class Slices:
    """K in `count` slices of `steps` steps. The first `longer` have one more."""

    count: Int32
    steps: Int32
    longer: Int32

    @staticmethod
    def of(steps: int, count: int) -> "Slices":
        return Slices(count, *divmod(steps, count))


@dataclass(frozen=True)
class Scheduler:
    """Deals units, each a tile for every block of a cluster, round-robin to the clusters of a persistent grid.

    A cluster is (multicast rows, multicast columns, K slices) blocks, and the grid is a row of them along x. Within a
    matrix, units go down a band of rows before moving one column on, and every other band runs backwards, so that the
    tiles in flight share their operands in L2.

    A global split evens out the last wave: the `whole_units` before it are left whole, and each of its `split_units`
    becomes one unit for every part.
    """

    tile: tuple[Int32, Int32]
    units: Int32
    clusters: Int32
    height: Divisor
    width: Int32
    cluster_split: Int32
    batch: tuple[Divisor, ...]
    matrix_units: Divisor
    band_units: Divisor
    band: Divisor
    last_band: Divisor
    full_bands: Int32
    columns: Int32
    whole_units: Int32
    split_units: Divisor
    whole: Slices
    split: Slices

    known_ahead: ClassVar[bool] = True
    """Whether the work is known before the previous kernel has ended."""
    shared_bytes: ClassVar[int] = 0
    """The least that a block must have, for a scheduler that keeps something past the stages."""

    @staticmethod
    def of(problem: Problem, config: GemmConfig, sm_count: int) -> "Scheduler":
        tiling, (m, n, _) = config.tiling, problem.sizes
        rows = ceil_div(m, tiling.rows * config.multicast[0])
        columns = ceil_div(n, config.cols * config.multicast[1])
        resident, steps = resident_clusters(sm_count, math.prod(config.multicast)), problem.steps(tiling)
        tiles = whole_units = rows * columns * math.prod(problem.batch)
        if config.global_split > 1:
            wave = resident_clusters(sm_count, math.prod(config.multicast) * config.cluster_split)
            whole_units = (tiles - 1) // wave * wave
        units = whole_units + (tiles - whole_units) * config.global_split
        if units >= 2**30:
            raise ValueError(f"the product has {units} tiles and the limit is 2**30; split the batch")
        band = min(config.band, rows)
        return Scheduler(
            (tiling.rows, config.cols),
            units,
            # A cluster has one inbox for partial sums, so it takes one unit.
            units if config.cluster_split > 1 else min(units, resident),
            Divisor.of(config.multicast[0]),
            config.multicast[1],
            config.cluster_split,
            tuple(map(Divisor.of, problem.batch)),
            Divisor.of(rows * columns),
            Divisor.of(band * columns),
            Divisor.of(band),
            Divisor.of(rows % band or band),
            rows // band,
            columns,
            whole_units,
            Divisor.of(max(1, tiles - whole_units)),
            Slices.of(steps, config.cluster_split),
            Slices.of(steps, config.cluster_split * config.global_split),
        )

    @property
    def multicast(self) -> tuple[Int32, Int32]:
        return self.height.value, self.width

    @property
    def cluster_shape(self) -> tuple[int, int, int]:
        return (*self.multicast, self.cluster_split)

    @property
    def grid(self) -> tuple[int, int, int]:
        return (self.clusters * self.multicast[0], *self.cluster_shape[1:])

    def first_wave(self) -> tuple[int, int]:
        """On the host: how many rows and columns of one matrix's tiles the blocks start on."""
        rows = min(self.matrix_units.value // self.columns, max(self.band.value, self.clusters // self.columns))
        columns = min(self.columns, ceil_div(self.clusters, self.band.value))
        return rows * self.multicast[0], columns * self.multicast[1]

    @property
    def sharers(self) -> Int32:
        """The blocks that work on the same slice of K and so exchange loads."""
        return self.multicast[0] * self.multicast[1]

    def start(self) -> "Scheduler":
        """Every thread calls it after the set-up, and goes on with the result. Another may read its work here."""
        return self

    # The cluster's own index registers cost a slow division each, so these start from the block index.
    def first_unit(self) -> Int32:
        return self.height.divmod(cute.arch.block_idx()[0])[0]

    def position(self) -> tuple[Int32, Int32, Int32]:
        """This block's place in its cluster: down the rows, across the columns, and its slice of K."""
        x, y, z = cute.arch.block_idx()
        return self.height.divmod(x)[1], y, z

    def work(self, unit: Int32, position: tuple[Int32, Int32, Int32] | None = None) -> Work:
        """The tile of `unit` for this block, or for the one at `position` in its cluster."""
        down, across, slice_in_cluster = position or self.position()
        later = unit - self.whole_units
        part, in_last_wave = self.split_units.divmod(cutlass.max(later, 0))
        # The outermost digit is 0 unless the unit is past the last.
        _, *batch, in_matrix = unravel(
            cutlass.min(unit, self.whole_units) + in_last_wave, (*self.batch, self.matrix_units)
        )
        band, in_band = self.band_units.divmod(in_matrix)
        column, row = (
            Int32(cutlass.select_(band < self.full_bands, whole, last))
            for whole, last in zip(self.band.divmod(in_band), self.last_band.divmod(in_band), strict=True)
        )
        column = Int32(cutlass.select_(band & 1 == 1, self.columns - 1 - column, column))
        k_slice = part * self.cluster_split + slice_in_cluster
        slices, steps, longer = map(pick, [later < 0] * 3, vars(self.whole).values(), vars(self.split).values())
        return Work(
            ((band * self.band.value + row) * self.multicast[0] + down) * self.tile[0],
            (column * self.multicast[1] + across) * self.tile[1],
            tuple(batch),
            cutlass.max(later, -1) * self.sharers + across * self.multicast[0] + down,
            k_slice,
            steps + Int32(k_slice < longer),
            slices,
        )
