"""The ops as torch operators, with their backward passes."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.movement import calls, eager
from cute_kernels.runtime import checks
from cute_kernels.runtime.torch_ops import compose, differentiate, register


def _permute_into(x: Tensor, dims: list[int], out: Tensor) -> None:
    eager.permute(x, dims, out)


def _fake_permute_into(x: Tensor, dims: list[int], out: Tensor) -> None:
    calls.check_permute(x, dims, out)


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


differentiate(permute, _keep_dims, lambda ctx, gradient: (permute(gradient, ctx.inverse), None))
differentiate(
    gather_rows, _keep_index, lambda ctx, gradient: (summed_rows(gradient, ctx.saved_tensors[0], ctx.rows), None)
)
differentiate(summed_rows, _keep_index, lambda ctx, gradient: (gather_rows(gradient, *ctx.saved_tensors), None, None))


class _ScatterInPlace(torch.autograd.Function):
    """`differentiate` takes no operator that changes its argument."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, index: Tensor, src: Tensor, weights: Tensor | None) -> Tensor:
        # torch.compile would take a change to its input under no_grad to have no gradient.
        with torch.enable_grad():
            scatter_add_rows(out.detach(), index, src.detach(), None if weights is None else weights.detach())
        ctx.mark_dirty(out)
        ctx.save_for_backward(index, None if weights is None else src, weights)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        index, src, weights = ctx.saved_tensors
        if not any(ctx.needs_input_grad[2:]):
            return gradient, None, None, None
        if weights is None:
            return gradient, None, gather_rows(gradient, index), None
        checks.refuse_gradients(
            "the gradient of a weighted ck.scatter_add_rows", gradient=gradient, src=src, weights=weights
        )
        return gradient, None, *weighted_gradients(gradient, index, src, weights)


def scatter_and_record(out: Tensor, index: Tensor, src: Tensor, weights: Tensor | None) -> Tensor:
    """`scatter_add_rows` with a backward pass."""
    calls.check_scatter(out, index, src, weights)
    base = out if out._base is None else out._base
    if base.is_leaf and base.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("out is a leaf that requires a gradient, or a view of one; pass out.clone()")

    def kept(tensor: Tensor) -> Tensor:
        """The backward pass needs the values from before `out` changes."""
        shared = torch._C._is_alias_of(tensor, out)  # type: ignore[attr-defined]
        return permute(tensor, list(range(tensor.ndim))) if shared else tensor

    return _ScatterInPlace.apply(out, index, kept(src), None if weights is None else kept(weights))


scatter_with_gradients = compose(
    "scatter_with_gradients(Tensor(a!) out, Tensor index, Tensor src, Tensor? weights) -> Tensor(a!)",
    scatter_and_record,
)
