"""The ways to run a convolution, and the layouts that each needs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

from cute_kernels.conv.fold import folded_shape
from cute_kernels.conv.gather import can_gather, chunked_depth
from cute_kernels.conv.geometry import CHUNK, Axis, Convolution, has_whole_chunks, merged
from cute_kernels.conv.im2col import has_im2col, spanned_depth
from cute_kernels.conv.patches import has_patches
from cute_kernels.gemm.architectures import BLACKWELL, HOPPER
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.operand import SPAN
from cute_kernels.gemm.problem import Problem, tma_can_load
from cute_kernels.indexing import round_up
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Placeholder
from cute_kernels.runtime.plans import contiguous_strides
from primitives import View

Method = Literal["product", "im2col", "gather", "patches"]


@dataclass(frozen=True)
class Route:
    """The last `folds` axes are folded into the channels, and the rest run by `method`.

    A "product" is a plain GEMM, for a filter with one tap. A `staged` result is written in whole chunks, and copied.
    Without a `config`, the GEMM's own chooser picks one.
    """

    method: Method
    folds: int = 0
    staged: bool = False
    config: GemmConfig | None = None


def routes(conv: Convolution, device: Device) -> Iterator[tuple[Route, Convolution]]:
    """Every route that can take the convolution, with what it repacks it to. Folding all the axes always can."""
    for staged in (False,) if has_whole_chunks(conv.out) else (False, True):
        for folds, method in itertools.product(range(len(conv.axes) + 1), get_args(Method)):
            route = Route(method, folds, staged)
            if method == "product" or (folds < len(conv.axes) and device.arch in _ARCHS[method]):
                packed = repacked(conv, route)
                if _TAKES[method](packed):
                    yield route, packed


def _is_product(conv: Convolution) -> bool:
    rows = merged(conv.x, 1, -1)
    return all(axis == Axis(axis.size) for axis in conv.axes) and rows is not None and tma_can_load(rows)


_ARCHS = {"im2col": HOPPER + BLACKWELL, "gather": HOPPER + BLACKWELL, "patches": HOPPER}
_TAKES = {"product": _is_product, "im2col": has_im2col, "gather": can_gather, "patches": has_patches}


def repacked(conv: Convolution, route: Route) -> Convolution:
    """The convolution as `route`'s product sees it. A tensor that must be copied has a new `Placeholder`."""
    kept = len(conv.axes) - route.folds
    x, weight, out, residual = conv.x, _repacked_weight(conv.weight, route), conv.out, conv.residual
    if route.folds:
        x = _scratch(x, folded_shape(x.shape, conv.axes[kept:]))
    elif route.method != "product" and not _has_loadable_channels(x):
        x = _scratch(x, x.shape)
    if route.staged:
        out = _scratch(out, out.shape)
    if residual is not None and merged(residual, int(merged(out, 0, -1) is None), -1) is None:
        residual = _scratch(residual, residual.shape)
    axes = (*conv.axes[:kept], *(Axis(axis.outputs) for axis in conv.axes[kept:]))
    return replace(conv, x=x, weight=weight, out=out, residual=residual, axes=axes)


def as_product(conv: Convolution, method: Method) -> Problem:
    """The product of a `repacked` convolution: one matrix if the strides allow, and otherwise one for each image.

    An operand that is no matrix in memory gets a view that only gives its sizes. `b` may have zeros beyond K.
    """
    results = [conv.out, *([] if conv.residual is None else [conv.residual])]
    by_image = any(merged(view, 0, -1) is None for view in results + [conv.x] * (method == "product"))
    out, *residual = (_matrices(view, by_image) for view in results)
    depth = {"product": conv.channels, "gather": chunked_depth(conv)}.get(method, spanned_depth(conv))
    a = _matrices(conv.x, by_image) if method == "product" else _scratch(conv.x, (*out.shape[:2], depth))
    if method in ("product", "gather"):
        weight = conv.weight
        b = weight.restride((conv.filters, math.prod(weight.shape[1:])), (weight.strides[0], weight.strides[-1]))
    else:
        b = _scratch(conv.weight, (conv.filters, depth))
    b = b.with_axis(0, out.shape[0])
    return Problem(a, b, out, conv.bias, activation=conv.activation, residual=residual[0] if residual else None)


def _matrices(view: View, by_image: bool) -> View:
    rows = merged(view, int(by_image), -1)
    assert rows is not None
    return rows if by_image else rows.with_axis(0)


def _scratch(like: View, shape: tuple[int, ...]) -> View:
    """A channels-last layout in a buffer of its own, with the channels rounded up to a chunk."""
    return View(0, like.dtype, shape, contiguous_strides((*shape[:-1], round_up(shape[-1], CHUNK))), Placeholder())


def _repacked_weight(weight: View, route: Route) -> View:
    """If its rows must be rebuilt, they are padded to whole spans, which TMA loads several times as fast."""
    kept = len(weight.shape) - 1 - route.folds
    *outer, length = shape = (*weight.shape[:kept], *[1] * route.folds, math.prod(weight.shape[kept:]))
    if (flat := merged(weight, kept, len(shape))) is not None:
        view = flat.restride(shape, (*flat.strides[:-1], *[0] * route.folds, flat.strides[-1]))
        if (route.method == "product" and not route.folds) or _has_usable_filters(view, route.method):
            return view
    if not route.folds and length % CHUNK == 0:
        return _scratch(weight, shape)
    if route.method == "gather":
        outer, length = [outer[0], *[1] * len(outer[1:])], math.prod(outer[1:]) * round_up(length, CHUNK)
    return _scratch(weight, (*outer, round_up(length, SPAN)))


def _has_loadable_channels(view: View) -> bool:
    """Whether each pixel's channels are contiguous and start on 16 bytes."""
    pitches = [stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size > 1]
    return view.strides[-1] == 1 and view.address % 16 == 0 and all(pitch and pitch % CHUNK == 0 for pitch in pitches)


def _has_usable_filters(weight: View, method: Method) -> bool:
    """For "gather", each must be one run of whole chunks. Otherwise its taps must be evenly spaced."""
    if method == "gather" and (weight.shape[-1] % CHUNK or merged(weight, 1, len(weight.shape)) is None):
        return False
    return _has_loadable_channels(weight) and merged(weight, 1, -1) is not None
