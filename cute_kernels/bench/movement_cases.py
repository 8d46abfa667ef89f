"""The permutations, gathers and scatter-adds that the benchmark times, and torch's ways to do them."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cute_kernels.bench.timing import Inputs, input_sets
from cute_kernels.movement.api import gather_rows, permute, scatter_add_rows
from cute_kernels.movement.scatter import distinct
from cute_kernels.testing import Reference, assert_close

_BF16, _FP8 = torch.bfloat16, torch.float8_e4m3fn


def _label(dtype: torch.dtype) -> str:
    return "" if dtype == _BF16 else " " + str(dtype).removeprefix("torch.")


class _Movement:
    """What the cases share. `expression` is the same job in torch."""

    flops = 0
    expression: Callable[..., Tensor]

    def peer(self, name: str) -> Callable[..., Tensor] | None:
        if name == "compiled":
            return torch.compile(self.expression, fullgraph=True, dynamic=False)
        return self.expression if name == "torch" else None

    def check(self, function: Callable[..., Tensor], inputs: Inputs, *, ours: bool) -> None:
        if not torch.equal(function(*inputs).view(torch.uint8), self.expression(*inputs).view(torch.uint8)):
            raise AssertionError("the result differs from torch's")


@dataclass(frozen=True)
class PermuteCase(_Movement):
    shape: tuple[int, ...]
    dims: tuple[int, ...]
    dtype: torch.dtype = _BF16

    @property
    def name(self) -> str:
        return f"permute {'x'.join(map(str, self.shape))} by {''.join(map(str, self.dims))}{_label(self.dtype)}"

    @property
    def nbytes(self) -> int:
        return 2 * math.prod(self.shape) * self.dtype.itemsize

    def inputs(self) -> list[Inputs]:
        return input_sets([self.shape], self.dtype)

    def ours(self, *inputs: Tensor) -> Tensor:
        return permute(inputs[0], self.dims)

    def expression(self, x: Tensor) -> Tensor:
        return x.permute(self.dims).contiguous()


@dataclass(frozen=True)
class GatherCase(_Movement):
    """`count` rows, drawn evenly from `rows`."""

    count: int
    rows: int
    width: int
    dtype: torch.dtype = _BF16

    @property
    def name(self) -> str:
        return f"gather {self.count} of {self.rows}x{self.width}{_label(self.dtype)}"

    @property
    def nbytes(self) -> int:
        return (self.count + round(distinct(self.count, self.rows))) * self.width * self.dtype.itemsize + 8 * self.count

    def inputs(self) -> list[Inputs]:
        """The sets share tables where the rows that a call reads are few, so that those rows too exceed the cache."""
        tables = input_sets([(self.rows, self.width)], self.dtype)
        sets = min(len(tables) * max(self.rows // self.count, 1), max(len(tables), 256))
        indices = torch.randint(self.rows, (sets, self.count), device="cuda")
        return [(*tables[i % len(tables)], index) for i, index in enumerate(indices)]

    def ours(self, *inputs: Tensor) -> Tensor:
        return gather_rows(*inputs)

    def expression(self, x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index)


@dataclass(frozen=True)
class ScatterCase(_Movement):
    """`count` rows, spread evenly over `rows`. If `skewed`, half of them go to one row instead."""

    count: int
    rows: int
    width: int
    dtype: torch.dtype = _BF16
    skewed: bool = False

    @property
    def name(self) -> str:
        return f"scatter {self.count} into {self.rows}x{self.width}{_label(self.dtype)}{' skewed' * self.skewed}"

    @property
    def nbytes(self) -> int:
        updated = round(distinct(self.count >> self.skewed, self.rows))
        return (self.count + 2 * updated) * self.width * self.dtype.itemsize + 8 * self.count

    def inputs(self) -> list[Inputs]:
        pairs = input_sets([(self.rows, self.width), (self.count, self.width)], self.dtype)
        indices = torch.randint(self.rows, (len(pairs), self.count), device="cuda")
        if self.skewed:
            indices.masked_fill_(torch.rand(indices.shape, device="cuda") < 0.5, self.rows // 2)
        return [(out, index, src) for (out, src), index in zip(pairs, indices, strict=True)]

    def ours(self, *inputs: Tensor) -> Tensor:
        return scatter_add_rows(*inputs)

    def expression(self, out: Tensor, index: Tensor, src: Tensor) -> Tensor:
        return out.index_add_(0, index, src)

    def check(self, function: Callable[..., Tensor], inputs: Inputs, *, ours: bool) -> None:
        """Compare some columns, the last included, with float64. Peers may round to `out`'s type at each addition."""
        out, index, src = inputs
        columns = torch.linspace(0, self.width - 1, min(self.width, 37), device=out.device).round().long()
        old, terms = out[:, columns].double(), src[:, columns].double()
        steps = torch.bincount(index, minlength=self.rows)[:, None]
        error = (
            steps * old.abs().index_add(0, index, terms.abs()) * torch.finfo(torch.float32 if ours else self.dtype).eps
        )
        assert_close(function(out.clone(), index, src)[:, columns], Reference(old.index_add(0, index, terms), error))


STANDARD = (
    PermuteCase((16384, 16384), (1, 0)),
    PermuteCase((16384, 16384), (1, 0), _FP8),
    PermuteCase((8192, 8192), (1, 0), torch.float32),
    PermuteCase((64, 256, 56, 56), (0, 2, 3, 1)),
    PermuteCase((8, 4096, 32, 128), (0, 2, 1, 3)),
    PermuteCase((16, 32, 64, 32, 64), (0, 4, 2, 1, 3)),
    GatherCase(262144, 1048576, 576),
    ScatterCase(65536, 8192, 4096, torch.float32),
    ScatterCase(65536, 8192, 4096),
    ScatterCase(65536, 8192, 4096, skewed=True),
)


def random_cases(count: int, seed: int) -> list[Any]:
    """`count` cases of each op, with 2**16 to 2**26 elements. Sizes are log-uniform, and half are multiples of 8."""
    source = random.Random(seed)

    def between(low: float, high: float) -> float:
        return math.exp(source.uniform(math.log(low), math.log(high)))

    def size(about: float) -> int:
        return 8 * round(about / 8) if about > 8 and source.random() < 0.5 else max(round(about), 2)

    def permutation() -> PermuteCase:
        shares, elements = [source.random() for _ in range(source.randint(2, 6))], between(2**16, 2**26)
        dims = list(range(len(shares)))
        while dims == sorted(dims):
            source.shuffle(dims)
        shape = tuple(size(elements ** (share / sum(shares))) for share in shares)
        return PermuteCase(shape, tuple(dims), source.choice([_FP8, _BF16, _BF16, torch.float32, torch.float64]))

    def rows() -> tuple[int, int, int, torch.dtype]:
        width = size(between(16, 8192))
        moved = round(between(2**16, 2**26) / width)
        return moved, size(moved * between(1 / 64, 8)), width, source.choice([_BF16, torch.float32])

    makers = (permutation, lambda: GatherCase(*rows()), lambda: ScatterCase(*rows(), source.random() < 0.25))
    return [make() for make in makers for _ in range(count)]
