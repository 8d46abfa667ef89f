"""GPU time per call, from CUDA-graph replays over inputs that do not fit in L2."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cute_kernels.indexing import ceil_div

ROUNDS = 9
IDLE_SECONDS = 0.02
_REPLAY_MICROSECONDS = 1000

Inputs = tuple[torch.Tensor, ...]


def input_sets(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> list[Inputs]:
    """Sets of random tensors of these shapes that together take more than three times the L2 cache."""
    sizes = [ceil_div(math.prod(shape), 256) * 256 for shape in shapes]
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    count = max(2, 3 * l2_bytes // (sum(sizes) * dtype.itemsize) + 1)
    pools = [torch.randn(count, size, dtype=dtype, device="cuda") for size in sizes]
    columns = [pool[:, : math.prod(shape)].unflatten(1, shape) for pool, shape in zip(pools, shapes, strict=True)]
    return list(zip(*(column.unbind() for column in columns), strict=True))


class Replay:
    """A CUDA graph of `calls` calls that rotate through the input sets."""

    def __init__(self, function: Callable[..., Any], sets: Sequence[Inputs], calls: int, pool: Any = None) -> None:
        self.calls, self.graph = calls, torch.cuda.CUDAGraph()
        function(*sets[0])
        self.graph.capture_begin(pool)
        try:
            for i in range(calls):
                function(*sets[i % len(sets)])
        finally:
            self.graph.capture_end()

    def microseconds(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # A short spin keeps the GPU busy while the host submits the graph, so that the submission is not timed.
        torch.cuda._sleep(200_000)
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end) / self.calls


def compare(contenders: Mapping[str, Callable[..., Any]], sets: Sequence[Inputs], floor: float) -> dict[str, float]:
    """Each contender's median microseconds per call. They take turns, with a pause that lets the clock recover."""
    calls = len(sets) * math.ceil(_REPLAY_MICROSECONDS / (len(sets) * (floor + 2)))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        replays = {name: Replay(function, sets, calls) for name, function in contenders.items()}
        times: dict[str, list[float]] = {name: [] for name in replays}
        for _ in range(1 + ROUNDS):
            for name, replay in replays.items():
                time.sleep(IDLE_SECONDS)
                times[name].append(replay.microseconds())
    return {name: statistics.median(values[1:]) for name, values in times.items()}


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
