"""The steps of a product's backward pass, and of a forward pass that keeps its sums, on real tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm import eager, pointwise
from cute_kernels.gemm.activation import GATED
from cute_kernels.gemm.pointwise import Formula
from cute_kernels.gemm.traced import trace_activation
from cute_kernels.runtime import plans
from cute_kernels.runtime.device import device_of
from cute_kernels.runtime.sequence import LaunchSequence

_plans: dict[tuple[Any, ...], tuple[Callable[[], Tensor], LaunchSequence]] = {}


def evaluate(formula: Formula, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
    """A new tensor with the formula's result. The first of `tensors` holds the sums."""
    key = (formula, dtype, *map(plans.layout, tensors), plans.mode())
    allocate, launches = _plans.get(key) or plans.remember(_plans, key, _plan(formula, dtype, tensors))
    out = allocate()
    launches.run(*tensors, out)
    return out


def _plan(
    formula: Formula, dtype: torch.dtype, tensors: Sequence[Tensor]
) -> tuple[Callable[[], Tensor], LaunchSequence]:
    sums, shape = tensors[0], tuple(tensors[0].shape)
    if formula.activation in GATED and not formula.backward:
        shape = (*shape[:-1], shape[-1] // 2)
    views = [*map(plans.placeholder_view, tensors), plans.fresh_view(shape, dtype)]
    *inputs, out = views
    launches = [] if 0 in shape else [pointwise.launch(formula, inputs, out)]
    sequence = LaunchSequence(launches, [view.source for view in views], {}, device_of(a=sums, residual=tensors[-1]))
    return plans.allocator(shape, dtype, sums.device), sequence


def filled(like: Tensor, shape: Sequence[int], one: bool) -> Tensor:
    """Zeros or ones of the type and device of `like`, from a product with K = 0."""
    a, b = (like.new_empty(sizes, dtype=torch.bfloat16) for sizes in ((*shape[:-1], 0), (0, shape[-1])))
    return eager.gemm(a, b, None, _add_one() if one else None, None, None, like.dtype, None)


@functools.cache
def _add_one() -> str:
    return trace_activation(lambda x: x + 1)
