"""The checks of a call to `ck.gemm`, and what calls with the same layouts share."""

from dataclasses import replace

import torch
from torch import Tensor

from cute_kernels.gemm import architectures, shapes
from cute_kernels.gemm.activation import check_name
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.plan import Planner
from cute_kernels.runtime import checks, plans
from cute_kernels.runtime.device import device_of
from cute_kernels.runtime.launch import Placeholder
from cute_kernels.runtime.sequence import LaunchSequence

INPUT_TYPES = (torch.bfloat16, torch.float16)
_OUTPUT_TYPES = (*INPUT_TYPES, torch.float32)


def check(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    config: object,
) -> tuple[tuple[int, ...], torch.dtype]:
    """Refuse what `gemm` does not take, and return the shape and type of the result."""
    checks.check_tensor("a", a, INPUT_TYPES)
    checks.check_tensor("b", b, (a.dtype,))
    if out_dtype not in (None, *_OUTPUT_TYPES):
        raise TypeError(f"out_dtype is {out_dtype!r}; use one of {_OUTPUT_TYPES}")
    for name, tensor in (("bias", bias), ("residual", residual), ("out", out)):
        if tensor is not None:
            checks.check_tensor(name, tensor, (out_dtype,) if name == "out" and out_dtype else _OUTPUT_TYPES)
    check_name(activation, gated=True)
    shape = shapes.fused_shape(a, b, bias, activation, out=out, residual=residual)
    if config is not None and not isinstance(config, GemmConfig):
        raise TypeError(f"config is {config!r}; pass a ck.GemmConfig or None")
    return shape, out_dtype or (a.dtype if out is None else out.dtype)


class Call:
    """The launches for all calls with the same layouts and options. They run on `(a, b, out, bias, residual)`."""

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
    ) -> None:
        shape, dtype = check(a, b, bias, activation, residual, out, out_dtype, config)
        self._device, self._config = device_of(a=a, b=b, bias=bias, residual=residual, out=out), config
        self._activation = activation
        architectures.check(self._device, config)
        self.allocate = plans.allocator(shape, dtype, a.device)
        self._a, self._b = plans.placeholder_view(a), plans.placeholder_view(b)
        self._out = plans.fresh_view(shape, dtype) if out is None else plans.placeholder_view(out)
        self._bias = None if bias is None else plans.placeholder_view(bias)
        self._residual = None if residual is None else plans.placeholder_view(residual)
        checks.check_writable("out", self._out)
        self._views = (self._a, self._b, self._out, self._bias, self._residual)
        self._spans = [0 if view is None else checks.span(view) for view in self._views]
        self.launches = self._plan(False, False, False)
        self._by_overlap = {(False, False, False): self.launches}

    def _plan(self, copy_a: bool, copy_b: bool, copy_residual: bool) -> LaunchSequence:
        planner = Planner(self._device, self._config, [self._a.source] * copy_a + [self._b.source] * copy_b)
        if 0 not in self._out.shape:
            residual = planner.copied(self._residual) if copy_residual and self._residual else self._residual
            for problem in shapes.problems(self._a, self._b, self._out, self._bias, residual):
                planner.add(replace(problem, activation=self._activation))
        return planner.sequence([Placeholder() if view is None else view.source for view in self._views])

    def launches_into(
        self, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> LaunchSequence:
        """The launches for a caller's `out`: what it may overlap is copied first, but for a residual that it equals."""
        if out.requires_grad:
            checks.refuse_gradients("ck.gemm", out=out)
        start, (a_size, b_size, size, bias_size, residual_size) = out.data_ptr(), self._spans
        if bias is not None and -bias_size < bias.data_ptr() - start < size:
            raise ValueError("bias lies within the memory of out, which would overwrite it; pass bias.clone()")
        clash = False
        if residual is not None and -residual_size < (gap := residual.data_ptr() - start) < size:
            clash = (gap, residual.stride(), residual.dtype) != (0, out.stride(), out.dtype)
        overlap = (-a_size < a.data_ptr() - start < size, -b_size < b.data_ptr() - start < size, clash)
        if overlap not in self._by_overlap:
            self._by_overlap[overlap] = self._plan(*overlap)
        torch.autograd.graph.increment_version(out)
        return self._by_overlap[overlap]
