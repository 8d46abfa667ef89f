"""The checks of a call to `ck.gemm` or `ck.scaled_gemm`, and what calls with the same layouts share."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cute_kernels.gemm import architectures, operand_types, shapes
from cute_kernels.gemm.activation import check_name
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.operand_types import FLOATS, FP8, INT8
from cute_kernels.gemm.plan import Planner
from cute_kernels.gemm.problem import transposed
from cute_kernels.gemm.scales import BLOCK, Scale
from cute_kernels.runtime import checks, plans
from cute_kernels.runtime.device import device_of
from cute_kernels.runtime.launch import Placeholder
from cute_kernels.runtime.sequence import LaunchSequence
from primitives import View


def check(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    config: object,
    scales: Sequence[Tensor] = (),
) -> tuple[tuple[int, ...], torch.dtype]:
    """Refuse what `gemm`, or with `scales` `scaled_gemm`, does not take, and return the result's shape and type."""
    operand_types.check_operands(a, b, (*FP8, *INT8) if scales else (*FLOATS, *FP8, *INT8))
    types = operand_types.result_types(a.dtype, bool(scales))
    if out_dtype not in (None, *types):
        raise TypeError(f"out_dtype is {out_dtype!r}; use one of {types}")
    if out is not None:
        checks.check_tensor("out", out, (out_dtype,) if out_dtype else types)
    dtype = out_dtype or (types[0] if out is None else out.dtype)
    for name, tensor in (("bias", bias), ("residual", residual)):
        if tensor is not None:
            checks.check_tensor(name, tensor, FLOATS)
    for name, value in (("bias", bias), ("residual", residual), ("activation", activation)):
        if value is not None and dtype == torch.int32:
            raise ValueError(f"{name} is given and the result is torch.int32; leave it out, or pass a float out_dtype")
    check_name(activation, gated=True)
    shape = shapes.fused_shape(a, b, bias, activation, out=out, residual=residual)
    if scales:
        _check_scales(a, b, *scales)
    if config is not None and not isinstance(config, GemmConfig):
        raise TypeError(f"config is {config!r}; pass a ck.GemmConfig or None")
    return shape, dtype


