"""Every op at three sizes outside the standard cases. A large case has about ten times the work of the usual one."""

import torch

from cute_kernels.bench.case import Case
from cute_kernels.bench.chained_cases import ChainedCase
from cute_kernels.bench.conv_cases import ConvCase
from cute_kernels.bench.fused_cases import FusedCase
from cute_kernels.bench.gemm_cases import GemmCase
from cute_kernels.bench.grouped_cases import GroupedCase
from cute_kernels.bench.mla_cases import DenseCase, PrefillCase, SparseDecodeCase
from cute_kernels.bench.movement_cases import GatherCase, PermuteCase, ScatterCase
from cute_kernels.bench.typed_cases import TypedCase

SIZES = ("tiny", "usual", "large")

_OPS: tuple[tuple[Case, ...], ...] = (
    (GemmCase(40, 328, 200), GemmCase(5000, 5120, 3584), GemmCase(50000, 5120, 3584)),
    (GemmCase(3, 520, 392), GemmCase(24, 13824, 5120), GemmCase(24, 138240, 5120)),
    (
        FusedCase("swiglu", 40, 640, 256),
        FusedCase("swiglu", 3000, 11008, 2560),
        FusedCase("swiglu", 30000, 11008, 2560),
    ),
    (
        TypedCase("float32", 40, 336, 208),
        TypedCase("float32", 3000, 2560, 1536),
        TypedCase("float32", 30000, 2560, 1536),
    ),
    (
        TypedCase("fp8 row", 40, 336, 208),
        TypedCase("fp8 row", 5000, 5120, 3584),
        TypedCase("fp8 row", 50000, 5120, 3584),
    ),
    (ChainedCase(300, 64, 96, 64), ChainedCase(150000, 96, 192, 96), ChainedCase(1500000, 96, 192, 96)),
    (GroupedCase(6, 10, 320, 256), GroupedCase(48, 400, 1408, 2560), GroupedCase(48, 4000, 1408, 2560)),
    (ConvCase((2, 64, 300), 96), ConvCase((24, 384, 2500), 512), ConvCase((240, 384, 2500), 512)),
    (ConvCase((2, 32, 20, 20), 64), ConvCase((40, 192, 48, 48), 320), ConvCase((400, 192, 48, 48), 320)),
    (ConvCase((1, 32, 4, 12, 12), 32), ConvCase((2, 96, 12, 80, 80), 96), ConvCase((20, 96, 12, 80, 80), 96)),
    tuple(PermuteCase(shape, (0, 2, 1)) for shape in ((6, 72, 200), (24, 3000, 1800), (240, 3000, 1800))),
    (GatherCase(100, 3000, 264), GatherCase(90000, 150000, 1280), GatherCase(900000, 1500000, 1280)),
    (ScatterCase(100, 300, 264), ScatterCase(50000, 12000, 2560), ScatterCase(500000, 120000, 2560)),
    tuple(ScatterCase(*shape, torch.float32) for shape in ((100, 300, 24), (10**6, 10**5, 96), (10**7, 10**6, 96))),
    (PrefillCase(8, 1000, 64, 128), PrefillCase(1500, 20000, 64, 1024), PrefillCase(15000, 20000, 64, 1024)),
    (DenseCase(2, 1, 32, 200, True), DenseCase(48, 1, 32, 6000, True), DenseCase(96, 1, 32, 30000, True)),
    (SparseDecodeCase(2, 1, 64, 128), SparseDecodeCase(80, 1, 64, 1536), SparseDecodeCase(400, 2, 64, 1536)),
)


def cases(size: str) -> list[Case]:
    return [sized[SIZES.index(size)] for sized in _OPS]
