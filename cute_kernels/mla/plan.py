"""The launches of a call: copies of what TMA cannot read, the attention kernel, and the merge."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cute_kernels.mla import architectures, merge
from cute_kernels.mla.keys import RUN
from cute_kernels.mla.partition import Partition
from cute_kernels.mla.problem import Problem
from cute_kernels.mla.results import Outputs, Statistics, partial_rows
from cute_kernels.movement import copies
from cute_kernels.movement.scratch import Scratch
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.launch import Launch, Placeholder
from cute_kernels.runtime.plans import contiguous_strides
from cute_kernels.runtime.sequence import LaunchSequence
from primitives import View


def plan(problem: Problem, arguments: Sequence[Placeholder], device: Device) -> LaunchSequence:
    """Here `q` and `cache` may still have any layout, and the cache no pages."""
    attend, scratch = architectures.kernel(device), Scratch()
    if 0 in problem.out.shape:
        return LaunchSequence([], arguments, {}, device)
    launches: list[Launch] = []
    q, cache = (_readable(view, launches, scratch, device) for view in (problem.q, problem.cache))
    if 0 in cache.shape:
        cache = replace(q, dtype=cache.dtype).restride((1, RUN, *cache.shape[2:]), (0, 0, 0, 1))
        problem = replace(problem, pages=0)
    problem = replace(problem, q=q, cache=cache)

    partition = Partition.of(problem, device.sm_count, scratch)
    statistics, partial = Statistics.of(problem, partition, scratch), partial_rows(problem, partition, scratch)
    launches.append(attend(problem, partition, statistics, Outputs.of(problem, partition, partial)))
    if partition.entries:
        launches.append(merge.launch(problem, partition, statistics, partial))
    return LaunchSequence(launches, arguments, scratch.buffers(), device)


def _readable(view: View, launches: list[Launch], scratch: Scratch, device: Device) -> View:
    """The view, or a copy of it if its rows are not contiguous or do not start on 16 bytes."""
    pitches = [stride * view.itemsize for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
    if view.strides[-1] == 1 and all(nbytes % 16 == 0 for nbytes in (view.address, *pitches[:-1])):
        return view
    copy = scratch.array(view.dtype, math.prod(view.shape)).restride(view.shape, contiguous_strides(view.shape))
    launches += copies.copy(view, copy, device)
    return copy
