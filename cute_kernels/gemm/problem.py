"""A product in the form that the kernels take, and the layouts that TMA can address."""

from dataclasses import dataclass, replace
from typing import Literal

from cute_kernels.gemm.activation import GATED
from cute_kernels.gemm.config import Tiling
from cute_kernels.gemm.pieces import MakeOperand, MakeOutput, MakePipeline
from cute_kernels.gemm.scales import Scale
from cute_kernels.indexing import ceil_div
from primitives import View

MAX_BATCH_RANK = 3
Precision = Literal["plain", "promoted", "split"]


def transposed(view: View) -> View:
    rank = len(view.shape)
    return view.permute(*range(rank - 2), rank - 1, rank - 2)


def halves(view: View, dim: int = -1) -> list[View]:
    shape = list(view.shape)
    shape[dim] //= 2
    return [view.restride(tuple(shape), view.strides, i * shape[dim] * view.strides[dim]) for i in range(2)]


def is_row_major(view: View) -> bool:
    """Whether the last dimension, and not the one before it, is the better one to walk along in memory."""
    (rows, cols), (row_stride, col_stride) = view.shape[-2:], view.strides[-2:]
    if cols == 1:
        return rows == 1 or row_stride != 1
    if rows == 1:
        return col_stride == 1 or col_stride * view.itemsize % 16 != 0
    return 0 < col_stride <= row_stride or row_stride == 0


def distinct(view: View) -> View:
    """The view with each broadcast batch dimension shrunk to 1."""
    batch = (size if stride else 1 for size, stride in zip(view.shape[:-2], view.strides, strict=False))
    return view.restride((*batch, *view.shape[-2:]), view.strides)


def memory_order(view: View) -> View:
    """The `distinct` matrices, with their contiguous dimension last."""
    return distinct(view if is_row_major(view) else transposed(view))


def tma_can_load(view: View) -> bool:
    view = memory_order(view)
    outer = [stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size > 1]
    unit = view.strides[-1] == 1 or view.shape[-1] == 1
    return unit and view.address % 16 == 0 and all(stride and stride * view.itemsize % 16 == 0 for stride in outer)


def tma_can_store(view: View) -> bool:
    """TMA clips a store to whole 16-byte units, so the rows must also end on one."""
    return tma_can_load(view) and memory_order(view).shape[-1] * view.itemsize % 16 == 0


def moves_in_runs(view: View, width: int) -> bool:
    """Whether each row is made of aligned runs of `width` neighbouring elements."""
    strides = (stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size > 1)
    steps = (view.shape[-1], view.address // view.itemsize, *strides)
    return view.strides[-1] == 1 and all(step % width == 0 for step in steps)


@dataclass(frozen=True)
class Problem:
    """`out = a @ b.mT + bias` with `a` [*batch, M, K], `b` [*batch, N, K] and `out` [*batch, M, N].

    All three have the same batch shape, of one to three dimensions; broadcasting is a stride of 0. `bias` is a vector
    along the `bias_axis` of `out`. `activation`, a name or a traced function, is applied to the sum, and then
    `residual`, which has the shape of `out`, is added. With a gated activation, `out` has N / 2 columns. `kept`
    [*batch, M, N] gets the float32 sums that the activation is applied to.

    `scales` are those of `a` and `b`. `precision` says whether sums are promoted (see `Arithmetic`), and whether
    float32 operands are split as well.

    The `make` functions supply `pieces` in place of the standard ones, and `consumer` stands for Hopper's `Consumer`.
    With such pieces, `bias` may be a matrix with a row for each value of the first batch index.
    `reserved_bytes` of shared memory are left free past the stages, for a scheduler.
    """

    a: View
    b: View
    out: View
    bias: View | None = None
    bias_axis: Literal["rows", "cols"] = "cols"
    activation: str | None = None
    residual: View | None = None
    make_a: MakeOperand | None = None
    make_b: MakeOperand | None = None
    make_output: MakeOutput | None = None
    consumer: type | None = None
    make_pipeline: MakePipeline | None = None
    scales: tuple[Scale, Scale] | None = None
    precision: Precision = "plain"
    kept: View | None = None
    reserved_bytes: int = 0

    @property
    def batch(self) -> tuple[int, ...]:
        return self.a.shape[:-2]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.a.shape[-2], self.b.shape[-2], self.a.shape[-1]

    @property
    def has_block_scales(self) -> bool:
        return self.scales is not None and (self.scales[0].blocked or self.scales[1].blocked)

    def depth(self, tiling: Tiling) -> int:
        """The elements of K in one stage."""
        return 2 * tiling.depth // self.a.itemsize

    def steps(self, tiling: Tiling) -> int:
        return ceil_div(self.sizes[2], self.depth(tiling))

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    def swapped(self) -> "Problem":
        """The same work stated as `out.mT = b @ a.mT`."""
        axis: Literal["rows", "cols"] = "rows" if self.bias_axis == "cols" else "cols"
        residual, kept = (None if view is None else transposed(view) for view in (self.residual, self.kept))
        scales = None if self.scales is None else self.scales[::-1]
        exchanged = replace(self, a=self.b, b=self.a, make_a=self.make_b, make_b=self.make_a, scales=scales)
        return replace(exchanged, out=transposed(self.out), bias_axis=axis, residual=residual, kept=kept)
