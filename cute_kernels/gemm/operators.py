"""`ck.gemm` as torch operators, with their backward pass."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm import eager, gradients
from cute_kernels.gemm.call import check
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.pointwise import Formula
from cute_kernels.gemm.traced import is_traced
from cute_kernels.runtime import checks
from cute_kernels.runtime.torch_ops import differentiate, register

_INPUTS = "Tensor a, Tensor b, Tensor? bias, str? activation, Tensor? residual"
_OPTIONS = "ScalarType? out_dtype, int[]? config"


def _run(*arguments: Any) -> Tensor:
    *inputs, dtype, config = arguments
    return _run_with(inputs, None, dtype, config)


def _run_into(*arguments: Any) -> None:
    *inputs, out, dtype, config = arguments
    _run_with(inputs, out, dtype, config)


def _run_with(inputs: list[Any], out: Tensor | None, dtype: torch.dtype | None, config: list[int] | None) -> Tensor:
    arguments: tuple[Any, ...] = (*inputs, out, dtype, GemmConfig.from_numbers(config) if config else None)
    return eager.gemm(*arguments)


def _fake(*arguments: Any) -> Tensor:
    unconfigured: tuple[Any, ...] = (*arguments[:-2], None, arguments[-2], None)
    shape, dtype = check(*unconfigured)
    return arguments[0].new_empty(shape, dtype=dtype)


def _fake_into(*arguments: Any) -> None:
    unconfigured: tuple[Any, ...] = (*arguments[:-1], None)
    check(*unconfigured)


def _run_keeping(*arguments: Any) -> tuple[Tensor, Tensor]:
    a, b, bias, activation, residual, dtype, config = arguments
    _, dtype = check(a, b, bias, activation, residual, None, dtype, None)
    sums = _run(a, b, bias, None, None, torch.float32, config)
    return gradients.evaluate(Formula(activation), dtype, sums, *([] if residual is None else [residual])), sums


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
_summed_product = register(
    "summed_product(Tensor x, Tensor y, SymInt[] batch, ScalarType dtype) -> Tensor",
    gradients.summed_product,
    lambda x, y, batch, dtype: x.new_empty((*batch, x.shape[-2], y.shape[-1]), dtype=dtype),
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


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    a, b, bias, ctx.activation, residual = inputs[:5]
    if ctx.activation is not None and is_traced(ctx.activation):
        raise RuntimeError("activation is a function, which has no backward pass; call gemm under torch.no_grad()")
    if isinstance(output, Tensor):
        sums = None if ctx.activation is None or needs_sums(ctx.activation, residual) else output
    else:
        sums = output[1]
        ctx.mark_non_differentiable(sums)
    ctx.set_materialize_grads(False)
    ctx.bias_dtype, ctx.residual_dtype = (None if t is None else t.dtype for t in (bias, residual))
    ctx.save_for_backward(a, b, bias if sums is None and ctx.activation is not None else None, sums)


def _backward(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if gradient is None:
        return tuple(results)
    a, b, bias, sums = ctx.saved_tensors
    checks.refuse_gradients("the gradient of ck.gemm", gradient=gradient, a=a, b=b, bias=bias, result=sums)
    if ctx.needs_input_grad[4]:
        results[4] = cast(gradient, ctx.residual_dtype)
    if ctx.activation is not None and sums is None:
        sums = gemm(a, b, bias, None, None, torch.float32, None)
    if ctx.activation is None:
        gradient = cast(gradient, a.dtype)
    else:
        gradient = sums_gradient(sums, gradient, ctx.activation, a.dtype)
    results[:3] = _operand_gradients(ctx, a, b, gradient)
    return tuple(results)


def _operand_gradients(ctx: Any, a: Tensor, b: Tensor, gradient: Tensor) -> list[Tensor | None]:
    """Those of a, b and the bias, from that of the sums."""
    right, gradient = (b, gradient) if b.ndim > 1 else (b[:, None], gradient[..., None])
    left, gradient = (a, gradient) if a.ndim > 1 else (a[None], gradient[..., None, :])
    results: list[Tensor | None] = [None] * 3
    if ctx.needs_input_grad[0]:
        results[0] = _laid_out_like(left, gradient, right.mT).view(a.shape)
    if ctx.needs_input_grad[1]:
        results[1] = _laid_out_like(right, left.mT, gradient).view(b.shape)
    if ctx.needs_input_grad[2]:
        ones = filled(gradient, (*gradient.shape[:-2], 1, gradient.shape[-2]), True)
        results[2] = _summed_product(ones, gradient, [], ctx.bias_dtype)[0]
    return results


def _laid_out_like(operand: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`x @ y` as the operand's gradient. Autograd would copy that of a transposed weight if it were row-major."""
    if operand.stride(-2) == 1:
        return _summed_product(y.mT, x.mT, operand.shape[:-2], operand.dtype).mT
    return _summed_product(x, y, operand.shape[:-2], operand.dtype)


def _keep_dtype(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype


differentiate(_cast, _keep_dtype, lambda ctx, gradient: (cast(gradient, ctx.dtype), None))
differentiate(gemm, _keep, _backward)
differentiate(gemm_and_sums, _keep, _backward)
