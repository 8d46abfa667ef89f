"""Decide, once for each set of layouts, which launches compute a grouped product."""

from dataclasses import replace
from functools import partial

from cutlass import Float32

from cute_kernels.gemm import architectures, pointwise, repack
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.global_sum import GlobalSum
from cute_kernels.gemm.grouped import choice
from cute_kernels.gemm.grouped.consumer import GroupConsumer
from cute_kernels.gemm.grouped.groups import table_bytes
from cute_kernels.gemm.grouped.operands import GatheredRows, GroupRows, GroupTerms, weights
from cute_kernels.gemm.grouped.output import GroupOutput
from cute_kernels.gemm.grouped.scales import GatedScale, GatheredScale
from cute_kernels.gemm.grouped.scheduler import GroupScheduler, RowScheduler, SumScheduler
from cute_kernels.gemm.hopper_consumer import Consumer
from cute_kernels.gemm.plan import Planner
from cute_kernels.gemm.problem import Problem
from cute_kernels.indexing import round_up
from cute_kernels.movement import copies
from cute_kernels.movement.index import Index
from cute_kernels.runtime.launch import Placeholder
from primitives import View


class GroupedPlanner(Planner):
    """The first argument of its sequence must be the result, whose address stands in for that of an empty operand."""

    def add_rows(self, problem: Problem, offsets: View, index: View | None) -> None:
        """Groups of rows: `b` is [G, N, K], `out` [T, N], and `a` [T, K] or the matrix whose rows `index` names."""
        rows, (count, n, _), empty = problem.out.shape[0], problem.b.shape, 0 in problem.a.shape
        if count == 0:
            self._add_zeros(problem.out)
            return
        if empty:
            a, b, index = _untouched(problem.a, rows), _untouched(problem.b, count, n), None
            problem = replace(problem, scales=None)
        else:
            a, (b,) = self._in_rows(problem.a), self.loadable(problem.b)
        problem = replace(problem, a=a.restride((rows, a.shape[1]), a.strides), b=b, make_a=GroupRows.of)
        problem = problem if index is None else _gathered(problem, a, index)
        config = self.config or choice.for_rows(problem, self.device, gathered=index is not None)
        problem, swap = self._with_gate(problem, config.tiling), config.tiling.swap
        scheduler = RowScheduler.over(problem, offsets, config, self.device.sm_count, first_step=int(empty))
        problem = replace(
            problem,
            make_b=partial(weights, read_once=choice.reads_weights_once(problem, config)),
            make_output=partial(GroupOutput.of, swap=swap),
            consumer=GroupConsumer if swap else Consumer,
        )
        self._launch(problem.swapped() if swap else problem, config, scheduler)

    def add_sums(self, a: View, b: View, out: View, offsets: View) -> None:
        """Groups along K: `a` is [T, M], `b` [T, N] and `out` [G, M, N]."""

        def batched(x: View) -> View:
            stored = self._in_rows(x) if x.shape[0] else _untouched(x, 1, pitch=round_up(x.shape[1], 8))
            return stored.restride((out.shape[0], x.shape[1], x.shape[0]), (0, 1, stored.strides[0]))

        problem = Problem(batched(a), batched(b), out, make_a=GroupTerms.of, make_b=GroupTerms.of, consumer=Consumer)
        config = self.config or choice.for_sums(problem, self.device)
        if config.tiling.swap:
            raise ValueError(f"config is {config}, and groups along K are never swapped; pass swap=False")
        self._launch(problem, config, SumScheduler.over(problem, offsets, config, self.device.sm_count))

    def _launch(self, problem: Problem, config: GemmConfig, scheduler: GroupScheduler) -> None:
        problem = replace(problem, reserved_bytes=table_bytes(scheduler.groups.count))
        whole = GlobalSum.of(Placeholder(), 1, Float32)
        self.products.insert(0, architectures.launch(problem, config, self.device, scheduler, whole))

    def _add_zeros(self, out: View) -> None:
        a, b = (out.restride((1, size, 0), (0, 1, 1)) for size in out.shape)
        self.add(Problem(a, b, out.restride((1, *out.shape), (0, *out.strides))))

    def _with_gate(self, problem: Problem, tiling: Tiling) -> Problem:
        """If the tiles cannot apply the gate, they give the sums to a later kernel."""
        if not problem.gated:
            return problem
        if not choice.fuses_gates(problem, tiling):
            sums = self.workspace(problem.sizes[:2], Float32)
            self.products.append(pointwise.launch(pointwise.Formula(problem.activation), [sums], problem.out))
            return replace(problem, out=sums, activation=None)
        if problem.scales is None:
            return problem
        halved = GatedScale.halved(problem.scales[1], problem.sizes[1] // 2, tiling.cols // 2)
        return replace(problem, scales=(problem.scales[0], halved))

    def _in_rows(self, view: View) -> View:
        """The matrix, or a copy of it, in contiguous rows on 16-byte boundaries. A box can start at any such row."""
        (rows, length), unit = view.shape, 16 // view.itemsize
        pitch = view.strides[0] if rows > 1 else round_up(length, unit)
        aligned = view.address % 16 == 0 and pitch % unit == 0 and 0 < pitch * view.itemsize < 2**32
        if aligned and (length == 1 or view.strides[1] == 1):
            return view.restride(view.shape, (pitch, 1))
        padded = self.workspace((rows, repack.padded_length(length, view.itemsize)), view.dtype)
        copy = padded.restride(view.shape, padded.strides)
        self.copies += copies.copy(view, copy, self.device)
        return copy


def _gathered(problem: Problem, source: View, index: View) -> Problem:
    rows = Index.of(index, source.shape[0])
    scales = problem.scales
    if scales is not None and scales[0].lines > 1:
        scales = GatheredScale.through(scales[0], rows), scales[1]
    return replace(problem, make_a=partial(GatheredRows.of, source=source, index=rows), scales=scales)


def _untouched(like: View, *outer: int, pitch: int = 16) -> View:
    """An operand in no memory at all, for loads that lie wholly outside it and so give zeros."""
    return View(0, like.dtype, (*outer, pitch), (*[0] * (len(outer) - 1), pitch, 1), Placeholder())
