"""`ck.gemm`, eagerly, with autograd, and under torch.compile."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from cute_kernels.gemm import eager, operators
from cute_kernels.gemm.activation import check_name
from cute_kernels.gemm.call import check
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.operand_types import FLOATS
from cute_kernels.gemm.traced import Function, is_traced
from cute_kernels.gemm.user_function import text_of
from cute_kernels.runtime import checks


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | Function | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """`activation(a @ b + bias) + residual`, with `torch.matmul`'s shapes, in float32 and rounded once.

    `a` and `b` are both bfloat16, both float16, both float32, both fp8 or both 8-bit integers, in any layout. float32
    follows `torch.get_float32_matmul_precision()`. `bias` is a vector with one element per column of the result.
    The result has `out_dtype` (bfloat16, float16 or float32; by default that of `out`, or else of `a`), and is
    written to `out` if that is given. fp8 gives bfloat16 by default, and integers give exact int32.
    `config` overrides the cost model. The same call gives the same bits every time.

    `activation` is None, "relu", "gelu", "gelu_tanh", "silu", or a function that `ck.trace_activation` takes.
    `residual` has the result's shape; pass `out` as `residual` to accumulate into it.
    "swiglu" and "geglu" multiply the SiLU or GELU of the first half of the columns by the second half.
    The call follows autocast, and has a backward pass unless it has `out`, 8-bit operands or such a function.
    """
    if activation is not None and callable(activation):
        activation = text_of(activation)
    try:
        tracked = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
        tracked = tracked or (residual is not None and residual.requires_grad)
    except AttributeError:
        tracked = False  # The checks of the call say which argument is not a tensor.
    tracked = tracked and is_grad_enabled()
    if type(a) is Tensor and not (tracked or is_compiling() or _is_any_autocast_enabled()):
        return eager.gemm(a, b, bias, activation, residual, out, out_dtype, config)
    if type(a) is not Tensor and _is_distributed(a):
        from cute_kernels.gemm import sharding

        if out is not None:
            raise TypeError("out is given and a is a DTensor; leave out as None and use the result")
        check_name(activation, gated=True)
        return sharding.gemm(partial(gemm, out_dtype=out_dtype, config=config), a, b, bias, activation, residual)
    compiling, casting = is_compiling(), _is_any_autocast_enabled()
    dtype = _autocast_type(a) if casting and tracked and not compiling and out is None else None
    if casting and out is None and (dtype is None or dtype != _autocast_type(b)):
        a, b, dtype = autocast(a), autocast(b), None
    if compiling:
        return _call_operator((a, b, bias, activation, residual), out, out_dtype, config, tracked, None)
    if not tracked:
        return eager.gemm(a, b, bias, activation, residual, out, out_dtype, config)
    try:
        return _call_operator((a, b, bias, activation, residual), out, out_dtype, config, tracked, dtype)
    except (AttributeError, RuntimeError, TypeError):
        # These checks explain a wrong argument better than the dispatcher.
        a, b = (a, b) if dtype is None else (autocast(a), autocast(b))
        check(a, b, bias, activation, residual, out, out_dtype, config)
        raise


def _call_operator(
    inputs: tuple[Any, ...],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    config: GemmConfig | None,
    tracked: bool,
    cast_to: torch.dtype | None,
) -> Tensor:
    a, b, bias, activation, residual = inputs
    numbers = None if config is None else config.to_numbers()
    if activation is not None:
        check_name(activation, gated=True)
    if out is not None:
        checks.refuse_gradients("ck.gemm with out", a=a, b=b, bias=bias, residual=residual, out=out)
        operators.gemm_into(*inputs, out, out_dtype, numbers)
        return out
    if tracked and a.dtype.itemsize == 1:
        checks.refuse_gradients("ck.gemm of 8-bit operands", a=a, b=b, bias=bias, residual=residual)
    if activation is not None and is_traced(activation):
        checks.refuse_gradients("ck.gemm with a function as activation", a=a, b=b, bias=bias, residual=residual)
    if cast_to is not None:
        return operators.gemm_of_casts(*inputs, out_dtype, numbers, cast_to)
    if tracked and operators.needs_sums(activation, residual):
        return operators.gemm_and_sums(*inputs, out_dtype, numbers)[0]
    return operators.gemm(*inputs, out_dtype, numbers)


def _is_distributed(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def _autocast_type(operand: Tensor) -> torch.dtype | None:
    if not isinstance(operand, Tensor) or operand.dtype not in FLOATS:
        return None
    if operand.layout != torch.strided or operand.is_nested:
        return None  # The checks of the call refuse it by name.
    kind = "cuda" if operand.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast(operand: Tensor) -> Tensor:
    """The operand as torch.matmul would take it. A bias or a residual needs no cast: it is added in float32."""
    dtype = _autocast_type(operand)
    return operand if dtype is None else operators.cast(operand, dtype)
