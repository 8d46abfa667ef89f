"""Grouped products with bad offsets and indices, on tensors that fill their allocations exactly."""

import contextlib

import torch

import cute_kernels as ck
from cute_kernels.testing import assert_equal
from tests.gemm.grouped.support import exact
from tests.sanitizer.workload import DEVICE, values

OFFSETS = [(5, 5, 135, 136), (0, 0, 0, 0), (90, -3, 60, 2**31 - 1)]


def products(rows, n, k):
    a, b, bias = values(rows, k), values(4, n, k).mT, values(4, n)
    index = torch.arange(rows + 3, device=DEVICE) * 7 % (rows + 2) - 1
    for ends in OFFSETS:
        offsets = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
        assert_equal(ck.grouped_gemm(a, b, offsets, bias=bias), exact(a, b, offsets, None, bias))
        assert_equal(ck.grouped_gemm(a, b, offsets, index=index), exact(a, b, offsets, index))
        assert_equal(ck.grouped_gemm(a.T, a, offsets), exact(a.T, a, offsets))


if __name__ == "__main__":
    with contextlib.nullcontext() if DEVICE == "cuda" else ck.simulate("sm_90a"):
        products(139, 136, 72)
        products(139, 77, 99)
        if DEVICE == "cuda":
            products(8001, 2056, 136)
    print("all results are right")
