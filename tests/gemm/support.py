"""One way to run a product between guard bands and compare it with torch."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.testing import Guarded, Layout, assert_equal, matmul_reference, small_integers
from cute_kernels.testing import strategies as cks

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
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

    def check(self, device, config=None):
        """Small integers make every sum exact, so the result must be torch's, rounded once."""
        a, b = filled(self.a, self.dtype, device, 1), filled(self.b, self.dtype, device, 2)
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
def products(draw, *, largest, depth, dtype=None, out_dtype=None, bias=None, batches=2):
    """Any shapes that torch.matmul takes, in any layout. What is None is drawn."""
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

    def layout(shape, **options):
        return draw(cks.layouts(shape, align=draw(st.sampled_from([8, 8, 1])) if shape else 1, **options))

    a, b = operand((m, k)), operand((k, n))
    result = torch.matmul(torch.empty(a, device="meta"), torch.empty(b, device="meta")).shape
    dtype = dtype or draw(st.sampled_from([BF16, FP16]))
    return Product(
        layout(a),
        layout(b),
        layout(result, writable=True) if draw(st.booleans()) else None,
        layout((n if len(b) > 1 else 1,)) if (draw(st.booleans()) if bias is None else bias) else None,
        dtype,
        out_dtype or draw(st.sampled_from([dtype, FP32])),
        dtype,
    )