def _check_scales(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> None:
    for name, operand, scale, k_dim in (("a", a, scale_a, 1), ("b", b, scale_b, 0)):
        if operand.ndim != 2:
            raise ValueError(f"{name} has shape {tuple(operand.shape)}; with scales, reshape it to a matrix")
        sizes = [scale_sizes(size)[: 2 if dim == k_dim else 3] for dim, size in enumerate(operand.shape)]
        check_scale(name, operand, scale, sizes)


def scale_sizes(size: int) -> tuple[int, ...]:
    """The scales that a dimension can have: one in all, one for each block, and one for each element."""
    return 1, (size + BLOCK - 1) // BLOCK, size


def check_scale(name: str, operand: Tensor, scale: Tensor, sizes: Sequence[Sequence[int]]) -> None:
    """The scale of the operand called `name` has one element, or one of these `sizes` along each dimension."""
    checks.check_tensor(f"scale_{name}", scale, (torch.float32,))
    given = scale.shape if scale.ndim == len(sizes) or scale.numel() != 1 else (1,) * len(sizes)
    if len(given) != len(sizes) or not all(size in allowed for size, allowed in zip(given, sizes, strict=True)):
        choices = " by ".join(" or ".join(dict.fromkeys(map(str, allowed))) for allowed in sizes)
        raise ValueError(
            f"scale_{name} has shape {tuple(scale.shape)} and {name} {tuple(operand.shape)}; "
            f"pass one element, or {'a matrix' if len(sizes) == 2 else 'a tensor'} of {choices}"
        )


def scale_of(view: View, operand: View, transpose: bool) -> Scale:
    rank = len(operand.shape)
    view = view if len(view.shape) == rank else view.restride((1,) * rank, (0,) * rank)
    return Scale.of(transposed(view) if transpose else view, operand.shape[transpose - 2])


class Call:
    """The launches for all calls with the same layouts and options, on `(a, b, out, bias, residual, *scales)`.

    One that `keeps_sums` takes a tensor for them in place of the scales.
    """

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        activation: str | None,
        residual: Tensor | None,
        out: Tensor | None,
        out_dtype: torch.dtype | None,
        config: GemmConfig | None,
        scales: Sequence[Tensor] = (),
        fast_sums: bool = False,
        keeps_sums: bool = False,
    ) -> None:
        shape, dtype = check(a, b, bias, activation, residual, out, out_dtype, config, scales)
        named = dict(zip(("scale_a", "scale_b"), scales, strict=False))
        self._device, self._config = device_of(a=a, b=b, bias=bias, residual=residual, out=out, **named), config
        self._activation, self._precision = activation, operand_types.precision(a.dtype, self._device, fast_sums)
        architectures.check(self._device, config, a.dtype)
        self.allocate = plans.allocator(shape, dtype, a.device)
        self._a, self._b = plans.placeholder_view(a), plans.placeholder_view(b)
        self._out = plans.fresh_view(shape, dtype) if out is None else plans.placeholder_view(out)
        self._bias = None if bias is None else plans.placeholder_view(bias)
        self._residual = None if residual is None else plans.placeholder_view(residual)
        checks.check_writable("out", self._out)
        self._scales = [plans.placeholder_view(scale) for scale in scales]
        self._kept = None
        if keeps_sums:
            sums_shape = shapes.result_shape(a.shape, b.shape)
            self._kept = plans.fresh_view(sums_shape, torch.float32)
            self.allocate_sums = plans.allocator(sums_shape, torch.float32, a.device)
        self._views = (
            self._a,
            self._b,
            self._out,
            self._bias,
            self._residual,
            *self._scales,
            *filter(None, [self._kept]),
        )
        self._spans = [0 if view is None else checks.span(view) for view in self._views]
        self.launches = self._plan(False, False, False)
        self._by_overlap = {(False, False, False): self.launches}

    def _plan(self, copy_a: bool, copy_b: bool, copy_residual: bool) -> LaunchSequence:
        planner = Planner(self._device, self._config, [self._a.source] * copy_a + [self._b.source] * copy_b)
        if 0 not in self._out.shape:
            residual = planner.copied(self._residual) if copy_residual and self._residual else self._residual
            scales = None
            if self._scales and self._a.shape[1]:
                scales = scale_of(self._scales[0], self._a, False), scale_of(self._scales[1], self._b, True)
            for problem in shapes.problems(self._a, self._b, self._out, self._bias, residual, self._kept):
                planner.add(replace(problem, activation=self._activation, scales=scales, precision=self._precision))
        return planner.sequence([Placeholder() if view is None else view.source for view in self._views])

    def launches_into(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        scales: Sequence[Tensor] = (),
    ) -> LaunchSequence:
        """The launches for a caller's `out`: what it may overlap is copied first, but for a residual that it equals."""
        if out.requires_grad:
            checks.refuse_gradients("ck.gemm", out=out)
        start, (a_size, b_size, size, bias_size, residual_size, *scale_sizes) = out.data_ptr(), self._spans
        for name, tensor, span in zip(
            ("bias", "scale_a", "scale_b"), (bias, *scales), (bias_size, *scale_sizes), strict=False
        ):
            if tensor is not None and -span < tensor.data_ptr() - start < size:
                raise ValueError(f"{name} lies within the memory of out, which would overwrite it; pass {name}.clone()")
        clash = False
        if residual is not None and -residual_size < (gap := residual.data_ptr() - start) < size:
            clash = (gap, residual.stride(), residual.dtype) != (0, out.stride(), out.dtype)
        overlap = (-a_size < a.data_ptr() - start < size, -b_size < b.data_ptr() - start < size, clash)
        if overlap not in self._by_overlap:
            self._by_overlap[overlap] = self._plan(*overlap)
        torch.autograd.graph.increment_version(out)
        return self._by_overlap[overlap]
