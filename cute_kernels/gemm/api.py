"""`ck.gemm`, eagerly and under torch.compile."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cute_kernels.gemm.call import Call, check
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.runtime import checks, torch_ops
from cute_kernels.runtime.plans import layout, mode, remember

_calls: dict[tuple[Any, ...], Call] = {}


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
    if is_compiling():
        checks.refuse_gradients("ck.gemm", a=a, b=b, bias=bias, out=out)
        numbers = None if config is None else config.to_numbers()
        if out is None:
            return _gemm_op(a, b, bias, out_dtype, numbers)
        _gemm_into_op(a, b, bias, out, out_dtype, numbers)
        return out
    return _eager(a, b, bias, out, out_dtype, config)


def _eager(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    config: GemmConfig | None,
) -> Tensor:
    try:
        key = (
            layout(a),
            layout(b),
            bias is None or layout(bias),
            out is None or layout(out),
            out_dtype,
            config,
            mode(),
        )
        call = _calls.get(key)
    except (AttributeError, RuntimeError, TypeError):
        check(a, b, bias, out, out_dtype, config)
        raise
    if call is None:
        call = remember(_calls, key, Call(a, b, bias, out, out_dtype, config))
    if a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad):
        checks.refuse_gradients("ck.gemm", a=a, b=b, bias=bias)
    if out is None:
        out, launches = call.allocate(), call.launches
    else:
        launches = call.launches_into(out, a, b, bias)
    if launches.native is None:
        launches.run(a, b, out, bias)
    else:
        launches.native(*launches.pick((a.data_ptr(), b.data_ptr(), out.data_ptr(), bias is None or bias.data_ptr())))
    return out


def _run(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype | None, config: list[int] | None) -> Tensor:
    return _eager(a, b, bias, None, dtype, GemmConfig.from_numbers(config) if config else None)


def _run_into(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, dtype: torch.dtype | None, config: list[int] | None
) -> None:
    _eager(a, b, bias, out, dtype, GemmConfig.from_numbers(config) if config else None)


def _fake(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype | None, config: list[int] | None) -> Tensor:
    shape, dtype = check(a, b, bias, None, dtype, None)
    return a.new_empty(shape, dtype=dtype)


def _fake_into(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, dtype: torch.dtype | None, config: list[int] | None
) -> None:
    check(a, b, bias, out, dtype, None)


_gemm_op = torch_ops.register(
    "gemm(Tensor a, Tensor b, Tensor? bias, ScalarType? out_dtype, int[]? config) -> Tensor", _run, _fake
)
_gemm_into_op = torch_ops.register(
    "gemm_into(Tensor a, Tensor b, Tensor? bias, Tensor(a!) out, ScalarType? out_dtype, int[]? config) -> ()",
    _run_into,
    _fake_into,
)
