"""The products with a fused epilogue that the benchmark times."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cute_kernels.bench.timing import Inputs, input_sets
from cute_kernels.gemm.api import gemm
from cute_kernels.testing import Reference, activated_reference, assert_close, matmul_reference


@dataclass(frozen=True)
class FusedCase:
    """A linear layer in bfloat16, with `x` [m, k] and `weight` [n, k]: "gelu" with a bias, or "swiglu" without."""

    activation: str
    m: int
    n: int
    k: int

    @property
    def _gated(self) -> bool:
        return self.activation == "swiglu"

    @property
    def name(self) -> str:
        return f"fused {'swiglu' if self._gated else 'bias+gelu'} {self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def nbytes(self) -> int:
        return 2 * ((self.m + self.n) * self.k + self.m * (self.n >> self._gated))

    def inputs(self) -> list[Inputs]:
        return input_sets([(self.m, self.k), (self.n, self.k), *([] if self._gated else [(self.n,)])], torch.bfloat16)

    def ours(self, *inputs: Tensor) -> Tensor:
        x, weight, *bias = inputs
        return gemm(x, weight.T, bias=bias[0] if bias else None, activation=self.activation)

    def check(self, function: Callable[..., Tensor], inputs: Inputs, *, ours: bool) -> None:
        """Compare the last few hundred rows with float64. A peer also rounds the sums, and the activated gate."""
        x, weight, *bias = inputs
        sums = matmul_reference(x[-300:], weight.T).plus(bias[0] if bias else None)
        if not ours:
            sums = Reference(sums.value, sums.error + 2**-6 * (sums.value.abs() + (bias[0].abs() if bias else 0)))
        assert_close(function(*inputs)[-300:], activated_reference(sums, self.activation))

    def peer(self, name: str) -> Callable[..., Tensor] | None:
        in_torch: Callable[..., Tensor] = _swiglu if self._gated else _gelu
        if name == "compiled":
            return torch.compile(in_torch, fullgraph=True, dynamic=False)
        if name == "cublaslt" and not self._gated:
            return lambda x, weight, bias: torch._addmm_activation(bias, x, weight.T, use_gelu=True)
        return in_torch if name == "torch" else None


def _gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias))


def _swiglu(x: Tensor, weight: Tensor) -> Tensor:
    gates, values = functional.linear(x, weight).chunk(2, -1)
    return functional.silu(gates) * values


STANDARD = (FusedCase("swiglu", 8192, 28672, 4096), FusedCase("gelu", 16384, 4096, 1024))


def random_cases(count: int, seed: int) -> list[FusedCase]:
    """Log-uniform sizes: M up to 16384, and N and K multiples of 64 from 256 to 16384."""
    source = random.Random(seed)

    def width() -> int:
        return 64 * round(2 ** source.uniform(2, 8))

    names = (source.choice(("gelu", "swiglu")) for _ in range(count))
    return [FusedCase(name, round(2 ** source.uniform(0, 14)), width(), width()) for name in names]
