"""One way to run a grouped product between guard bands and compare it with a loop over the groups."""

import itertools
from dataclasses import dataclass, replace

import torch

from cute_kernels.gemm.grouped.call import Call, Operands
from cute_kernels.indexing import ceil_div
from cute_kernels.testing import (
    Guarded,
    Layout,
    Reference,
    activated_reference,
    assert_close,
    assert_equal,
    small_integers,
)
from tests.gemm.support import BF16, E4M3, filled
from tests.gemm.test_scaled import powers

ARCHS = ("sm_90a", "sm_100a")


def ends(sizes, device, dtype=torch.int32):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=dtype, device=device)


def bounds(offsets, rows):
    """Each group's rows: an offset counts as no less than those before it, and no more than there are rows."""
    clamped = itertools.accumulate((min(offset, rows) for offset in offsets.tolist()), max, initial=0)
    return [slice(*pair) for pair in itertools.pairwise(clamped)]


def scaled(x, scale):
    if scale is None:
        return x.double()
    for dim in range(-min(2, scale.ndim), 0):
        if scale.shape[dim] not in (1, x.shape[dim]):
            scale = scale.repeat_interleave(128, dim).narrow(dim, 0, x.shape[dim])
    return x.double() * scale


def scale_shapes(kind, rows, count, n, k):
    blocks = ceil_div(k, 128)
    return {
        "tensor": ((), (1,)),
        "row": ((rows, 1), (count, 1, n)),
        "block": ((rows, blocks), (count, blocks, ceil_div(n, 128))),
    }[kind]


def with_scales(product, kind="block"):
    shapes = scale_shapes(kind, product.a.shape[0], *(product.b.shape[dim] for dim in (0, 2, 1)))
    return replace(product, dtype=E4M3, scales=tuple(map(Layout.dense, shapes)))


def exact(a, b, offsets, index=None, bias=None, scale_a=None, scale_b=None):
    """The sums in float64, through differentiable torch calls."""
    a, b = scaled(a, scale_a), scaled(b, scale_b)
    if b.ndim == 2:
        parts = [a[:, group] @ b[group] for group in bounds(offsets, len(b))]
        return torch.stack(parts) if parts else a.new_zeros(0, len(a), b.shape[1])
    if index is not None:
        a = torch.cat([a, a.new_zeros(1, a.shape[1])])[index.where((index >= 0) & (index < len(a)), len(a))]
    parts = [a[group] @ b[g] + (0 if bias is None else bias[g]) for g, group in enumerate(bounds(offsets, len(a)))]
    return torch.cat([*parts, a.new_zeros(len(a) - sum(map(len, parts)), b.shape[2])])


@dataclass(frozen=True)
class Product:
    """The layouts and values of one call. `offsets` and `index` are given as they are passed."""

    a: Layout
    b: Layout
    offsets: tuple[int, ...]
    index: tuple[int, ...] | None = None
    bias: Layout | None = None
    activation: str | None = None
    dtype: torch.dtype = BF16
    out_dtype: torch.dtype = BF16
    index_dtype: torch.dtype = torch.int32
    scales: tuple[Layout, ...] = ()

    def check(self, device, config=None):
        """Small integers make every sum exact. The result starts as NaN, so each element must be written."""
        a, b = (filled(layout, self.dtype, device, seed).tensor for seed, layout in enumerate((self.a, self.b)))
        bias = self.bias and filled(self.bias, BF16, device, 2).tensor
        scales = [powers(layout, device, seed) for seed, layout in enumerate(self.scales)]
        offsets, index = (
            None if values is None else torch.tensor(values, dtype=self.index_dtype, device=device)
            for values in (self.offsets, self.index)
        )
        x = Operands(a, b, offsets, index, bias, *scales)
        expected = exact(*x)
        expected = activated_reference(Reference(expected), self.activation) if self.activation else expected
        out = Guarded(getattr(expected, "value", expected).shape, self.out_dtype, device=device)
        Call(x, self.activation, self.out_dtype, config).launches.run(out.tensor, *x)
        (assert_close if self.activation else assert_equal)(out.tensor, expected)
        out.check()


def rows(sizes, n, k, *, spare=0, k_major=True, bias=False, **options):
    """Dense operands for groups of these sizes, with `spare` rows after the last."""
    count = len(sizes)
    a, b = Layout.dense((sum(sizes) + spare, k)), Layout.dense((count, k, n), (0, 2, 1) if k_major else None)
    offsets = tuple(itertools.accumulate(sizes))
    return Product(a, b, offsets, bias=Layout.dense((count, n)) if bias else None, **options)


def sums(sizes, m, n, *, spare=0, **options):
    """The same for groups along K, laid out as for a weight gradient."""
    terms = sum(sizes) + spare
    offsets = tuple(itertools.accumulate(sizes))
    return Product(Layout.dense((m, terms), (1, 0)), Layout.dense((terms, n)), offsets, **options)


def layer(sizes, n, k, device, *, spare=0):
    """Operands, offsets and a bias whose sums are exact, and lie where activations bend."""
    shapes = ((sum(sizes) + spare, k), (len(sizes), n, k), (len(sizes), n))
    a, b, bias = (small_integers(shape, BF16, device=device, seed=seed) / 8 for seed, shape in enumerate(shapes))
    return a, b.mT, ends(sizes, device), bias
