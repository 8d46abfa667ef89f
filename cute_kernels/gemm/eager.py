"""Run a product now, through the plan for its layouts."""

from typing import Any

import torch
from torch import Tensor, float32

from cute_kernels.gemm.call import Call, check
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.operand_types import allows_tf32
from cute_kernels.runtime.plans import layout, mode, remember

_calls: dict[tuple[Any, ...], Call] = {}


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
        key = (
            layout(a),
            layout(b),
            bias is None or layout(bias),
            activation,
            residual is None or layout(residual),
            out is None or layout(out),
            out_dtype,
            config,
            mode(),
            a.dtype is float32 and allows_tf32(),
        )
        call = _calls.get(key)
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
    else:
        added, last = bias is None or bias.data_ptr(), residual is None or residual.data_ptr()
        launches.native(*launches.pick((a.data_ptr(), b.data_ptr(), out.data_ptr(), added, last)))
    return out


def product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return gemm(a, b, None, None, None, None, dtype, None)
