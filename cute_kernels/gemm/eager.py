"""Run a product now, through the plan for its layouts."""

from typing import Any

import torch
from torch import Tensor, float32

from cute_kernels.gemm.call import Call, check
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.operand_types import allows_tf32
from cute_kernels.runtime.plans import add_variant, layout, mode, remember

_calls: dict[tuple[Any, ...], Call] = {}
# The usual call has aligned tensors and no `out` or residual. It is found by its sizes and options, and
# the rest of its layouts are compared in native code, which takes half as long as a whole key.
_usual: dict[tuple[Any, ...], list[tuple[Any, ...]]] = {}


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    config: GemmConfig | None,
) -> Tensor:
    try:
        x, y, added = a.data_ptr(), b.data_ptr(), 16 if bias is None else bias.data_ptr()
        tf32 = a.dtype is float32 and allows_tf32()
        options = (a.shape, b.shape, bias is None, activation, out_dtype, config, tf32, mode())
        usual = out is None and residual is None and x and y and added and not (x | y | added) & 15
        for matches, allocate, native, pick in _usual.get(options, ()) if usual else ():
            if matches(a, b) if bias is None else matches(a, b, bias):
                result = allocate()
                native(*pick((x, y, result.data_ptr(), added)))
                return result
        rest = (bias is None or layout(bias), residual is None or layout(residual), out is None or layout(out))
        call = _calls.get(key := (layout(a), layout(b), rest, options[3:]))
    except (AttributeError, RuntimeError, TypeError):
        check(a, b, bias, activation, residual, out, out_dtype, config)
        raise
    if call is None:
        call = remember(_calls, key, Call(a, b, bias, activation, residual, out, out_dtype, config))
    if out is None:
        out, launches = call.allocate(), call.launches
    else:
        launches = call.launches_into(out, a, b, bias, residual)
    if launches.native is None:
        launches.run(a, b, out, bias, residual)
        return out
    launches.native(*launches.pick((x, y, out.data_ptr(), added, residual is None or residual.data_ptr())))
    if usual:
        add_variant(_usual, options, (a, b, bias), call.allocate, launches.native, launches.pick)
    return out


def gemm_and_sums(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
    config: GemmConfig | None,
) -> tuple[Tensor, Tensor]:
    """The result, and the float32 sums that its activation was applied to."""
    layouts = [tensor is None or layout(tensor) for tensor in (a, b, bias, residual)]
    key = (*layouts, activation, out_dtype, config, a.dtype is float32 and allows_tf32(), mode())
    if (call := _calls.get(key)) is None:
        call = remember(_calls, key, Call(a, b, bias, activation, residual, None, out_dtype, config, keeps_sums=True))
    out, sums = call.allocate(), call.allocate_sums()
    call.launches.run(a, b, out, bias, residual, sums)
    return out, sums
