"""`ck.grouped_gemm` as torch operators, with their backward pass."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm import gradients
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.grouped import call
from cute_kernels.gemm.grouped.call import Operands
from cute_kernels.gemm.operators import cast, filled, sums_gradient, sums_to_keep
from cute_kernels.gemm.pointwise import Formula
from cute_kernels.movement.operators import gather_rows, summed_rows
from cute_kernels.runtime import checks
from cute_kernels.runtime.torch_ops import differentiate, register

_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor offsets, Tensor? index, Tensor? bias, Tensor? scale_a, Tensor? scale_b, "
    "str? activation, ScalarType? out_dtype, int[]? config"
)


def _run(*arguments: Any) -> Tensor:
    *tensors, activation, dtype, config = arguments
    return call.run(Operands(*tensors), activation, dtype, GemmConfig.from_numbers(config) if config else None)


def _fake(*arguments: Any) -> Tensor:
    *tensors, activation, dtype, _ = arguments
    shape, dtype = call.check(Operands(*tensors), activation, dtype)
    return tensors[0].new_empty(shape, dtype=dtype)


def _run_keeping(*arguments: Any) -> tuple[Tensor, Tensor]:
    *tensors, activation, dtype, config = arguments
    _, dtype = call.check(Operands(*tensors), activation, dtype)
    sums = _run(*tensors, None, torch.float32, config)
    return gradients.evaluate(Formula(activation), dtype, sums), sums


def _fake_keeping(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _fake(*arguments), _fake(*arguments[:-3], None, torch.float32, None)


grouped_gemm = register(f"grouped_gemm({_ARGUMENTS}) -> Tensor", _run, _fake)
grouped_gemm_and_sums = register(
    f"grouped_gemm_and_sums({_ARGUMENTS}) -> (Tensor, Tensor)", _run_keeping, _fake_keeping
)


def _product(x: Operands, dtype: torch.dtype | None = None) -> Tensor:
    return grouped_gemm(*x, None, dtype, None)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.activation, _, _ = inputs
    if Operands(*tensors).scale_a is not None:
        raise RuntimeError("scale_a is given, and fp8 products have no backward pass; call it under torch.no_grad()")
    ctx.save_for_backward(sums_to_keep(ctx, output, None), *tensors)


def _backward(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    results: dict[str, Tensor] = {}
    if gradient is not None:
        sums, *tensors = ctx.saved_tensors
        x = Operands(*tensors)
        checks.refuse_gradients("the gradient of ck.grouped_gemm", gradient=gradient, result=sums, **x._asdict())
        if ctx.activation is None:
            gradient = cast(gradient, x.a.dtype)
        else:
            sums = _product(x, torch.float32) if sums is None else sums
            gradient = sums_gradient(sums, gradient, ctx.activation, x.a.dtype)
        needed = {name for name, need in zip(Operands._fields, ctx.needs_input_grad, strict=False) if need}
        results = (_gradients_of_rows if x.b.ndim == 3 else _gradients_of_sums)(x, gradient, needed)
    return (*map(results.get, Operands._fields), None, None, None)[: len(ctx.needs_input_grad)]


def _gradients_of_rows(x: Operands, gradient: Tensor, needed: set[str]) -> dict[str, Tensor]:
    results = {}
    if "a" in needed:
        of_rows = _product(Operands(gradient, x.b.mT, x.offsets))
        results["a"] = of_rows if x.index is None else summed_rows(of_rows, x.index, x.a.shape[0])
    if "b" in needed:
        rows = x.a if x.index is None else gather_rows(x.a, x.index)
        # Autograd would copy a gradient that is not laid out like the weights.
        if x.b.stride(1) == 1:
            results["b"] = _product(Operands(gradient.T, rows, x.offsets)).mT
        else:
            results["b"] = _product(Operands(rows.T, gradient, x.offsets))
    if "bias" in needed and x.bias is not None:
        ones = filled(gradient, (gradient.shape[0], 8), True)[:, :1]
        results["bias"] = _product(Operands(ones.T, gradient, x.offsets), x.bias.dtype)[:, 0]
    return results


def _gradients_of_sums(x: Operands, gradient: Tensor, needed: set[str]) -> dict[str, Tensor]:
    results = {}
    if "a" in needed:
        results["a"] = _product(Operands(x.b, gradient.mT, x.offsets)).T
    if "b" in needed:
        results["b"] = _product(Operands(x.a.T, gradient, x.offsets))
    return results


differentiate(grouped_gemm, _keep, _backward)
differentiate(grouped_gemm_and_sums, _keep, _backward)
