"""The launches of a convolution."""

from dataclasses import replace
from functools import partial

from cute_kernels.conv import cost, fold
from cute_kernels.conv.gather import gathered_pixels
from cute_kernels.conv.geometry import CHUNK, Axis, Convolution, thinned
from cute_kernels.conv.im2col import Filters, Pixels
from cute_kernels.conv.patch_pipeline import PatchPipeline
from cute_kernels.conv.patches import Patches, TiledOutput, sides, tiled_pixels
from cute_kernels.conv.route import Route, as_product, repacked
from cute_kernels.gemm.plan import Planner
from cute_kernels.gemm.problem import Problem
from cute_kernels.movement import copies
from cute_kernels.runtime.device import Device
from primitives import View

# With fewer, a plain copy would write only a part of most sectors.
_FEW_CHANNELS = 16


def plan(conv: Convolution, device: Device) -> Planner:
    if 0 in conv.out.shape:
        return Planner(device, None, ())
    if conv.channels == 0:
        axes = tuple(Axis(axis.outputs) for axis in conv.axes)
        nothing = conv.x.restride((*conv.out.shape[:-1], 0), (0,) * len(conv.x.shape))
        return follow(replace(conv, x=nothing, axes=axes), Route("product"), device)
    conv = thinned(conv)
    return follow(conv, cost.choose(conv, device), device)


def follow(conv: Convolution, route: Route, device: Device) -> Planner:
    """The launches by a given route, which must be one that can take the convolution."""
    planner, packed = Planner(device, route.config, ()), repacked(conv, route)
    folded = conv.axes[len(conv.axes) - route.folds :]
    if _is_new(planner, packed.x, conv.x):
        if folded or conv.channels < _FEW_CHANNELS:
            planner.copies.append(fold.launch(conv.x, folded, packed.x))
        else:
            planner.copies += copies.copy(conv.x, packed.x, device)
    if _is_new(planner, packed.weight, conv.weight):
        if folded or conv.channels % CHUNK:
            whole = [Axis(axis.taps, axis.taps) for axis in (conv.axes if route.method == "gather" else folded)]
            planner.copies.append(fold.launch(conv.weight, whole, packed.weight, packed.channels))
        else:
            planner.copies += copies.copy(conv.weight, packed.weight, device)
    if conv.residual and packed.residual and _is_new(planner, packed.residual, conv.residual):
        planner.copies += copies.copy(conv.residual, packed.residual, device)
    planner.add(_with_pieces(as_product(packed, route.method), packed, route))
    if _is_new(planner, packed.out, conv.out):
        planner.products += copies.copy(packed.out, conv.out, device)
    return planner


def _is_new(planner: Planner, view: View, original: View) -> bool:
    """Whether the view is of a buffer, which it then reserves."""
    if view.source is not original.source:
        planner.buffers[view.source] = view.shape[0] * view.strides[0] * view.itemsize
    return view.source is not original.source


def _with_pieces(problem: Problem, conv: Convolution, route: Route) -> Problem:
    if route.method == "product":
        return problem
    if route.method == "gather":
        return replace(problem, make_a=partial(gathered_pixels, conv))
    problem = replace(problem, make_b=partial(Filters.of, conv))
    if route.method == "im2col":
        return replace(problem, make_a=partial(Pixels.of, conv))
    assert route.config is not None
    pixels = sides(route.config.tiling)[0]
    a, out = (v.restride((1, tiled_pixels(conv, pixels), v.shape[-1]), v.strides) for v in (problem.a, problem.out))
    return replace(
        problem,
        a=a,
        out=out,
        make_a=partial(Patches.of, conv),
        make_output=partial(TiledOutput.of, conv, pixels),
        make_pipeline=partial(PatchPipeline.around, conv),
    )
