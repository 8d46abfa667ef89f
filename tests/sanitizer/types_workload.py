"""float32, 8-bit and scaled products, on ragged tensors that fill their allocations exactly."""

import contextlib

import torch

import cute_kernels as ck
from cute_kernels import GemmConfig, Tiling
from cute_kernels.testing import assert_equal, float32_precision, matmul_reference, scaled_reference
from tests.sanitizer.workload import DEVICE, values


def products(m, n, k):
    for dtype, level in ((torch.float32, "highest"), (torch.float32, "high"), (torch.int8, "highest")):
        a, b = values(m, k, dtype=dtype), values(k, n, dtype=dtype)
        with float32_precision(level):
            assert_equal(ck.gemm(a, b), matmul_reference(a, b))


def scaled(config):
    a, b = values(130, 304, dtype=torch.float8_e4m3fn), values(136, 304, dtype=torch.float8_e4m3fn).T
    for shapes in (((130, 1), (1, 136)), ((130, 3), (3, 2))):
        scales = [values(*shape, dtype=torch.float32) for shape in shapes]
        assert_equal(ck.scaled_gemm(a, b, *scales, config=config), scaled_reference(a, b, *scales))


if __name__ == "__main__":
    with contextlib.nullcontext() if DEVICE == "cuda" else ck.simulate("sm_90a"):
        products(131, 77, 99)
        for config in (
            None,
            GemmConfig(Tiling(128, 192), (2, 1)),
            GemmConfig(Tiling(64, 16, 128, swap=True), global_split=2),
        ):
            scaled(config)
    print("all results are right")
