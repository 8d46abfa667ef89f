"""The ops as torch operators, with their backward passes."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.movement import calls, eager
from cute_kernels.runtime import checks
from cute_kernels.runtime.torch_ops import differentiate, register


def _permute_into(x: Tensor, dims: list[int], out: Tensor) -> None:
    eager.permute(x, dims, out)


def _fake_permute_into(x: Tensor, dims: list[int], out: Tensor) -> None:
    calls.check_permute(x, dims, out)


def _fake_scatter_added(out: Tensor, index: Tensor, src: Tensor, weights: Tensor | None) -> Tensor:
    calls.check_scatter(out, index, src, weights)
    return out.new_empty(out.shape)


permute = register(
    "permute(Tensor x, int[] dims) -> Tensor",
    eager.permute,
    lambda x, dims: x.new_empty(calls.check_permute(x, dims, None)),
)
permute_into = register("permute_into(Tensor x, int[] dims, Tensor(a!) out) -> ()", _permute_into, _fake_permute_into)
gather_rows = register(
    "gather_rows(Tensor x, Tensor index) -> Tensor",
    eager.gather_rows,
    lambda x, index: x.new_empty(calls.check_gather(x, index)),
)
scatter_add_rows = register(
    "scatter_add_rows(Tensor(a!) out, Tensor index, Tensor src, Tensor? weights) -> ()",
    eager.scatter_add_rows,
    calls.check_scatter,
)
scatter_added = register(
    "scatter_added(Tensor out, Tensor index, Tensor src, Tensor? weights) -> Tensor",
    eager.scatter_added,
    _fake_scatter_added,
)
summed_rows = register(
    "summed_rows(Tensor src, Tensor index, SymInt rows) -> Tensor",
    eager.summed_rows,
    lambda src, index, rows: src.new_empty(rows, *src.shape[1:]),
)
weighted_gradients = register(
    "weighted_gradients(Tensor gradient, Tensor index, Tensor src, Tensor weights) -> (Tensor, Tensor)",
    eager.weighted_gradients,
    lambda gradient, index, src, weights: (src.new_empty(src.shape), weights.new_empty(weights.shape)),
)


def _keep_dims(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    order = calls.permutation(inputs[1], output.ndim)
    ctx.inverse = [order.index(dim) for dim in range(output.ndim)]


def _keep_index(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, index = inputs[:2]
    if x.dtype not in calls.SUMMED_TYPES:
        raise TypeError(f"x has dtype {x.dtype} and requires a gradient; detach it, or use one of {calls.SUMMED_TYPES}")
    ctx.save_for_backward(index)
    ctx.rows = x.shape[0]


def _keep_scatter(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, index, src, weights = inputs
    ctx.save_for_backward(index, None if weights is None else src, weights)


def _scatter_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    index, src, weights = ctx.saved_tensors
    if not any(ctx.needs_input_grad[2:]):
        return gradient, None, None, None
    if weights is None:
        return gradient, None, gather_rows(gradient, index), None
    checks.refuse_gradients(
        "the gradient of a weighted ck.scatter_add_rows", gradient=gradient, src=src, weights=weights
    )
    return gradient, None, *weighted_gradients(gradient, index, src, weights)


differentiate(permute, _keep_dims, lambda ctx, gradient: (permute(gradient, ctx.inverse), None))
differentiate(
    gather_rows, _keep_index, lambda ctx, gradient: (summed_rows(gradient, ctx.saved_tensors[0], ctx.rows), None)
)
differentiate(summed_rows, _keep_index, lambda ctx, gradient: (gather_rows(gradient, *ctx.saved_tensors), None, None))
differentiate(scatter_added, _keep_scatter, _scatter_backward)


class ScatterInPlace(torch.autograd.Function):
    """An operator that changes its argument can have no backward pass, so eager calls get theirs here."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, index: Tensor, src: Tensor, weights: Tensor | None) -> Tensor:
        eager.scatter_add_rows(out, index, src, weights)
        ctx.mark_dirty(out)
        _keep_scatter(ctx, (out, index, src, weights), out)
        return out

    backward = staticmethod(_scatter_backward)
