"""`ck.gemm`, eagerly and under torch.compile."""

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from cute_kernels.gemm import eager, operators
from cute_kernels.gemm.activation import check_name
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.runtime import checks


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """`activation(a @ b + bias)`, with the shapes of `torch.matmul`, computed in float32 and rounded once.

    `a` and `b` are both bfloat16 or both float16, in any layout. `bias` is a vector with one element per column of
    the result. The result has `out_dtype` (bfloat16, float16 or float32; by default that of `out`, or else of `a`),
    and is written to `out` if that is given. `config` overrides the cost model. The same call gives the same bits
    every time.

    `activation` is None, "relu", "gelu", "gelu_tanh" or "silu".
    """
    try:
        tracked = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    except AttributeError:
        tracked = False  # The checks of the call say which argument is not a tensor.
    if not (is_compiling() or (tracked and is_grad_enabled())):
        return eager.gemm(a, b, bias, activation, out, out_dtype, config)
    checks.refuse_gradients("ck.gemm", a=a, b=b, bias=bias, out=out)
    check_name(activation)
    numbers = None if config is None else config.to_numbers()
    if out is None:
        return operators.gemm(a, b, bias, activation, out_dtype, numbers)
    operators.gemm_into(a, b, bias, activation, out, out_dtype, numbers)
    return out
