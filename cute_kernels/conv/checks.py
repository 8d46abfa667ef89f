"""The checks of a call to a convolution, which also run on torch.compile's fake tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy
import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from cute_kernels.conv.geometry import Axis
from cute_kernels.gemm.activation import check_name
from cute_kernels.gemm.operand_types import FLOATS, HALVES
from cute_kernels.gemm.shapes import MAX_SIZE
from cute_kernels.runtime.checks import check_tensor
from cute_kernels.runtime.plans import contiguous_strides

Sizes: TypeAlias = int | Sequence[int]

_MAX_SPAN = 2**30


class Result(NamedTuple):
    """The axes of a call, and the layout of what it returns."""

    axes: tuple[Axis, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def per_axis(name: str, value: Sizes, rank: int, least: int) -> list[int]:
    values: list[Any] = list(value) if isinstance(value, tuple | list) else [value]
    values = [int(each) if isinstance(each, numpy.integer) else each for each in values]
    if not all(isinstance(each, int | torch.SymInt) and not isinstance(each, bool) for each in values):
        raise TypeError(f"{name} is {value!r}; pass an int, or a tuple of {rank}")
    if len(values) not in (1, rank) or any(each < least for each in values):
        raise ValueError(f"{name} is {value!r}; pass one int of {least} or more, or a tuple of {rank}")
    return values * (rank // len(values))


def explicit_padding(padding: Sizes | str, rank: int) -> list[int] | None:
    """The zeros on each side of each axis, or None for "same"."""
    if not isinstance(padding, str):
        return per_axis("padding", padding, rank, 0)
    if padding not in ("same", "valid"):
        raise ValueError(f"padding is {padding!r}; pass 'same', 'valid', an int, or a tuple of {rank}")
    return None if padding == "same" else [0] * rank


def check(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    activation: str | None,
    residual: Tensor | None,
) -> Result:
    """Refuse what a convolution over `rank` axes does not take."""
    check_tensor("x", x, HALVES)
    check_tensor("weight", weight, (x.dtype,))
    _check_operands(rank, x, weight)
    check_name(activation)
    axes = _axes(x.shape[-rank:], weight.shape[2:], stride, padding, dilation)
    shape = (*x.shape[: -rank - 1], weight.shape[0], *(axis.outputs for axis in axes))
    for name, tensor, expected in (("bias", bias, (weight.shape[0],)), ("residual", residual, shape)):
        if tensor is not None:
            check_tensor(name, tensor, FLOATS)
            if tensor.shape != expected:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; pass a tensor of shape {expected}")
    if not _has_channels_last(rank, x, weight):
        return Result(axes, shape, contiguous_strides(shape))
    *outer, filters = contiguous_strides((*shape[: -rank - 1], *shape[-rank:], weight.shape[0]))
    return Result(axes, shape, (*outer[:-rank], filters, *outer[-rank:]))


def check_limits(x: Tensor, weight: Tensor, result: Result) -> None:
    """Refuse sizes that 32-bit coordinates cannot count."""
    for axis in result.axes:
        if max(axis.before + axis.size + axis.after, axis.stride, axis.dilation) > _MAX_SPAN:
            raise ValueError(
                f"x has a size of {axis.size}, with padding {axis.before}, stride {axis.stride} and dilation "
                f"{axis.dilation}; keep the padded size, the stride and the dilation within 2**30"
            )
    if math.prod(result.shape) > MAX_SIZE * weight.shape[0]:
        raise ValueError(f"x has shape {tuple(x.shape)}, which gives over {MAX_SIZE} output pixels; split the batch")
    if max(weight.shape[0], math.prod(weight.shape[2:]) * (weight.shape[1] + 64)) > _MAX_SPAN:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; keep filters, and taps × channels, within 2**30")


def _check_operands(rank: int, x: Tensor, weight: Tensor) -> None:
    if x.ndim not in (rank + 1, rank + 2) or any(size == 0 for size in x.shape[-rank:]):
        raise ValueError(f"x has shape {tuple(x.shape)}; pass ([batch,] channels) and then {rank} sizes above 0")
    if weight.ndim != rank + 2 or any(size == 0 for size in weight.shape[2:]):
        raise ValueError(f"weight has shape {tuple(weight.shape)}; pass (filters, channels) and {rank} sizes above 0")
    if weight.shape[1] != x.shape[-rank - 1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)} and x has {x.shape[-rank - 1]} channels; give weight as many "
            "in its second dimension, since grouped convolution is not supported"
        )


def _axes(
    sizes: Sequence[int], taps: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> tuple[Axis, ...]:
    rank = len(sizes)
    strides, dilations = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    gaps = [gap if count > 1 else 1 for gap, count in zip(dilations, taps, strict=True)]
    axes, pads = list(map(Axis, sizes, taps, strides, gaps)), explicit_padding(padding, rank)
    if pads is not None:
        axes = [axis._replace(before=pad, after=pad) for axis, pad in zip(axes, pads, strict=True)]
    elif any(each != 1 for each in strides):
        raise ValueError(f"padding is 'same' and stride is {stride!r}; use a stride of 1, or give the padding in ints")
    else:
        axes = [axis._replace(before=axis.reach // 2, after=axis.reach - axis.reach // 2) for axis in axes]
    if any(axis.outputs < 1 for axis in axes):
        raise ValueError(
            f"weight has taps {tuple(taps)} with dilation {dilation!r}, which reach past x's sizes {tuple(sizes)} with "
            f"padding {padding!r}; use more padding or a smaller filter"
        )
    return tuple(axes)


def _has_channels_last(rank: int, x: Tensor, weight: Tensor) -> bool:
    """As in torch, either operand makes the result so. torch has no such format for one axis; there, `x` decides."""
    if rank == 1:
        return bool(x.shape[-2] > 1 and x.shape[-1] > 1 and 0 < x.stride(-2) < x.stride(-1))
    images = x if x.ndim == weight.ndim else x.unsqueeze(0)
    return any(suggest_memory_format(tensor) != torch.contiguous_format for tensor in (images, weight))
