"""The convolutions that the benchmark times, each with a bias and SiLU."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cute_kernels.bench.timing import Inputs, input_sets
from cute_kernels.conv.api import conv1d, conv2d, conv3d
from cute_kernels.conv.geometry import Axis
from cute_kernels.indexing import ceil_div
from cute_kernels.testing import Reference, activated_reference, assert_close

_OURS = (conv1d, conv2d, conv3d)
_TORCH: tuple[Callable[..., Tensor], ...] = (functional.conv1d, functional.conv2d, functional.conv3d)
_CHECKED_FILTERS = 8


@dataclass(frozen=True)
class ConvCase:
    """A convolution in bfloat16 of an `x` of `shape`, with the same geometry along each axis."""

    shape: tuple[int, ...]
    filters: int
    taps: int = 3
    stride: int = 1
    padding: int = 1
    dilation: int = 1
    channels_last: bool = True

    @property
    def name(self) -> str:
        geometry = f"k{self.taps} s{self.stride} p{self.padding}{f' d{self.dilation}' * (self.dilation > 1)}"
        layout = "" if self.channels_last else " channels-first"
        return f"conv {'x'.join(map(str, self.shape))} to {self.filters} {geometry}{layout}"

    @property
    def _rank(self) -> int:
        return len(self.shape) - 2

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        return self.filters, self.shape[1], *[self.taps] * self._rank

    @property
    def _pixels(self) -> int:
        axes = (
            Axis(size, self.taps, self.stride, self.dilation, self.padding, self.padding) for size in self.shape[2:]
        )
        return self.shape[0] * math.prod(max(axis.outputs, 0) for axis in axes)

    @property
    def _geometry(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    @property
    def flops(self) -> int:
        return 2 * self._pixels * math.prod(self._weight_shape)

    @property
    def nbytes(self) -> int:
        step = math.gcd(self.stride, self.dilation if self.taps > 1 else 0)
        read = math.prod((*self.shape[:2], *(ceil_div(size, step) for size in self.shape[2:])))
        return 2 * (read + math.prod(self._weight_shape) + self._pixels * self.filters)

    def inputs(self) -> list[Inputs]:
        shapes = [self.shape, self._weight_shape]
        if not self.channels_last:
            return input_sets([*shapes, (self.filters,)], torch.bfloat16)
        sets = input_sets([*((s[0], *s[2:], s[1]) for s in shapes), (self.filters,)], torch.bfloat16)
        return [(x.movedim(-1, 1), weight.movedim(-1, 1), bias) for x, weight, bias in sets]

    def ours(self, *inputs: Tensor) -> Tensor:
        x, weight, bias = inputs
        return _OURS[self._rank - 1](x, weight, bias, **self._geometry, activation="silu")

    def _in_torch(self, *inputs: Tensor) -> Tensor:
        return functional.silu(_TORCH[self._rank - 1](*inputs, **self._geometry))

    def peer(self, name: str) -> Callable[..., Tensor] | None:
        if name == "compiled":
            return torch.compile(self._in_torch, fullgraph=True, dynamic=False)
        return self._in_torch if name == "torch" else None

    def check(self, function: Callable[..., Tensor], inputs: Inputs, *, ours: bool) -> None:
        """Compare a few filters of the last image with float64. A peer also rounds the sums, twice."""
        x, weight, bias = inputs
        some = slice(None, None, max(1, self.filters // _CHECKED_FILTERS))
        x, weight, bias = x[-1:].double(), weight[some].double(), bias[some].view(-1, *[1] * self._rank)
        value, size = (
            _TORCH[self._rank - 1](a, b, **self._geometry) for a, b in ((x, weight), (x.abs(), weight.abs()))
        )
        sums = Reference(value, (weight[0].numel() + 8) * 2**-24 * size).plus(bias)
        if not ours:
            sums = Reference(sums.value, sums.error + 2**-6 * (sums.value.abs() + bias.abs()))
        assert_close(function(*inputs)[-1:, some], activated_reference(sums, "silu"))


STANDARD = (
    ConvCase((128, 64, 56, 56), 64),
    ConvCase((128, 256, 14, 14), 256),
    ConvCase((128, 128, 56, 56), 128, stride=2),
    ConvCase((8, 512, 128, 128), 512),
    ConvCase((1, 128, 17, 256, 256), 128),
    ConvCase((16, 1280, 3000), 1280, stride=2),
)


def random_cases(count: int, seed: int) -> list[ConvCase]:
    """Log-uniform sizes, up to 400 GFLOP and 400 MB. Some have few or odd channels, and a quarter have them first."""
    source, cases = random.Random(seed), list[ConvCase]()

    def size(low: float, high: float) -> int:
        return round(2 ** source.uniform(low, high))

    def channels() -> int:
        return source.choices([32 * size(0, 5), 8 * size(0, 6), size(0, 8)], [6, 3, 1])[0]

    while len(cases) < count:
        rank = source.choice((1, 2, 2, 2, 3))
        sizes = [[size(5, 14)], [size(2.8, 8)] * 2, [size(1, 5), *[size(2.8, 7)] * 2]][rank - 1]
        shape = (size(0, 7), 3 if source.random() < 0.1 else channels(), *sizes)
        taps = source.choice((1, 3, 3, 3, 5, 7) if rank < 3 else (1, 3, 3))
        stride, dilation = source.choice((1, 1, 1, 2)), source.choice((1, 1, 1, 1, 2)) if taps > 1 else 1
        geometry = (taps, stride, taps // 2 * dilation, dilation)
        if rank == 2 and shape[1] == 3 and source.random() < 0.3:
            geometry = (side := source.choice((4, 14, 16)), side, 0, 1)
        case = ConvCase(shape, channels(), *geometry, source.random() < 0.75)
        if 0 < case.flops <= 400e9 and 100e3 <= case.nbytes <= 400e6:
            cases.append(case)
    return cases
