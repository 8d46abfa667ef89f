"""How a product is cut up among blocks and warps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from primitives.drawing import Drawable, Picture

Schedule = Literal["cooperative", "overlapped", "pingpong", "multistage", "tmem", "tmem_pair"]
_SCHEDULES = get_args(Schedule)

# The rows, columns and depths that each schedule takes.
_SIZES: dict[str, tuple[Sequence[int], ...]] = {
    **dict.fromkeys(_SCHEDULES[:3], ((64, 128, 192, 256), range(8, 257, 8), (64, 128, 256))),
    "multistage": ((64, 128, 192, 256), (16, 32, 64, 128, 256), (32, 64, 128)),
    "tmem": ((128,), range(16, 257, 16), (64, 128, 256)),
    "tmem_pair": ((128,), range(32, 257, 32), (64, 128, 256)),
}

MAX_STAGES = 32
MAX_CLUSTER = 8


@dataclass(frozen=True)
class Tiling(Drawable):
    """The compile-time part of a configuration: a block's tile and how its warpgroups share the work.

    `rows` and `cols` are the MMA's M and N, and `depth` is the K of one pipeline stage for 16-bit operands;
    other types take as many bytes. With `swap`, rows run along
    the N of the product and columns along its M, which suits a small M since `cols` can be as low as 8.

    Three schedules are Hopper's. In "cooperative" the warpgroups split each tile by rows. "overlapped" does the same,
    but holds a finished tile in registers and stores it during the next tile's multiplies. In "pingpong" two
    warpgroups take whole tiles in turn, so that one stores while the other multiplies.

    "multistage" runs on every GPU, with `cp.async` and `mma.sync`; its warpgroups split each tile by columns.
    "tmem" is Blackwell's, and in "tmem_pair" two blocks multiply their tiles as one of twice the rows.
    """

    rows: int
    cols: int
    depth: int = 64
    schedule: Schedule = "cooperative"
    swap: bool = False

    def __post_init__(self) -> None:
        if self.schedule not in _SCHEDULES:
            raise ValueError(f"schedule is {self.schedule!r}; use one of {_SCHEDULES}")
        for name, sizes in zip(("rows", "cols", "depth"), _SIZES[self.schedule], strict=True):
            if getattr(self, name) not in sizes:
                allowed = f"a multiple of {sizes[0]} up to 256" if isinstance(sizes, range) else f"one of {sizes}"
                raise ValueError(f"{name} is {getattr(self, name)!r}; in the {self.schedule} schedule use {allowed}")
        self.check_registers(self.held_registers)

    def check_registers(self, needed: int) -> None:
        if needed > (limit := self.register_limit):
            raise ValueError(f"{self} keeps {needed} registers a thread and {limit} fit; use a smaller tile")

    @property
    def on_wgmma(self) -> bool:
        return self.schedule in _SCHEDULES[:3]

    @property
    def warpgroups(self) -> int:
        """The warpgroups that hold accumulators, or that drain them from tensor memory."""
        if self.schedule == "multistage":
            return 2 if self.cols >= 128 else 1
        return 2 if self.schedule == "pingpong" or self.rows == 256 else self.rows // 64

    @property
    def warpgroup_rows(self) -> int:
        return self.rows if self.schedule in ("pingpong", "multistage") else self.rows // self.warpgroups

    @property
    def warpgroup_cols(self) -> int:
        return self.cols // self.warpgroups if self.schedule == "multistage" else self.cols

    @property
    def accumulators(self) -> int:
        """Accumulator registers per thread."""
        return self.warpgroup_rows * self.warpgroup_cols // 128

    @property
    def held_registers(self) -> int:
        """The accumulators, and in the overlapped schedule the finished tile too."""
        return self.accumulators * (3 if self.schedule == "overlapped" else 2) // 2

    @property
    def register_limit(self) -> int:
        return 128 if self.warpgroups == 3 or self.schedule == "multistage" else 208

    @property
    def cta_group(self) -> int:
        """The blocks that work on one MMA. Each holds an equal share of the second operand."""
        return 2 if self.schedule == "tmem_pair" else 1

    @property
    def b_bytes(self) -> int:
        """What a block holds of the second operand in a stage."""
        return 2 * self.cols // self.cta_group * self.depth

    @property
    def stage_bytes(self) -> int:
        return 2 * self.rows * self.depth + self.b_bytes

    @property
    def widths(self) -> range:
        """What `GemmConfig.width` may be. Each adds up to a tenth of a second to the compile."""
        return range(max(8, self.cols - 56), self.cols + 1, 8) if self.on_wgmma and self.cols % 16 == 0 else range(0)

    @property
    def sums_in_cluster(self) -> bool:
        """Whether the kernel has the code for `GemmConfig.cluster_split`."""
        return self.schedule == "cooperative" and self.accumulators <= 64

    def draw(self) -> Picture:
        return GemmConfig(self, (self.cta_group, 1)).draw()


@dataclass(frozen=True)
class GemmConfig(Drawable):
    """A full configuration. All but `tiling` is set at launch and needs no compile.

    `multicast` is the shape of a cluster in tiles (along rows, along columns); its blocks share their loads. K is cut
    into `cluster_split` × `global_split` slices, or as many as it has stages: the first are summed through the
    cluster's shared memory, the second by another kernel, and only for the tiles of the last wave. `stages` is lowered
    to what fits. Tiles are visited in bands of `band` clusters along the rows. Each block asks for about `prefetch`
    bytes of its first loads to be brought into L2 while the previous kernel is still running. With `evict_output`, the
    output is the first to leave L2.

    With a `width`, tiles use only that many columns, if the layouts allow. All the widths of a tiling share one kernel.
    """

    tiling: Tiling
    multicast: tuple[int, int] = (1, 1)
    cluster_split: int = 1
    global_split: int = 1
    stages: int = MAX_STAGES
    band: int = 8
    prefetch: int = 0
    evict_output: bool = False
    width: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tiling, Tiling):
            raise TypeError(f"tiling is {self.tiling!r}; pass a ck.Tiling")
        if not isinstance(self.multicast, tuple) or len(self.multicast) != 2 or set(self.multicast) - set(range(1, 9)):
            raise ValueError(f"multicast is {self.multicast!r}; pass a tuple of two numbers, each from 1 to 8")
        for name, low in (("cluster_split", 1), ("global_split", 1), ("stages", 2), ("band", 1), ("prefetch", 0)):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < low:
                raise ValueError(f"{name} is {getattr(self, name)!r}; pass an int of {low} or more")
        if self.multicast[0] * self.multicast[1] * self.cluster_split > MAX_CLUSTER:
            raise ValueError(
                f"multicast {self.multicast} and cluster_split {self.cluster_split} make a cluster of more than "
                f"{MAX_CLUSTER} blocks; lower one of them"
            )
        if self.cluster_split > 1 and not self.tiling.sums_in_cluster:
            raise ValueError(
                f"cluster_split is {self.cluster_split}, which needs a cooperative tile of at most 128 × 128; "
                "use global_split"
            )
        widths = [None, *(self.tiling.widths if self.cluster_split == 1 else ())]
        if self.width not in widths or not isinstance(self.width, int | None):
            raise ValueError(f"width is {self.width!r}; with this tiling and cluster_split, pass one of {widths}")
        if self.tiling.schedule == "multistage" and self.multicast != (1, 1):
            raise ValueError(f"multicast is {self.multicast}, and the multistage schedule has no clusters; pass (1, 1)")
        if self.multicast[0] % self.tiling.cta_group:
            raise ValueError(f"multicast is {self.multicast}; tmem_pair needs whole pairs along the rows, as in (2, 1)")

    @property
    def cols(self) -> int:
        """The columns that a tile uses."""
        return self.width or self.tiling.cols

    def draw(self, *sizes: int, sm_count: int = 132) -> Picture:
        """A cluster's tiles and a block's shared memory; given m, n and k, also the order of the tiles."""
        from cute_kernels.drawing import gemm

        return gemm.draw(self, sizes, sm_count)

    def to_numbers(self) -> list[int]:
        """The form in which a configuration passes through a torch operator."""
        t = self.tiling
        tiling = [t.rows, t.cols, t.depth, _SCHEDULES.index(t.schedule), int(t.swap)]
        launch = [self.cluster_split, self.global_split, self.stages, self.band, self.prefetch, int(self.evict_output)]
        return [*tiling, *self.multicast, *launch, *filter(None, [self.width])]

    @staticmethod
    def from_numbers(numbers: list[int]) -> "GemmConfig":
        rows, cols, depth, schedule, swap, down, across = numbers[:7]
        in_cluster, parts, stages, band, prefetch, evict, *width = numbers[7:]
        tiling = Tiling(rows, cols, depth, _SCHEDULES[schedule], bool(swap))
        return GemmConfig(tiling, (down, across), in_cluster, parts, stages, band, prefetch, bool(evict), *width)
