"""The chained products that the benchmark times."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cute_kernels.bench.timing import Inputs, input_sets
from cute_kernels.gemm.chained.api import chained_gemm
from cute_kernels.testing import assert_close, chained_reference


@dataclass(frozen=True)
class ChainedCase:
    """relu(a @ b) @ c in bfloat16, with row-major `a` [m, k], `b` [k, width] and `c` [width, n]."""

    m: int
    k: int
    width: int
    n: int

    @property
    def name(self) -> str:
        return f"chained {self.m}x{self.k} @ {self.k}x{self.width} @ {self.width}x{self.n}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.width * (self.k + self.n)

    @property
    def nbytes(self) -> int:
        return 2 * (self.m + self.width) * (self.k + self.n)

    def inputs(self) -> list[Inputs]:
        return input_sets([(self.m, self.k), (self.k, self.width), (self.width, self.n)], torch.bfloat16)

    def ours(self, *inputs: Tensor) -> Tensor:
        a, b, c = inputs
        return chained_gemm(a, b, c, "relu")

    def check(self, function: Callable[..., Tensor], inputs: Inputs, *, ours: bool) -> None:
        """Compare the last few hundred rows with float64."""
        a, b, c = inputs
        assert_close(function(*inputs)[-300:], chained_reference(a[-300:], b, c, "relu"))

    def peer(self, name: str) -> Callable[..., Tensor] | None:
        if name == "compiled":
            return torch.compile(_in_torch, fullgraph=True, dynamic=False)
        return _in_torch if name == "torch" else None


def _in_torch(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.relu(a @ b) @ c


STANDARD = (ChainedCase(65536, 128, 256, 128),)


def random_cases(count: int, seed: int) -> list[ChainedCase]:
    """M from 1024 to 131072, log-uniform, and the other sizes multiples of 32 up to 256."""
    source = random.Random(seed)
    rows = (round(math.exp(source.uniform(math.log(1024), math.log(131072)))) for _ in range(count))
    return [ChainedCase(m, *(32 * source.randint(1, 8) for _ in range(3))) for m in rows]
