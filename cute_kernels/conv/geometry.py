"""A convolution in the form that the planner takes: channels last, and one `Axis` for each spatial dimension."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from cute_kernels.indexing import ceil_div
from primitives import View

CHUNK = 8
"""The elements in 16 bytes."""


class Axis(NamedTuple):
    """Output `i` sums the inputs at `i * stride - before + tap * dilation`. Those outside `size` are zeros."""

    size: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """From the first tap to the last."""
        return (self.taps - 1) * self.dilation

    @property
    def outputs(self) -> int:
        return (self.before + self.size + self.after - self.reach - 1) // self.stride + 1


@dataclass(frozen=True)
class Convolution:
    """`out = activation(x ⋆ weight + bias) + residual`, in any layouts.

    `x` is [images, *sizes, channels], `weight` [filters, *taps, channels], and `out` and `residual` are
    [images, *outputs, filters].
    """

    x: View
    weight: View
    out: View
    axes: tuple[Axis, ...]
    bias: View | None = None
    activation: str | None = None
    residual: View | None = None

    @property
    def views(self) -> list[View]:
        """Those that a route may repack."""
        return [view for view in (self.x, self.weight, self.out, self.residual) if view is not None]

    @property
    def channels(self) -> int:
        return self.x.shape[-1]

    @property
    def filters(self) -> int:
        return self.out.shape[-1]

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def pixels(self) -> int:
        """Those of the output, in all its images."""
        return math.prod(self.out.shape[:-1])


def thinned(conv: Convolution) -> Convolution:
    """The same work on only the pixels that it reads: every n-th, where n divides both the stride and the dilation."""
    shape, strides, skipped, axes = list(conv.x.shape), list(conv.x.strides), 0, list(conv.axes)
    for dim, axis in enumerate(conv.axes, 1):
        step = math.gcd(axis.stride, axis.reach and axis.dilation)
        before, first = ceil_div(axis.before, step), -axis.before % step
        extent = ((axis.outputs - 1) * axis.stride + axis.reach) // step + 1
        size = min(ceil_div(axis.size - first, step), extent - before)
        if step > 1 and size > 0:
            geometry = axis.stride // step, ceil_div(axis.dilation, step), before, extent - before - size
            axes[dim - 1], skipped = Axis(size, axis.taps, *geometry), skipped + first * strides[dim]
            shape[dim], strides[dim] = size, step * strides[dim]
    return replace(conv, x=conv.x.restride(tuple(shape), tuple(strides), skipped), axes=tuple(axes))


def channels_last(view: View, rank: int) -> View:
    """From torch's dimensions for `rank` axes, with or without a batch, to those of a `Convolution`."""
    if len(view.shape) == rank + 1:
        view = view.with_axis(0)
    return view.permute(0, *range(2, len(view.shape)), 1)


def has_whole_chunks(out: View) -> bool:
    """Whether a result's channels come last, with room for the whole chunks that TMA stores."""
    return out.strides[-1] == 1 and out.strides[-2] % CHUNK == 0


def merged(view: View, first: int, end: int) -> View | None:
    """The view with dimensions `first` to `end - 1` as one, if its strides allow."""
    dims = list(zip(view.shape[first:end], view.strides[first:end], strict=True))
    walked = [dim for dim in dims if dim[0] != 1] or dims[-1:]
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(walked)):
        return None
    shape = (*view.shape[:first], math.prod(view.shape[first:end]), *view.shape[end:])
    return view.restride(shape, (*view.strides[:first], walked[-1][1], *view.strides[end:]))
