"""`ck.grouped_gemm`, eagerly, with autograd, and under torch.compile."""

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from cute_kernels.gemm.activation import check_name
from cute_kernels.gemm.api import autocast
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.grouped import call, operators
from cute_kernels.gemm.grouped.call import Operands
from cute_kernels.gemm.operators import needs_sums
from cute_kernels.gemm.traced import Function, is_traced
from cute_kernels.gemm.user_function import text_of
from cute_kernels.runtime import checks


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    *,
    index: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | Function | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """`activation(a[rows] @ b[g] + bias[g])` for the rows of each group `g`, in float32 and rounded once.

    `a` is [T, K] and `b` [G, K, N], both bfloat16 or both float16, in any layout. `offsets` is a vector of int32 or
    int64 on their device, with the row at which each group ends; the host never reads it. Groups have any size, and
    rows of the result after the last offset are zeros. With `index`, row `t` is `a[index[t]]`, or zeros if there is no
    such row. `bias` is [G, N]. `activation` and `out_dtype` are as for `ck.gemm`.

    fp8 operands take float32 scales, as in `ck.scaled_gemm`, and give bfloat16 by default. For block scales, `scale_a`
    is [rows of a, ⌈K/128⌉] and `scale_b` [G, ⌈K/128⌉, ⌈N/128⌉].

    With `a` [M, T] and `b` [T, N], the groups cut the sum and the result is [G, M, N].

    The call follows autocast, and has a backward pass unless it has scales or a function as `activation`.
    """
    if activation is not None and callable(activation):
        activation = text_of(activation)
    if _is_any_autocast_enabled():
        a, b = autocast(a), autocast(b)
    x = Operands(a, b, offsets, index, bias, scale_a, scale_b)
    tracked = is_grad_enabled() and any([isinstance(tensor, Tensor) and tensor.requires_grad for tensor in x])
    if not is_compiling():
        if not tracked:
            return call.run(x, activation, out_dtype, config)
        call.check(x, activation, out_dtype)
    check_name(activation, gated=True)
    call.check_config(config)
    if activation is not None and is_traced(activation):
        checks.refuse_gradients("ck.grouped_gemm with a function as activation", a=a, b=b, bias=bias)
    if scale_a is not None:
        checks.refuse_gradients("ck.grouped_gemm with scales", a=a, b=b, bias=bias, scale_a=scale_a, scale_b=scale_b)
    arguments = (*x, activation, out_dtype, None if config is None else config.to_numbers())
    if tracked and needs_sums(activation, None):
        return operators.grouped_gemm_and_sums(*arguments)[0]
    return operators.grouped_gemm(*arguments)
