"""Every kind of kernel on ragged tensors that fill their allocations exactly, so that any overrun is an error."""

import contextlib

import torch

import cute_kernels as ck
from cute_kernels import GemmConfig, Tiling
from cute_kernels.testing import assert_equal, matmul_reference, small_integers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRODUCTS = [
    ((130, 136, 72), None),
    ((131, 77, 99), None),
    ((70, 90, 0), None),
    ((3, 200, 1000), GemmConfig(Tiling(64, 16, 128, swap=True), cluster_split=3, prefetch=1 << 16)),
    ((130, 136, 520), GemmConfig(Tiling(128, 128), (2, 1), cluster_split=2, global_split=2)),
    ((300, 520, 136), GemmConfig(Tiling(128, 256, schedule="overlapped"), (2, 2), prefetch=1 << 16)),
    ((300, 261, 136), GemmConfig(Tiling(128, 128, schedule="pingpong"), (1, 3))),
    ((301, 136, 136), GemmConfig(Tiling(128, 160, swap=True), (1, 2), width=104)),
    ((1100, 520, 136), GemmConfig(Tiling(64, 96, swap=True), global_split=2, width=72)),
    ((130, 136, 72), GemmConfig(Tiling(128, 64, schedule="multistage"))),
]


def values(*shape, dtype=torch.bfloat16, limit=3):
    return small_integers(shape, dtype, device=DEVICE, seed=sum(shape), limit=limit)


def products():
    for (m, n, k), config in PRODUCTS:
        a, b, bias = values(m, k), values(n, k).T, values(n)
        assert_equal(ck.gemm(a, b, bias=bias, config=config), matmul_reference(a, b).plus(bias))
    a, b, c = values(130, 72, limit=1), values(72, 40, limit=1), values(40, 24)
    assert_equal(ck.chained_gemm(a, b, c, "relu"), (a.double() @ b.double()).relu() @ c.double())


def movement():
    for shape, dims in [((1032, 776), (1, 0)), ((5, 3, 301, 77), (0, 2, 3, 1)), ((7, 9, 72), (1, 0, 2))]:
        x = values(*shape)
        assert torch.equal(ck.permute(x, dims), x.permute(dims))
    for rows, count, width in [
        (50, 130, 37),
        (300, 3000, 24),
        (100, 3000, 264),
        *[(99, 26001, 512), (90001, 40001, 136), (70001, 17001, 9), (400, 301, 136)] * (DEVICE == "cuda"),
    ]:
        x, index = values(rows, width), (torch.arange(count, device=DEVICE) * 7) % (rows + 2) - 1
        valid = (index >= 0) & (index < rows)
        picked = ck.gather_rows(x, index)
        assert torch.equal(picked, x[index.clamp(0, rows - 1)] * valid[:, None])
        for dtype in (torch.bfloat16, torch.float32):
            expected = x.double().index_add(0, index[valid], picked[valid].double())
            assert_equal(ck.scatter_add_rows(x.to(dtype, copy=True), index, picked.to(dtype)), expected)


if __name__ == "__main__":
    with contextlib.nullcontext() if DEVICE == "cuda" else ck.simulate("sm_90a"):
        products()
        movement()
    print("all results are right")
