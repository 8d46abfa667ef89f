"""The launches of a chained product: one fused kernel where the GPU has one, and otherwise two products."""

from dataclasses import replace

from cute_kernels.gemm import architectures, shapes
from cute_kernels.gemm.chained import blackwell, hopper
from cute_kernels.gemm.chained.chain import Chain
from cute_kernels.gemm.plan import Planner
from cute_kernels.gemm.problem import transposed
from cute_kernels.indexing import round_up
from cute_kernels.runtime import checks
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Placeholder
from cute_kernels.runtime.plans import contiguous_strides
from primitives import View

_FUSED = dict.fromkeys(architectures.HOPPER, hopper.launch) | dict.fromkeys(architectures.BLACKWELL, blackwell.launch)


def plan(a: View, b: View, c: View, out: View, activation: str | None, device: Device) -> Planner:
    planner = Planner(device, None, ())
    if 0 in out.shape:
        return planner
    if device.arch not in _FUSED or 0 in b.shape:
        _add_two_products(planner, a, b, c, out, activation)
        return planner
    for problem in shapes.problems(a, b, out, None):
        batch = problem.batch
        last = transposed(c.restride((*batch, *c.shape), (0,) * len(batch) + c.strides))
        left, right, last = planner.loadable(problem.a, problem.b, last)
        chain = Chain.of(replace(problem, a=left, b=right), last, activation, device.sm_count)
        planner.products.append(_FUSED[device.arch](chain))
    return planner


def _add_two_products(planner: Planner, a: View, b: View, c: View, out: View, activation: str | None) -> None:
    """The hidden rows are padded so that they need no repack, which would run before they are written."""
    rows, width, buffer = a.shape[:-1], b.shape[1], Placeholder()
    hidden = View(0, a.dtype, (*rows, width), contiguous_strides((*rows, round_up(width, 8))), buffer)
    if width:
        planner.buffers[buffer] = round_up(checks.span(hidden), 16)
        for problem in shapes.problems(a, b, hidden, None):
            planner.add(replace(problem, activation=activation))
    for problem in shapes.problems(hidden, c, out, None):
        planner.add(problem)
