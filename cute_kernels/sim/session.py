"""The ways in: `simulate` for launches made through the library, and `run_ptx` for bare PTX."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from cute_kernels.runtime.device import Device, simulator
from primitives.drawing import Drawable, Picture

from . import program, scheduler
from .history import Timeline
from .launch import DEFAULT_BUDGET, DEFAULT_SM_COUNT, Dim, Launch, Options

Dims = int | Sequence[int]


@dataclass(frozen=True)
class LaunchRecord(Drawable):
    """A simulated launch that ran to its end."""

    kernel: str
    grid: Dim
    block: Dim
    cluster: Dim
    shared_bytes: int
    instructions: int
    """How many instructions were dispatched; one dispatch serves all threads that execute it together."""
    output: str
    """What the kernel printed."""
    ptx: str = field(repr=False)
    timeline: Timeline = field(repr=False)
    """What the first cluster, or the first batch of simple blocks, did."""

    def draw(self) -> Picture:
        return self.timeline.draw()


def run_ptx(
    ptx: str,
    grid: Dims,
    block: Dims,
    args: Sequence[Any],
    shared_bytes: int = 0,
    cluster: Dims = (1, 1, 1),
    *,
    memory: Sequence[torch.Tensor] = (),
    kernel: str | None = None,
    label: str | None = None,
    sm_count: int = DEFAULT_SM_COUNT,
    seed: int = 0,
    checks: bool = True,
    budget: int = DEFAULT_BUDGET,
    global_races: bool = False,
) -> LaunchRecord:
    """Run a kernel of a PTX module on the CPU. Raises `Finding` for a defect in it.

    `args` has one entry per parameter: a CPU tensor (passed as its address), a number, a tensor map, or the bytes of a
    struct. The kernel may touch those tensors, the tensors of those maps, and any others listed in `memory`. `kernel`
    picks the entry point if there are several, and `label` is a shorter name for it in findings and timelines. The
    other options are those of `simulate`.
    """
    compiled = program.load(ptx, kernel, label)
    launch = Launch(compiled, Options(sm_count, seed, checks, budget, global_races), grid, block, cluster, shared_bytes)
    mapped = [getattr(each, "source", None) for each in args]
    launch.bind(args, [*memory, *(each for each in mapped if isinstance(each, torch.Tensor))])
    executed, timeline = scheduler.run(launch)
    launch.unbind()
    shape = launch.grid, launch.block, launch.cluster
    return LaunchRecord(compiled.kernel.name, *shape, shared_bytes, executed, "".join(launch.output), ptx, timeline)


class Simulation:
    """A simulated GPU. `launches` lists what has run on it."""

    def __init__(self, arch: str, options: Options) -> None:
        if not isinstance(arch, str) or not re.fullmatch(r"sm_\d{2,3}[af]?", arch):
            raise ValueError(f"arch is {arch!r}; pass a target such as 'sm_80', 'sm_90a' or 'sm_100a'")
        self.arch = arch
        self.sm_count = options.sm_count
        self.options = options
        self.launches: list[LaunchRecord] = []

    def run(
        self,
        ptx: str,
        grid: Dims,
        block: Dims,
        args: Sequence[Any],
        shared_bytes: int,
        cluster: Dims,
        memory: Sequence[torch.Tensor],
        label: str | None = None,
    ) -> LaunchRecord:
        """`run_ptx` with this simulation's options."""
        record = run_ptx(
            ptx, grid, block, args, shared_bytes, cluster, memory=memory, label=label, **vars(self.options)
        )
        self.launches.append(record)
        return record

    def launch(self, launch: Any, ptx: str, tensors: Sequence[torch.Tensor]) -> None:
        """Run a `cute_kernels.Launch`. One that takes its shared memory from the DSL's allocator gets all there is."""
        shared = Device(self.arch, self.sm_count).shared_bytes if launch.shared_bytes is None else launch.shared_bytes
        self.run(
            ptx, launch.grid, launch.block, launch.parameters(tensors), shared, launch.cluster, tensors, launch.name
        )


@contextmanager
def simulate(
    arch: str = "sm_90a",
    *,
    sm_count: int = DEFAULT_SM_COUNT,
    seed: int = 0,
    checks: bool = True,
    budget: int = DEFAULT_BUDGET,
    global_races: bool = False,
) -> Iterator[Simulation]:
    """Compile kernels for `arch` and run their PTX on CPU tensors, raising `Finding` for any defect.

    `sm_count` is the size of the simulated GPU. `seed` fixes the order of warpgroups and of asynchronous work.
    `checks=False` skips the search for races and missing fences. A warp that executes more than `budget` instructions
    is stopped. `global_races` also searches for races between blocks in global memory, harmless ones included.
    """
    simulation = Simulation(arch, Options(sm_count, seed, checks, budget, global_races))
    token = simulator.set(simulation)
    try:
        yield simulation
    finally:
        simulator.reset(token)
