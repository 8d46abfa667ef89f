"""`ck.gemm` as torch operators, with their backward pass."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm import eager, gradients, operand_gradient
from cute_kernels.gemm.call import check
from cute_kernels.gemm.column_sums import column_sums
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.pointwise import Formula
from cute_kernels.gemm.traced import is_traced
from cute_kernels.runtime.torch_ops import differentiate, recorder, register

_INPUTS = "Tensor a, Tensor b, Tensor? bias, str? activation, Tensor? residual"
_OPTIONS = "ScalarType? out_dtype, int[]? config"


def _run(a: Any, b: Any, bias: Any, activation: Any, residual: Any, dtype: Any, config: Any) -> Tensor:
    return eager.gemm(a, b, bias, activation, residual, None, dtype, config and GemmConfig.from_numbers(config))


def _run_into(a: Any, b: Any, bias: Any, activation: Any, residual: Any, out: Any, dtype: Any, config: Any) -> None:
    eager.gemm(a, b, bias, activation, residual, out, dtype, config and GemmConfig.from_numbers(config))


def _fake(*arguments: Any) -> Tensor:
    unconfigured: tuple[Any, ...] = (*arguments[:-2], None, arguments[-2], None)
    shape, dtype = check(*unconfigured)
    return arguments[0].new_empty(shape, dtype=dtype)


def _fake_into(*arguments: Any) -> None:
    unconfigured: tuple[Any, ...] = (*arguments[:-1], None)
    check(*unconfigured)


def _run_keeping(a: Any, b: Any, bias: Any, activation: Any, residual: Any, dtype: Any, config: Any) -> Any:
    return eager.gemm_and_sums(a, b, bias, activation, residual, dtype, config and GemmConfig.from_numbers(config))


def _fake_keeping(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _fake(*arguments), _fake(*arguments[:3], None, None, torch.float32, None)


def _run_sums_gradient(sums: Tensor, gradient: Tensor, activation: str, dtype: torch.dtype) -> Tensor:
    return gradients.evaluate(Formula(activation, backward=True), dtype, sums, gradient)


gemm = register(f"gemm({_INPUTS}, {_OPTIONS}) -> Tensor", _run, _fake)
gemm_into = register(f"gemm_into({_INPUTS}, Tensor(a!) out, {_OPTIONS}) -> ()", _run_into, _fake_into)
gemm_and_sums = register(f"gemm_and_sums({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)", _run_keeping, _fake_keeping)
sums_gradient = register(
    "sums_gradient(Tensor sums, Tensor gradient, str activation, ScalarType dtype) -> Tensor",
    _run_sums_gradient,
    lambda sums, gradient, activation, dtype: sums.new_empty(sums.shape, dtype=dtype),
)
_operand_gradient = register(
    "operand_gradient(Tensor gradient, Tensor other, SymInt[] shape, bool first, bool transposed, ScalarType dtype) "
    "-> Tensor",
    operand_gradient.operand_gradient,
    operand_gradient.fake,
)
_column_sums = register(
    "column_sums(Tensor x, ScalarType dtype) -> Tensor",
    column_sums,
    lambda x, dtype: x.new_empty(x.shape[-1:], dtype=dtype),
)
_cast = register(
    "cast(Tensor x, ScalarType dtype) -> Tensor",
    lambda x, dtype: gradients.evaluate(Formula(None), dtype, x),
    lambda x, dtype: x.new_empty(x.shape, dtype=dtype),
)
filled = register(
    "filled(Tensor like, SymInt[] shape, bool one) -> Tensor",
    gradients.filled,
    lambda like, shape, one: like.new_empty(shape),
)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`. A transposed matrix stays transposed, so that reads and writes both run along memory."""
    if x.dtype == dtype:
        return x
    return _cast(x.mT, dtype).mT if x.ndim > 1 and x.stride(-2) == 1 and x.stride(-1) != 1 else _cast(x, dtype)


def needs_sums(activation: str | None, residual: Tensor | None) -> bool:
    """Whether the backward pass needs more than the result. `gemm` then computes the sums again."""
    return activation is not None and (activation != "relu" or residual is not None)


def sums_to_keep(ctx: Any, output: Tensor | tuple[Tensor, Tensor], residual: Tensor | None) -> Tensor | None:
    """What the backward pass of `ctx.activation` can use of an operator's output. A ReLU's result serves as sums."""
    if ctx.activation is not None and is_traced(ctx.activation):
        raise RuntimeError("activation is a function, which has no backward pass; make the call under torch.no_grad()")
    ctx.set_materialize_grads(False)
    if isinstance(output, Tensor):
        return None if ctx.activation is None or needs_sums(ctx.activation, residual) else output
    ctx.mark_non_differentiable(output[1])
    return output[1]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    a, b, bias, ctx.activation, residual = inputs[:5]
    sums = sums_to_keep(ctx, output, residual)
    ctx.dtype, ctx.dtypes = a.dtype, [None if t is None else t.dtype for t in (a, b, bias, None, residual)]
    # Autograd would copy the gradient of a transposed weight if it were row-major.
    ctx.layouts = [(t.shape, t.ndim > 1 and bool(t.stride(-2) == 1)) for t in (a, b)]
    again, needed = sums is None and ctx.activation is not None, ctx.needs_input_grad
    ctx.save_for_backward(
        a if again or needed[1] else None, b if again or needed[0] else None, bias if again else None, sums
    )


def _backward(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    results: list[Tensor | None] = [None] * len(needed)
    if gradient is None:
        return tuple(results)
    if torch.is_grad_enabled() and (any(needed[:3]) or gradient.requires_grad):
        raise RuntimeError("the gradient of ck.gemm has no backward pass; leave create_graph as False")
    a, b, bias, sums = ctx.saved_tensors
    if needed[4]:
        results[4] = cast(gradient, ctx.dtypes[4])
    if ctx.activation is None:
        gradient = cast(gradient, ctx.dtype)
    else:
        sums = gemm(a, b, bias, None, None, torch.float32, None) if sums is None else sums
        gradient = sums_gradient(sums, gradient, ctx.activation, ctx.dtype)
    for i, other in enumerate((b, a)):
        if needed[i]:
            shape, transposed = ctx.layouts[i]
            results[i] = _operand_gradient(gradient, other, shape, i == 0, transposed, ctx.dtypes[i])
    if needed[2]:
        results[2] = _column_sums(gradient if len(ctx.layouts[1][0]) > 1 else gradient[..., None], ctx.dtypes[2])
    return tuple(results)


def _cast_and_multiply(ctx: Any, *arguments: Any) -> Tensor:
    a, b, bias, activation, residual, out_dtype, config, dtype = arguments
    inputs = (cast(a, dtype), cast(b, dtype), bias, activation, residual, out_dtype, config)
    output = (gemm_and_sums if needs_sums(activation, residual) else gemm)(*inputs)
    _keep(ctx, inputs, output)
    ctx.dtypes[:2] = a.dtype, b.dtype
    return output if isinstance(output, Tensor) else output[0]


# `gemm` of operands cast to the last argument, eagerly. Their gradients come in their own types, with no cast.
gemm_of_casts = recorder("gemm_of_casts", _cast_and_multiply, _backward)


def _keep_dtype(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype


differentiate(_cast, _keep_dtype, lambda ctx, gradient: (cast(gradient, ctx.dtype), None))
differentiate(gemm, _keep, _backward)
differentiate(gemm_and_sums, _keep, _backward)
