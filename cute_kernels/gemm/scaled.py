"""`ck.scaled_gemm`, eagerly and under torch.compile."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter

from cute_kernels.gemm.activation import check_name
from cute_kernels.gemm.call import Call, check
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.traced import Function
from cute_kernels.gemm.user_function import text_of
from cute_kernels.runtime import checks
from cute_kernels.runtime.plans import layout, mode, remember
from cute_kernels.runtime.torch_ops import register

_calls: dict[tuple[Any, ...], Call] = {}


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | Function | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_sums: bool = False,
    config: GemmConfig | None = None,
) -> Tensor:
    """`ck.gemm` of the fp8 or 8-bit integer matrices `a` [M, K] and `b` [K, N], each times its float32 scales.

    A scale is a tensor of one element, or a matrix in any layout. Along M or N its size is 1, that size, or one for
    every 128; along K it is 1, or one for every 128. So `[M, 1]` and `[1, N]` are row and column scales, and
    `[M, ⌈K/128⌉]` and `[⌈K/128⌉, ⌈N/128⌉]` are block scales.

    The result is bfloat16 unless `out` or `out_dtype` says otherwise. `fast_sums` leaves fp8 sums to the tensor
    cores, which on Hopper keep 13 bits of them; it has no effect on block scales. There is no backward pass.
    """
    if activation is not None and callable(activation):
        activation = text_of(activation)
    try:
        tracked = a.requires_grad or b.requires_grad or scale_a.requires_grad or scale_b.requires_grad
        tracked = tracked or (bias is not None and bias.requires_grad) or (out is not None and out.requires_grad)
        tracked = tracked or (residual is not None and residual.requires_grad)
    except AttributeError:
        tracked = False  # The checks of the call say which argument is not a tensor.
    if not is_compiling():
        if type(a) in (Tensor, Parameter) and not (tracked and is_grad_enabled()):
            return _run(a, b, scale_a, scale_b, bias, activation, residual, out, out_dtype, fast_sums, config)
        check(a, b, bias, activation, residual, out, out_dtype, config, (scale_a, scale_b))
    if tracked:
        checks.refuse_gradients(
            "ck.scaled_gemm", a=a, b=b, scale_a=scale_a, scale_b=scale_b, bias=bias, residual=residual, out=out
        )
    check_name(activation, gated=True)
    inputs = (a, b, scale_a, scale_b, bias, activation, residual)
    options = (out_dtype, fast_sums, None if config is None else config.to_numbers())
    if out is None:
        return _operator(*inputs, *options)
    _operator_into(*inputs, out, *options)
    return out


def _run(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    fast_sums: bool,
    config: GemmConfig | None,
) -> Tensor:
    tensors, scales = (a, b, scale_a, scale_b, bias, residual, out), (scale_a, scale_b)
    try:
        key = (
            *[tensor is None or layout(tensor) for tensor in tensors],
            activation,
            out_dtype,
            fast_sums,
            config,
            mode(),
        )
        call = _calls.get(key)
    except (AttributeError, RuntimeError, TypeError):
        check(a, b, bias, activation, residual, out, out_dtype, config, scales)
        raise
    if call is None:
        call = remember(_calls, key, Call(a, b, bias, activation, residual, out, out_dtype, config, scales, fast_sums))
    if out is None:
        out, launches = call.allocate(), call.launches
    else:
        launches = call.launches_into(out, a, b, bias, residual, scales)
    launches.run(a, b, out, bias, residual, scale_a, scale_b)
    return out


def _run_configured(*arguments: Any) -> Tensor:
    configured: tuple[Any, ...] = (*arguments[:-1], GemmConfig.from_numbers(arguments[-1]) if arguments[-1] else None)
    return _run(*configured)


def _run_into(*arguments: Any) -> None:
    _run_configured(*arguments)


def _fake(*arguments: Any) -> Tensor:
    a, b, scale_a, scale_b, bias, activation, residual, *out, out_dtype, _, _ = arguments
    shape, dtype = check(a, b, bias, activation, residual, out[0] if out else None, out_dtype, None, (scale_a, scale_b))
    return a.new_empty(shape, dtype=dtype)


def _fake_into(*arguments: Any) -> None:
    _fake(*arguments)


_INPUTS = "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, str? activation, Tensor? residual"
_OPTIONS = "ScalarType? out_dtype, bool fast_sums, int[]? config"
_operator = register(
    f"scaled_gemm({_INPUTS}, {_OPTIONS}) -> Tensor", lambda *given: _run_configured(*given[:7], None, *given[7:]), _fake
)
_operator_into = register(f"scaled_gemm_into({_INPUTS}, Tensor(a!) out, {_OPTIONS}) -> ()", _run_into, _fake_into)
