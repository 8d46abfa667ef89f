"""Costs on the CPU: an eager or compiled call, compiling, loading from the cache, and simulating."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cute_kernels.bench import timing
from cute_kernels.gemm.api import gemm
from cute_kernels.sim import simulate


def _operands(m: int, n: int, k: int, device: str = "cuda") -> tuple[torch.Tensor, torch.Tensor]:
    a, b = (torch.randn(rows, k, dtype=torch.bfloat16, device=device) for rows in (m, n))
    return a, b.mT


def _seconds(function: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _quack() -> Callable[..., Any]:
    from quack.gemm_interface import gemm as quack_gemm

    return lambda a, b: quack_gemm(a, b, tuned=False)


def _first_calls(library: str, cache: str) -> list[float]:
    """In a new process: the seconds for a first product, and for two more that need other kernels."""
    environment = {**os.environ, "CUTE_KERNELS_CACHE_DIR": cache, "QUACK_CACHE_DIR": cache}
    command = [sys.executable, "-m", __name__, library]
    output = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def gpu_costs(with_quack: bool) -> dict[str, float]:
    with_quack = with_quack and importlib.util.find_spec("quack") is not None
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = _first_calls("ours", cache), _first_calls("ours", cache)
        costs = {
            "first GEMM, empty cache, s": cold[0],
            "further kernel, small tile, s": cold[1],
            "further kernel, large tile, s": cold[2],
            "first GEMM, warm cache, ms": 1000 * warm[0],
            "load of a further cached kernel, ms": 1000 * max(warm[1:]),
        }
        if with_quack:
            costs["first GEMM, empty cache, quack, s"] = _first_calls("quack", cache)[0]
    a, b = _operands(256, 256, 256)
    gemm(a, b)
    contenders = {"ours": lambda: gemm(a, b), "torch": lambda: torch.mm(a, b)}
    if with_quack:
        quack = _quack()
        contenders["quack"] = lambda: quack(a, b)
    calls = {"eager call": contenders, "compiled call": _compiled(a, b), "forward and backward": _training(a, b)}
    for call, functions in calls.items():
        costs |= {f"{call} at 256³, {name}, µs": us for name, us in timing.host_microseconds(functions).items()}
    return costs


def _compiled(a: torch.Tensor, b: torch.Tensor) -> dict[str, Callable[[], Any]]:
    functions = {"ours": lambda a, b: gemm(a, b), "torch": lambda a, b: torch.mm(a, b)}
    return {name: partial(torch.compile(function, fullgraph=True), a, b) for name, function in functions.items()}


def _training(a: torch.Tensor, b: torch.Tensor) -> dict[str, Callable[[], Any]]:
    leaves, gradient = [operand.detach().requires_grad_() for operand in (a, b)], gemm(a, b)

    def step(product: Callable[..., torch.Tensor]) -> Any:
        return torch.autograd.grad(product(*leaves), leaves, gradient)

    return {"ours": partial(step, gemm), "torch": partial(step, torch.mm)}


def simulator_costs() -> dict[str, float]:
    """Compiled products with the checks on. Each has 8 times the work of the one before."""
    costs = {}
    with simulate("sm_90a"):
        for size in (256, 512, 1024):
            operands = _operands(size, size, size, "cpu")
            gemm(*operands)
            costs[f"simulated GEMM at {size}³, s"] = _seconds(gemm, *operands)
    return costs


if __name__ == "__main__":
    shapes = [(256, 256, 256)] if sys.argv[1] == "quack" else [(256, 256, 256), (1, 4096, 4096), (4096, 4096, 4096)]
    product, inputs = _quack() if sys.argv[1] == "quack" else gemm, [_operands(*shape) for shape in shapes]
    torch.empty(2**26, dtype=torch.uint8, device="cuda")  # The results then need no memory from the driver.
    torch.cuda.synchronize()
    print(json.dumps([_seconds(product, *pair) for pair in inputs]))
