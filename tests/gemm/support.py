"""One way to run a product between guard bands and compare it with torch."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.gemm import architectures
from cute_kernels.testing import Guarded, Layout, assert_equal, matmul_reference, small_integers
from cute_kernels.testing import strategies as cks

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2, INT8, UINT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8
ARCHS = ("sm_90a", "sm_100a", "sm_80")

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")]


@dataclass(frozen=True)
class Product:
    """The layouts and types of one call. Without `out`, the op allocates the result."""

    a: Layout
    b: Layout
    out: Layout | None = None
    bias: Layout | None = None
    dtype: torch.dtype = BF16
    out_dtype: torch.dtype = BF16
    bias_dtype: torch.dtype = BF16
    b_dtype: torch.dtype | None = None

    def check(self, device, config=None):
        """Small integers make every sum exact, so the result must be torch's, rounded once."""
        a, b = filled(self.a, self.dtype, device, 1), filled(self.b, self.b_dtype or self.dtype, device, 2)
        bias = self.bias and filled(self.bias, self.bias_dtype, device, 3)
        out = self.out and Guarded(self.out, self.out_dtype, device=device)
        options = {"bias": bias and bias.tensor, "out": out and out.tensor, "out_dtype": self.out_dtype}
        result = ck.gemm(a.tensor, b.tensor, config=config, **options)
        expected = matmul_reference(a.tensor, b.tensor).value
        if bias:
            expected = expected + (bias.tensor if b.tensor.ndim > 1 else bias.tensor[0])
        assert result.dtype == self.out_dtype
        assert result is out.tensor if out else result.is_contiguous()
        assert_equal(result, expected)
        for guarded in filter(None, (a, b, bias, out)):
            guarded.check()


def filled(layout, dtype, device, seed):
    return Guarded(layout, dtype, device=device, values=small_integers(layout.shape, dtype, device=device, seed=seed))


def plain(m, n, k, majors="nt", *, pitch=8, bias=False, **types):
    """Dense matrices with padded rows. "n" is row-major and "t" transposed, for a, b and (if given) out."""
    shapes = zip([(m, k), (k, n), (m, n)], majors + "n", strict=False)
    a, b, out = (Layout.dense(shape, (0, 1) if major == "n" else (1, 0), pitch=pitch) for shape, major in shapes)
    return Product(a, b, out, Layout.dense((n,)) if bias else None, **types)


def operands(m, n, k, device, fill=small_integers):
    return fill((m, k), BF16, device=device, seed=1), fill((n, k), BF16, device=device, seed=2).T


@st.composite
def views(draw, shape, major=None, **options):
    """Any layout. A `major`, "n" or "t", fixes the innermost dimension, and so much of the kernel to compile."""
    align = draw(st.sampled_from([16, 8, 1])) if shape else 1
    if major is None or len(shape) < 2:
        return draw(cks.layouts(shape, align=align, **options))
    others = list(range(len(shape)))
    innermost = others.pop(-1 if major == "n" else -2)
    order = [*draw(st.permutations(others)), innermost]
    stored = draw(cks.layouts([shape[dim] for dim in order], align=align, permuted=False, **options))
    return Layout(tuple(shape), tuple(stored.strides[order.index(dim)] for dim in range(len(shape))), stored.offset)


@st.composite
def products(draw, *, largest, depth, dtype, out_dtype, bias, majors=(None,) * 3, batches=1, b_dtype=None):
    """Any shapes that torch.matmul takes, in any layout with these `majors` for a, b and out."""
    m, n, k = (
        draw(cks.sizes(minimum=draw(st.sampled_from([1] * 15 + [0])), maximum=top)) for top in (largest, largest, depth)
    )
    batch = draw(st.lists(st.integers(1, 3), max_size=batches))
    if len(batch) > 1:
        m, n = min(m, 140), min(n, 140)

    def operand(matrix):
        if draw(st.integers(0, 11)) == 11:
            return (k,)
        kept = batch[draw(st.integers(0, len(batch))) if draw(st.booleans()) else 0 :]
        return (*(1 if draw(st.integers(0, 3)) == 3 else size for size in kept), *matrix)

    a, b = operand((m, k)), operand((k, n))
    result = torch.matmul(torch.empty(a, device="meta"), torch.empty(b, device="meta")).shape
    return Product(
        draw(views(a, majors[0])),
        draw(views(b, majors[1])),
        draw(views(result, majors[2], writable=True)) if majors[2] == "t" or draw(st.booleans()) else None,
        draw(views((n if len(b) > 1 else 1,))) if bias else None,
        dtype,
        out_dtype,
        dtype if dtype.itemsize > 1 else BF16,
        b_dtype,
    )


def epilogue_paths(backend):
    """(K, config) for each way in which sums reach the output: direct, K = 0, swapped, and both splits."""
    own = architectures.schedules(backend.arch)[0]
    tiling = ck.Tiling(128, 32, schedule=own)
    paths = [(72, ck.GemmConfig(tiling)), (0, None), (136, ck.GemmConfig(tiling, global_split=2))]
    paths.append((72, ck.GemmConfig(ck.Tiling(128, 32, schedule=own, swap=True))))
    return [*paths, (136, ck.GemmConfig(tiling, cluster_split=2))] if tiling.sums_in_cluster else paths


def layer(m, n, k, device):
    """Operands and a bias whose sums are exact, and lie where activations bend."""
    a, b = operands(m, n, k, device)
    return a / 8, b / 8, small_integers((n,), BF16, device=device, seed=3) / 4


@st.composite
def launches(draw, tiling):
    shapes = [(1, 1), (2, 1), (1, 2), (2, 2), (3, 1), (1, 4), (4, 2)][: 1 if tiling.schedule == "multistage" else None]
    multicast = draw(st.sampled_from([shape for shape in shapes if shape[0] % tiling.cta_group == 0]))
    most = 8 // (multicast[0] * multicast[1]) if tiling.sums_in_cluster else 1
    return ck.GemmConfig(
        tiling,
        multicast,
        cluster_split=draw(st.integers(1, most)),
        global_split=draw(st.sampled_from([1, 1, 2, 5])),
        stages=draw(st.sampled_from([32, 2, 3])),
        band=draw(st.integers(1, 4)),
        prefetch=draw(st.sampled_from([0, 1 << 16])),
        evict_output=draw(st.booleans()),
    )
