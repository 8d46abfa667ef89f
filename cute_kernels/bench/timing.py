"""GPU time per call, from CUDA-graph replays over inputs that do not fit in L2."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from cute_kernels.indexing import ceil_div

ROUNDS = 9
IDLE_SECONDS = 0.02
_REPLAY_MICROSECONDS = 1000
# Inputs so small that there are more sets of them take less time on the GPU than on the host, cached or not.
_HOST_BOUND_SETS = 100

Inputs = tuple[torch.Tensor, ...]


def input_sets(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> list[Inputs]:
    """Sets of random tensors of these shapes that together take more than three times the L2 cache."""
    sizes = [ceil_div(math.prod(shape), 256) * 256 for shape in shapes]
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    count = max(2, 3 * l2_bytes // (sum(sizes) * dtype.itemsize) + 1)
    pools = [_random((count, size), dtype) for size in sizes]
    columns = [pool[:, : math.prod(shape)].unflatten(1, shape) for pool, shape in zip(pools, shapes, strict=True)]
    return list(zip(*(column.unbind() for column in columns), strict=True))


def _random(shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype, device="cuda")
    return torch.randn(shape, dtype=torch.bfloat16 if dtype.itemsize == 1 else dtype, device="cuda").to(dtype)


def _rotate(function: Callable[..., Any], sets: Sequence[Inputs], calls: int) -> None:
    for i in range(calls):
        function(*sets[i % len(sets)])


class Replay:
    """A CUDA graph of `calls` calls that rotate through the input sets."""

    def __init__(self, function: Callable[..., Any], sets: Sequence[Inputs], calls: int, pool: Any = None) -> None:
        self.graph, self.sets = torch.cuda.CUDAGraph(), sets  # The graph needs them to stay allocated.
        function(*sets[0])
        self.graph.capture_begin(pool)
        try:
            _rotate(function, sets, calls)
        finally:
            self.graph.capture_end()

    def __call__(self) -> None:
        self.graph.replay()


def microseconds(work: Callable[[], None], *, hide_submission: bool) -> float:
    """The GPU's time from the start of `work` to its end."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if hide_submission:
        torch.cuda._sleep(200_000)
    start.record()
    work()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)


def compare(
    contenders: Mapping[str, Callable[..., Any]], sets: Sequence[Inputs], floor: float, *, graphs: bool = True
) -> dict[str, float]:
    """Each contender's median microseconds per call. They take turns, with a pause that lets the clock recover.

    Without `graphs` the calls come from Python, and the time includes whatever the GPU waits for the host.
    """
    sets, overhead = (sets, 2) if graphs else (sets[:_HOST_BOUND_SETS], 10)
    calls = len(sets) * math.ceil(_REPLAY_MICROSECONDS / (len(sets) * (floor + overhead)))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        runs = {
            name: Replay(function, sets, calls) if graphs else partial(_rotate, function, sets, calls)
            for name, function in contenders.items()
        }
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(1 + ROUNDS):
            for name, work in runs.items():
                time.sleep(IDLE_SECONDS)
                times[name].append(microseconds(work, hide_submission=graphs) / calls)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def peak_bytes(function: Callable[..., Any], inputs: Inputs) -> int:
    """The most that one call holds of torch's allocator, its result included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    function(*inputs)
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


def host_microseconds(contenders: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Each contender's median wall time per call, in bursts of 200 calls."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + 3 * ROUNDS):
        for name, function in contenders.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                function()
            times[name].append((time.perf_counter() - start) / 200 * 1e6)
    return {name: statistics.median(values[1:]) for name, values in times.items()}
