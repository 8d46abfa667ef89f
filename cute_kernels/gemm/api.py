"""`ck.gemm`: check the arguments, find or make the plan for their layouts, and run it."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm import shapes
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.plan import Planner
from cute_kernels.gemm.problem import contiguous_strides
from cute_kernels.runtime import checks
from cute_kernels.runtime.device import device_of, simulator
from cute_kernels.runtime.launch import Placeholder
from cute_kernels.runtime.sequence import LaunchSequence
from primitives.view import View, element_type

_INPUT_TYPES = (torch.bfloat16, torch.float16)
_OUTPUT_TYPES = (*_INPUT_TYPES, torch.float32)
_MAX_PLANS = 16384


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """`a @ b + bias`, with the shapes and broadcasting of `torch.matmul`, summed in float32 and rounded once.

    `a` and `b` are both bfloat16 or both float16, in any layout. `bias` is a vector with one element per column of
    the result. The result has `out_dtype` (bfloat16, float16 or float32; by default that of `out`, or else of `a`),
    and is written to `out` if that is given. `config` overrides the cost model. The same call gives the same bits
    every time.
    """
    if _is_compiling():
        return _traced(a, b, bias, out, out_dtype, config)
    # This path is most of the cost of a small product, so it is written out flat.
    try:
        a_at, b_at = a.data_ptr(), b.data_ptr()
        key = (
            a.shape, a.stride(), a.dtype, a.device, a_at & 15, a.is_neg(),
            b.shape, b.stride(), b.dtype, b.device, b_at & 15, b.is_neg(),
            bias is None or _layout(bias), out is None or _layout(out), out_dtype, config, _simulator() and _simulated(),
        )  # fmt: skip
        plan = _plans[key]
    except KeyError:
        plan = _remember(key, _Plan(a, b, bias, out, out_dtype, config))
    except (AttributeError, RuntimeError, TypeError):
        _check(a, b, bias, out, out_dtype, config)
        raise
    if a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad):
        checks.refuse_gradients("ck.gemm", a=a, b=b, bias=bias)
    if out is None:
        out, launches = plan.allocate(), plan.launches
    else:
        launches = plan.launches_into(out, a, b, bias)
    if launches.native is None:
        launches.run(a, b, out, bias)
    else:
        launches.native(*launches.pick((a_at, b_at, out.data_ptr(), bias is None or bias.data_ptr())))
    return out


_is_compiling = torch.compiler.is_compiling
_simulator = simulator.get
_plans: dict[tuple[Any, ...], "_Plan"] = {}


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15, tensor.is_neg()


def _simulated() -> tuple[str, int]:
    active = simulator.get()
    assert active is not None
    return active.arch, active.sm_count


def _remember(key: tuple[Any, ...], plan: "_Plan") -> "_Plan":
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


def _check(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, out_dtype: torch.dtype | None, config: object
) -> tuple[tuple[int, ...], torch.dtype]:
    """Refuse what `gemm` does not take, and return the shape and type of the result."""
    checks.check_tensor("a", a, _INPUT_TYPES)
    checks.check_tensor("b", b, (a.dtype,))
    shape = shapes.result_shape(a.shape, b.shape)
    if out_dtype not in (None, *_OUTPUT_TYPES):
        raise TypeError(f"out_dtype is {out_dtype!r}; use one of {_OUTPUT_TYPES}")
    if bias is not None:
        checks.check_tensor("bias", bias, _OUTPUT_TYPES)
        columns = b.shape[-1] if b.ndim > 1 else 1
        if bias.shape != (columns,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; pass a vector of {columns} elements, one per column")
    if out is not None:
        checks.check_tensor("out", out, _OUTPUT_TYPES if out_dtype is None else (out_dtype,))
        if out.shape != shape:
            raise ValueError(f"out has shape {tuple(out.shape)}; pass a tensor of the result's shape, {shape}")
    if config is not None and not isinstance(config, GemmConfig):
        raise TypeError(f"config is {config!r}; pass a ck.GemmConfig or None")
    return shape, out_dtype or (a.dtype if out is None else out.dtype)


def _placeholder_view(tensor: Tensor) -> View:
    misalignment = tensor.data_ptr() & 15
    return replace(View.of(tensor), address=misalignment, source=Placeholder(misalignment))


class _Plan:
    """What all calls with the same shapes, layouts and options share."""

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out: Tensor | None,
        out_dtype: torch.dtype | None,
        config: GemmConfig | None,
    ) -> None:
        shape, dtype = _check(a, b, bias, out, out_dtype, config)
        self.device, self.config = device_of(a=a, b=b, bias=bias, out=out), config
        if self.device.arch != "sm_90a":
            raise ValueError(f"a is on a GPU of architecture {self.device.arch}; ck.gemm supports sm_90a (Hopper)")
        strides = contiguous_strides(shape)
        self.allocate = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=a.device)
        fresh = View(0, element_type(dtype), shape, strides, Placeholder())
        self.a, self.b = _placeholder_view(a), _placeholder_view(b)
        self.out = fresh if out is None else _placeholder_view(out)
        self.bias = None if bias is None else _placeholder_view(bias)
        checks.check_writable("out", self.out)
        self.spans = [0 if view is None else checks.span(view) for view in (self.out, self.a, self.b, self.bias)]
        self.launches = self._sequence(False, False)
        self.by_overlap = {(False, False): self.launches}

    def _sequence(self, copy_a: bool, copy_b: bool) -> LaunchSequence:
        planner = Planner(self.device, self.config, [self.a.source] * copy_a + [self.b.source] * copy_b)
        if 0 not in self.out.shape:
            for problem in shapes.problems(self.a, self.b, self.out, self.bias):
                planner.add(problem)
        arguments = [Placeholder() if view is None else view.source for view in (self.a, self.b, self.out, self.bias)]
        return LaunchSequence(planner.copies + planner.products, arguments, planner.buffers, self.device)

    def launches_into(self, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> LaunchSequence:
        """The launches for a caller's `out`: an operand whose memory it may overlap is copied first."""
        if out.requires_grad:
            checks.refuse_gradients("ck.gemm", out=out)
        start, (size, a_size, b_size, bias_size) = out.data_ptr(), self.spans
        if bias is not None and -bias_size < bias.data_ptr() - start < size:
            raise ValueError("bias lies within the memory of out, which would overwrite it; pass bias.clone()")
        overlap = (-a_size < a.data_ptr() - start < size, -b_size < b.data_ptr() - start < size)
        if overlap not in self.by_overlap:
            self.by_overlap[overlap] = self._sequence(*overlap)
        torch.autograd.graph.increment_version(out)
        return self.by_overlap[overlap]


def _traced(*args: Any) -> Tensor:
    raise NotImplementedError
