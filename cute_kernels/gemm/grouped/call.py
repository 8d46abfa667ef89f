"""The checks of a call to `ck.grouped_gemm`, and running it through the plan for its layouts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.gemm import architectures, operand_types
from cute_kernels.gemm.activation import GATED, check_name
from cute_kernels.gemm.call import check_scale, scale_of, scale_sizes
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.grouped.groups import MAX_GROUPS
from cute_kernels.gemm.grouped.output import MAX_ROWS
from cute_kernels.gemm.grouped.plan import GroupedPlanner
from cute_kernels.gemm.operand_types import FLOATS, FP8, HALVES
from cute_kernels.gemm.problem import Problem, transposed
from cute_kernels.runtime import checks, plans
from cute_kernels.runtime.device import Device, device_of
from cute_kernels.runtime.launch import Placeholder

_INDEX_TYPES = (torch.int32, torch.int64)


class Operands(NamedTuple):
    """The tensors of a call, in the order in which the operators take them."""

    a: Tensor
    b: Tensor
    offsets: Tensor
    index: Tensor | None = None  # type: ignore[assignment]
    bias: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None


def check(x: Operands, activation: str | None, out_dtype: torch.dtype | None) -> tuple[tuple[int, ...], torch.dtype]:
    """Refuse what `grouped_gemm` does not take, and return the shape and type of the result."""
    scaled = x.scale_a is not None or x.scale_b is not None
    if not scaled and getattr(x.a, "dtype", None) in FP8:
        raise TypeError(f"a has dtype {x.a.dtype} and no scales; pass scale_a and scale_b")
    operand_types.check_operands(x.a, x.b, FP8 if scaled else HALVES)
    if out_dtype not in (None, *FLOATS):
        raise TypeError(f"out_dtype is {out_dtype!r}; use one of {FLOATS}")
    dtype = out_dtype or (torch.bfloat16 if scaled else x.a.dtype)
    check_name(activation, gated=True)
    _check_vector("offsets", x.offsets)
    if x.a.ndim != 2 or x.b.ndim not in (2, 3) or x.a.shape[1] != x.b.shape[-2]:
        raise ValueError(
            f"a has shape {tuple(x.a.shape)} and b {tuple(x.b.shape)}; pass [T, K] and [G, K, N] for groups of rows, "
            "or [M, T] and [T, N] for groups along the sum"
        )
    if x.b.ndim == 3:
        return _rows_shape(x, activation), dtype
    for name, value in (*zip(x._fields[3:], x[3:], strict=True), ("activation", activation)):
        if value is not None:
            raise ValueError(f"{name} is given and b is a matrix; groups along the sum take none, so leave it out")
    return (x.offsets.shape[0], x.a.shape[0], x.b.shape[1]), dtype


def _check_vector(name: str, tensor: Tensor) -> None:
    checks.check_tensor(name, tensor, _INDEX_TYPES)
    if tensor.ndim != 1:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; pass a vector")


def _rows_shape(x: Operands, activation: str | None) -> tuple[int, int]:
    count, k, n = x.b.shape
    if x.offsets.shape[0] != count:
        raise ValueError(
            f"offsets has {x.offsets.shape[0]} elements and b has {count} groups; pass the row at which each group "
            "ends, with no leading 0"
        )
    if x.index is not None:
        _check_vector("index", x.index)
    if x.bias is not None:
        checks.check_tensor("bias", x.bias, FLOATS)
        if x.bias.shape != (count, n):
            raise ValueError(f"bias has shape {tuple(x.bias.shape)}; pass a row for each group, {(count, n)}")
    if x.a.dtype in FP8:
        check_scale("a", x.a, x.scale_a, [(1, x.a.shape[0]), scale_sizes(k)[:2]])  # type: ignore[arg-type]
        check_scale("b", x.b, x.scale_b, [(1, count), scale_sizes(k)[:2], scale_sizes(n)])  # type: ignore[arg-type]
    if activation in GATED and n % 2:
        raise ValueError(f"b has shape {tuple(x.b.shape)}; for {activation!r}, give it an even number of columns")
    return (x.a if x.index is None else x.index).shape[0], n // 2 if activation in GATED else n


def check_config(config: object) -> None:
    if config is None:
        return
    if not isinstance(config, GemmConfig):
        raise TypeError(f"config is {config!r}; pass a ck.GemmConfig or None")
    if config.tiling.schedule == "multistage" or config.cluster_split * config.global_split > 1 or config.width:
        raise ValueError(f"config is {config}; ck.grouped_gemm needs a schedule with TMA, no split of K and no width")


def _check_limits(x: Operands, device: Device) -> None:
    if device.arch not in (archs := (*architectures.HOPPER, *architectures.BLACKWELL)):
        raise ValueError(
            f"a is on a GPU of architecture {device.arch}, and ck.grouped_gemm needs one of {archs}; "
            "move it to such a GPU, or call ck.gemm for each group"
        )
    if len(x.offsets) > MAX_GROUPS:
        raise ValueError(f"offsets has {len(x.offsets)} groups; make several calls of at most {MAX_GROUPS}")
    for name, tensor in (("a", x.a), ("b", x.b), ("index", x.index)):
        if tensor is not None and max(tensor.shape) > MAX_ROWS:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; keep every size within {MAX_ROWS}")


class Call:
    """The launches for all calls with the same layouts and options. They run on the result and the `Operands`."""

    def __init__(
        self, x: Operands, activation: str | None, out_dtype: torch.dtype | None, config: GemmConfig | None
    ) -> None:
        shape, dtype = check(x, activation, out_dtype)
        check_config(config)
        device = device_of(**x._asdict())
        _check_limits(x, device)
        architectures.check(device, config, x.a.dtype)
        self.allocate, out = plans.allocator(shape, dtype, x.a.device), plans.fresh_view(shape, dtype)
        views: list[Any] = [None if tensor is None else plans.placeholder_view(tensor) for tensor in x]
        (a, b, offsets, index, bias, scale_a, scale_b), planner = views, GroupedPlanner(device, config, ())
        if 0 not in shape and x.b.ndim == 2:
            planner.add_sums(transposed(a), b, out, offsets)
        elif 0 not in shape:
            scales = scale_a and (scale_of(scale_a, a, False), scale_of(scale_b, b, True))
            precision = operand_types.precision(x.a.dtype, device)
            problem = Problem(a, transposed(b), out, bias, activation=activation, scales=scales, precision=precision)
            planner.add_rows(problem, offsets, index)
        self.launches = planner.sequence([Placeholder() if view is None else view.source for view in (out, *views)])


_calls: dict[tuple[Any, ...], Call] = {}


def run(x: Operands, activation: str | None, out_dtype: torch.dtype | None, config: GemmConfig | None) -> Tensor:
    try:
        key = (*[tensor is None or plans.layout(tensor) for tensor in x], activation, out_dtype, config, plans.mode())
        call = _calls.get(key)
    except (AttributeError, RuntimeError, TypeError):
        check(x, activation, out_dtype)
        check_config(config)
        raise
    if call is None:
        call = plans.remember(_calls, key, Call(x, activation, out_dtype, config))
    out, launches = call.allocate(), call.launches
    if launches.native is None:
        launches.run(out, *x)
    else:
        launches.native(*launches.pick([tensor is None or tensor.data_ptr() for tensor in (out, *x)]))
    return out
