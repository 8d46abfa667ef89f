"""The gradient of one operand of a product, which is another product.

Making its factors takes a dozen views, which would cost more than the launch. They all start where their tensors do,
so only the first call with each layout needs them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.call import Call
from cute_kernels.gemm.operand_types import allows_tf32
from cute_kernels.movement.eager import clone
from cute_kernels.runtime.plans import allocator, contiguous_strides, layout, mode, remember
from cute_kernels.runtime.sequence import LaunchSequence

_plans: dict[tuple[Any, ...], tuple[Callable[[], Tensor], LaunchSequence, bool]] = {}


def operand_gradient(
    gradient: Tensor, other: Tensor, shape: Sequence[int], first: bool, transposed: bool, dtype: torch.dtype
) -> Tensor:
    """That of the `first` or the second operand, which has `shape`, from that of the sums and the `other` operand."""
    tf32 = other.dtype is torch.float32 and allows_tf32()
    key = (layout(gradient), layout(other), tuple(shape), first, transposed, dtype, tf32, mode())
    x, y = (gradient, other) if first != transposed else (other, gradient)
    plan = _plans.get(key)
    if plan is None or plan[2]:
        left, right = _factors(gradient, other, shape, first, transposed)
        copied, x, y = (left.data_ptr(), right.data_ptr()) != (x.data_ptr(), y.data_ptr()), left, right
        if plan is None:
            allocate = allocator(tuple(shape), dtype, x.device, strides=_strides(shape, transposed))
            plan = remember(_plans, key, (allocate, Call(x, y, None, None, None, None, dtype, None).launches, copied))
    out = plan[0]()
    plan[1].run(x, y, out, None, None)
    return out


def fake(
    gradient: Tensor, other: Tensor, shape: Sequence[int], first: bool, transposed: bool, dtype: torch.dtype
) -> Tensor:
    return gradient.new_empty(_swapped(shape), dtype=dtype).mT if transposed else gradient.new_empty(shape, dtype=dtype)


def _swapped(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2])


def _strides(shape: Sequence[int], transposed: bool) -> tuple[int, ...]:
    return _swapped(contiguous_strides(_swapped(shape))) if transposed else contiguous_strides(tuple(shape))


def _factors(gradient: Tensor, other: Tensor, shape: Sequence[int], first: bool, transposed: bool) -> list[Tensor]:
    """The batch dimensions along which the operand was broadcast become part of K."""
    a_rank, b_rank = (len(shape), other.ndim) if first else (other.ndim, len(shape))
    gradient = gradient if b_rank > 1 else gradient[..., None]
    gradient = gradient if a_rank > 1 else gradient[..., None, :]
    other = other if other.ndim > 1 else other[:, None] if first else other[None]
    # Both with the summed dimension second to last.
    pair = (gradient.mT, other.mT) if first else (other, gradient)
    rank = gradient.ndim - 2
    wanted = [1] * (rank - len(shape[:-2])) + list(shape[:-2])
    summed = [dim for dim in range(rank) if wanted[dim] == 1]
    kept = [dim for dim in range(rank) if wanted[dim] != 1]
    x, y = (_deepened(t[(None,) * (rank + 2 - t.ndim)], kept, summed) for t in pair)
    return [y.mT, x] if transposed else [x.mT, y]


def _deepened(y: Tensor, kept: list[int], summed: list[int]) -> Tensor:
    """`y` [*batch, K, N] with its `summed` dimensions merged into K, by a copy if no view can."""
    y = y.permute(*kept, *summed, -2, -1)
    shape = (*y.shape[: len(kept)], math.prod(y.shape[len(kept) : -1]), y.shape[-1])
    try:
        return y.view(shape)
    except RuntimeError:
        return clone(y).view(shape)
