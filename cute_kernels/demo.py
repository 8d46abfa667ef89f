"""The `demo` command: one checked product, on the GPU if there is one and otherwise in the simulator."""

import contextlib

import torch

from cute_kernels.bench import timing
from cute_kernels.bench.gemm_cases import GemmCase
from cute_kernels.gemm.api import gemm
from cute_kernels.gemm.architectures import SUPPORTED
from cute_kernels.runtime.device import device_of
from cute_kernels.sim import simulate
from cute_kernels.testing import assert_close, matmul_reference, random_values


def run() -> None:
    on_gpu = torch.cuda.is_available() and device_of(probe=torch.empty(0, device="cuda")).sm in SUPPORTED
    device, (m, n, k) = ("cuda", (1000, 4096, 4096)) if on_gpu else ("cpu", (200, 256, 320))
    where = (
        torch.cuda.get_device_name()
        if on_gpu
        else "the CPU, which simulates the sm_90a kernel's PTX (no supported GPU)"
    )
    print(f"ck.gemm(x, weight.T, bias=bias), bfloat16, {m}×{n}×{k}, on {where}")
    shapes = enumerate([(m, k), (n, k), (n,)])
    x, weight, bias = (random_values(shape, torch.bfloat16, device=device, seed=seed) for seed, shape in shapes)
    with contextlib.nullcontext() if on_gpu else simulate("sm_90a"):
        result = gemm(x, weight.T, bias=bias)
    assert_close(result, matmul_reference(x, weight.T).plus(bias))
    print("The result agrees with torch in float64.")
    if on_gpu:
        case = GemmCase(m, n, k)
        for name, time in timing.compare({"ck.gemm": gemm, "torch.matmul": torch.matmul}, case.inputs(), 50).items():
            print(f"{name:>12}: {time:6.1f} µs, {case.flops / time / 1e6:.0f} TFLOP/s")
