"""Decide, once for each set of shapes and layouts, which launches compute a product."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from cutlass import Float32, Numeric, TFloat32

from cute_kernels.gemm import architectures, gated, global_sum, matrix_vector, narrowing, pointwise, repack, splitting
from cute_kernels.gemm.arithmetic import Arithmetic
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.global_sum import GlobalSum
from cute_kernels.gemm.problem import Problem, distinct, is_row_major, tma_can_load
from cute_kernels.gemm.scheduler import Scheduler
from cute_kernels.gemm.splitting import HIGH, LOW
from cute_kernels.movement import copies
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch, Placeholder
from cute_kernels.runtime.plans import contiguous_strides
from cute_kernels.runtime.sequence import LaunchSequence
from primitives import View


class Planner:
    """Collects the launches for some problems, and the sizes of the temporary buffers that they use.

    All `copies` run before any of the `products`, so an operand that is copied may overlap the output.
    """

    def __init__(self, device: Device, config: GemmConfig | None, must_copy: Collection[Placeholder]) -> None:
        self.device, self.config, self.must_copy = device, config, must_copy
        self.copies: list[Launch] = []
        self.products: list[Launch] = []
        self.buffers: dict[Placeholder, int] = {}

    def add(self, problem: Problem) -> None:
        k = problem.sizes[2]
        if self.config is None and not self.must_copy and (launch := matrix_vector.launch(problem, self.device)):
            self.products.append(launch)
            return
        if k > 0 and problem.a.itemsize < 4:
            a, b = self.loadable(problem.a, problem.b)
            problem = replace(problem, a=a, b=b)
        config = GemmConfig(Tiling(64, 64))
        if k > 0:
            config = _fit_splits(self.config or architectures.choose(problem, self.device), problem)
        if problem.gated and not gated.fuses(problem, config):
            self._add_then_gate(problem, config)
        else:
            self._add_configured(problem, config)

    def _add_then_gate(self, problem: Problem, config: GemmConfig) -> None:
        sums = problem.kept or self.workspace((*problem.batch, *problem.sizes[:2]), Float32)
        self._add_configured(replace(problem, out=sums, activation=None, residual=None, kept=None), config)
        inputs = [sums] if problem.residual is None else [sums, problem.residual]
        self.products.append(pointwise.launch(pointwise.Formula(problem.activation), inputs, problem.out))

    def _add_configured(self, problem: Problem, config: GemmConfig) -> None:
        k = problem.sizes[2]
        problem = problem.swapped() if config.tiling.swap else problem
        if k > 0 and problem.a.itemsize == 4:
            problem = self._with_float_operands(problem, config.tiling)
        config = config if narrowing.can_narrow(problem) else replace(config, width=None)
        scheduler = Scheduler.of(problem, config, self.device.sm_count)
        buffer = Placeholder()
        sums = GlobalSum.of(buffer, config.global_split if k else 0, Arithmetic.of(problem).sum_type)
        if k > 0:
            tiled, dealer = narrowing.narrowed(problem, scheduler) if config.width else (problem, scheduler)
            self.products.append(architectures.launch(tiled, config, self.device, dealer, sums))
        if sums.parts != 1:
            self.products.append(global_sum.launch(problem, config.tiling, scheduler, sums))
        if sums.parts > 1:
            self.buffers[buffer] = GlobalSum.nbytes(scheduler, config.tiling)

    def _with_float_operands(self, problem: Problem, tiling: Tiling) -> Problem:
        """How float32 operands are prepared depends on the kernel, and on which of them is its first."""
        a, b, split = problem.a, problem.b, problem.precision == "split"
        if split and problem.sizes[2] > splitting.MAX_K:
            raise ValueError(
                f"a and b have a K of {problem.sizes[2]}; at full float32 precision, multiply slices of at most "
                f"{splitting.MAX_K} and add the results"
            )
        if split and not tiling.on_wgmma:
            a, b = self._parts(a, (LOW, HIGH, HIGH)), self._parts(b, (HIGH, LOW, HIGH))
            return replace(problem, a=a, b=b, precision="promoted")
        (a,) = self.loadable(a, any_major=tiling.on_wgmma)
        if split:
            return replace(problem, a=a, b=self._parts(b, (HIGH, LOW)))
        (b,) = self.loadable(b)
        # TMA rounds what it loads through a map of this type.
        dtype = Float32 if tiling.schedule == "multistage" else TFloat32
        return replace(problem, a=replace(a, dtype=dtype), b=replace(b, dtype=dtype))

    def _parts(self, view: View, planes: tuple[int, ...]) -> View:
        shape = (*view.shape[:-1], splitting.depth_of(view.shape[-1], planes))
        parts = self._padded(view.restride(shape, view.strides))
        self.copies.append(splitting.launch(distinct(view), parts, planes))
        return parts

    def _padded(self, view: View) -> View:
        buffer = Placeholder()
        copy, self.buffers[buffer] = repack.padded(view, buffer)
        return copy

    def sequence(self, arguments: Sequence[Placeholder]) -> LaunchSequence:
        """Compile the launches, to run on the tensors that stand behind `arguments`."""
        return LaunchSequence(self.copies + self.products, arguments, self.buffers, self.device)

    def workspace(self, shape: tuple[int, ...], dtype: type[Numeric]) -> View:
        view = View(0, dtype, shape, contiguous_strides(shape), Placeholder())
        self.buffers[view.source] = math.prod(shape) * view.itemsize
        return view

    def copied(self, view: View) -> View:
        """A contiguous copy, made before any product."""
        copy = self.workspace(view.shape, view.dtype)
        self.copies.append(pointwise.launch(pointwise.Formula(None), [view], copy))
        return copy

    def loadable(self, *operands: View, any_major: bool = False) -> list[View]:
        """The operands, with each that 16-byte loads cannot read, or that must be copied, replaced by a padded copy.

        The tensor cores transpose only 16-bit operands, so others are copied to be K-major too.
        """
        views, pairs = list(operands), []
        for i, view in enumerate(operands):
            usable = tma_can_load(view) and (any_major or view.itemsize == 2 or is_row_major(view))
            if view.source in self.must_copy or not usable:
                views[i] = self._padded(view)
                if view.itemsize == 2:
                    pairs.append((view, views[i]))
                else:
                    self.copies += copies.copy(distinct(view), distinct(views[i]), self.device)
        if pairs:
            self.copies.append(repack.launch(pairs))
        return views


def _fit_splits(config: GemmConfig, problem: Problem) -> GemmConfig:
    """Lower the splits until every slice of K has a step."""
    steps = problem.steps(config.tiling)
    in_cluster = min(config.cluster_split, steps)
    return replace(config, cluster_split=in_cluster, global_split=min(config.global_split, steps // in_cluster))
