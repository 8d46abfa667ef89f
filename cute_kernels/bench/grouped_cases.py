"""The grouped products that the benchmark times."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cute_kernels.bench.timing import Inputs, input_sets
from cute_kernels.bench.typed_cases import BYTE_COST
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.gemm.grouped.api import grouped_gemm
from cute_kernels.indexing import ceil_div
from cute_kernels.testing import Reference, activated_reference, assert_close, matmul_reference, scaled_reference

KINDS = ("nt", "nn", "along k", "gathered swiglu", "fp8 rows", "fp8 blocks")
_CHOICES = 4


@dataclass(frozen=True)
class GroupedCase:
    """`groups` experts in bfloat16, to which `groups × rows` rows are routed at random.

    An expert's chance is uniform within `spread` of the mean. The kinds are the products of a training step: "nt" with
    weights [n, k], "nn" with weights [k, n], the weight gradient "along k", and "gathered swiglu", which takes its rows
    through an index from a quarter as many. The fp8 kinds are "nt" with row or block scales; torch has only the first.
    """

    groups: int
    rows: int
    n: int
    k: int
    kind: str = "nt"
    spread: float = 0.0

    @property
    def name(self) -> str:
        words = [self.kind] * (self.kind != "nt") + [f"spread {self.spread:g}"] * (self.spread > 0)
        return " ".join([f"grouped {self.groups} of {self.rows}x{self.n}x{self.k}", *words])

    @property
    def _total(self) -> int:
        return self.groups * self.rows

    @property
    def _sizes(self) -> list[int]:
        generator = torch.Generator().manual_seed(0)
        chances = 1 + self.spread * (2 * torch.rand(self.groups, generator=generator) - 1)
        routed = torch.multinomial(chances, self._total, replacement=True, generator=generator)
        return routed.bincount(minlength=self.groups).tolist()

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        """Those of the two inputs as they are stored, and of the result."""
        rows, weights, results = (self._total, self.k), (self.groups, self.n, self.k), (self._total, self.n)
        return {
            "nn": [rows, (self.groups, self.k, self.n), results],
            "along k": [results, rows, weights],
            "gathered swiglu": [(math.ceil(self._total / _CHOICES), self.k), weights, (self._total, self.n // 2)],
        }.get(self.kind, [rows, weights, results])

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.kind.startswith("fp8") else torch.bfloat16

    @property
    def flops(self) -> int:
        return round(2 * self._total * self.n * self.k * (1 if self._dtype.itemsize == 2 else BYTE_COST))

    @property
    def nbytes(self) -> int:
        unread = 0 if self.kind == "along k" else self._sizes.count(0) * self.n * self.k
        a, b, result = map(math.prod, self._shapes)
        return self._dtype.itemsize * (a + b - unread) + 2 * result

    def inputs(self) -> list[Inputs]:
        extra = [torch.tensor(self._sizes, device="cuda").cumsum(0).int()]
        if self.kind == "gathered swiglu":
            extra.append(torch.randperm(self._total, device="cuda") // _CHOICES)
        elif self.kind.startswith("fp8"):
            depth, cols = (ceil_div(self.k, 128), ceil_div(self.n, 128)) if "blocks" in self.kind else (1, self.n)
            extra += [torch.rand(shape, device="cuda") for shape in ((self._total, depth), (self.groups, depth, cols))]
        sets = input_sets(self._shapes[:2], self._dtype)
        return [(a.T if self.kind == "along k" else a, b if self._as_stored else b.mT, *extra) for a, b in sets]

    @property
    def _as_stored(self) -> bool:
        return self.kind in ("nn", "along k")

    def ours(self, *inputs: Tensor, config: GemmConfig | None = None) -> Tensor:
        a, b, offsets, *more = inputs
        if self.kind == "gathered swiglu":
            return grouped_gemm(a, b, offsets, index=more[0], activation="swiglu", config=config)
        scale_a, scale_b = more or (None, None)
        return grouped_gemm(a, b, offsets, scale_a=scale_a, scale_b=scale_b, config=config)

    def check(self, function: Callable[..., Tensor], inputs: Inputs, *, ours: bool) -> None:
        """Compare the ends of the last few groups with float64. A peer also rounds the sums, and the activated gate."""
        (a, b, *_), result = inputs, function(*inputs)
        ends = itertools.pairwise(itertools.accumulate(self._sizes, initial=0))
        for group, (start, end) in list(enumerate(ends))[-4:]:
            if self.kind == "along k":
                assert_close(result[group, -300:], matmul_reference(a[-300:, start:end], b[start:end]))
            else:
                rows = slice(max(start, end - 300), end)
                assert_close(result[rows], self._reference(inputs, group, rows, ours))

    def _reference(self, inputs: Inputs, group: int, rows: slice, ours: bool) -> Reference:
        a, b, _, *more = inputs
        if self.kind.startswith("fp8"):
            return scaled_reference(a[rows], b[group], more[0][rows], more[1][group])
        if not more:
            return matmul_reference(a[rows], b[group])
        sums = matmul_reference(a[more[0][rows]], b[group])
        rounding = 0 if ours else 2**-6 * sums.value.abs()
        return activated_reference(Reference(sums.value, sums.error + rounding), "swiglu")

    def peer(self, name: str) -> Callable[..., Tensor] | None:
        special = {"gathered swiglu": _gathered_swiglu, "fp8 rows": _row_scaled, "fp8 blocks": None}
        return special.get(self.kind, torch._grouped_mm) if name == "torch" else None


def _row_scaled(a: Tensor, b: Tensor, offsets: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return torch._scaled_grouped_mm(a, b, scale_a[:, 0], scale_b[:, 0], offsets, out_dtype=torch.bfloat16)


def _gathered_swiglu(a: Tensor, b: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
    gates, values = torch._grouped_mm(a[index], b, offsets).chunk(2, -1)
    return torch.nn.functional.silu(gates) * values


STANDARD = (
    GroupedCase(8, 2048, 14336, 4096),
    GroupedCase(128, 256, 1536, 2048),
    GroupedCase(128, 8, 1536, 2048),
    GroupedCase(128, 256, 1536, 2048, spread=1),
    *(GroupedCase(128, 256, 1536, 2048, kind) for kind in KINDS[1:]),
)


def random_cases(count: int, seed: int) -> list[GroupedCase]:
    """Log-uniform sizes: 2 to 256 groups of about 1 to 4096 rows, and N and K multiples of 64 from 128 to 8192.

    They have at most 2**17 rows and 2**29 weights in all.
    """
    source, cases = random.Random(seed), list[GroupedCase]()
    while len(cases) < count:
        groups, rows = round(2 ** source.uniform(1, 8)), round(2 ** source.uniform(0, 12))
        n, k = (64 * round(2 ** source.uniform(1, 7)) for _ in range(2))
        if groups * rows <= 2**17 and groups * n * k <= 2**29:
            cases.append(GroupedCase(groups, rows, n, k, source.choice(KINDS[:-1]), source.choice((0, 0.5, 1))))
    return cases
