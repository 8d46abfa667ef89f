"""The dense products that the benchmark times, and the other libraries that compute them."""

import importlib.util
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from cute_kernels.bench.timing import Inputs, input_sets
from cute_kernels.gemm.api import gemm
from cute_kernels.testing import Reference, assert_close, matmul_reference


@dataclass(frozen=True)
class GemmCase:
    """A bfloat16 product. In `layout`, "n" is a row-major operand and "t" a transposed one; "nt" is a linear layer."""

    m: int
    n: int
    k: int
    batch: int = 1
    layout: str = "nt"

    @property
    def name(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        return f"gemm {batch}{self.m}x{self.n}x{self.k}{'' if self.layout == 'nt' else ' ' + self.layout}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def nbytes(self) -> int:
        return 2 * self.batch * (self.m * self.k + self.n * self.k + self.m * self.n)

    def inputs(self) -> list[Inputs]:
        batch = (self.batch,) if self.batch > 1 else ()
        flips = [letter == "t" for letter in self.layout]
        sides = zip(((self.m, self.k), (self.k, self.n)), flips, strict=True)
        sets = input_sets([(*batch, *(shape[::-1] if flip else shape)) for shape, flip in sides], torch.bfloat16)
        return [tuple(x.mT if flip else x for x, flip in zip(pair, flips, strict=True)) for pair in sets]

    def ours(self, *inputs: Tensor) -> Tensor:
        return gemm(*inputs)

    def check(self, function: Callable[..., Tensor], inputs: Inputs, *, ours: bool) -> None:
        """Compare a few hundred rows, the last included, with float64. Peers may add split sums in 16 bits."""
        (a, b), result = inputs, function(*inputs)
        rows = torch.linspace(0, self.m - 1, min(self.m, 293), device=a.device).round().long()
        reference = matmul_reference(a[..., rows, :], b)
        slack = 0 if ours else math.sqrt(self.k) / 16
        assert_close(result[..., rows, :], Reference(reference.value, reference.error + slack))

    def peer(self, name: str) -> Callable[[Tensor, Tensor], Tensor] | None:
        aligned = self.n % 8 == 0 and self.k % 8 == 0
        if name == "torch":
            return torch.matmul
        if name == "padded" and not aligned and self.layout == "nt":
            return _padded_by_hand
        if name.startswith("quack") and aligned and importlib.util.find_spec("quack"):
            from quack.gemm_interface import gemm as quack_gemm

            return lambda a, b: quack_gemm(a, b, tuned=name == "quack-tuned")
        if name == "deepgemm" and aligned and (self.batch, self.layout) == (1, "nt"):
            return _deep_gemm if importlib.util.find_spec("deep_gemm") else None
        return None


def _padded_by_hand(a: Tensor, b: Tensor) -> Tensor:
    """torch.matmul with N and K padded to multiples of 8, and the result cut back."""
    k, n = b.shape
    if k % 8:
        a = pad(a, (0, -k % 8))
    return (a @ pad(b.mT, (0, -k % 8, 0, -n % 8)).mT)[:, :n].contiguous()


def _deep_gemm(a: Tensor, b: Tensor) -> Tensor:
    import deep_gemm

    out = a.new_empty(a.shape[0], b.shape[1])
    deep_gemm.bf16_gemm_nt(a, b.mT, out, compiled_dims="nk")
    return out


STANDARD = (
    GemmCase(8192, 8192, 8192),
    GemmCase(4096, 4096, 4096),
    GemmCase(4096, 4096, 4096, layout="nn"),
    GemmCase(4096, 4096, 4096, layout="tn"),
    GemmCase(2048, 2048, 2048),
    GemmCase(1024, 1024, 1024),
    GemmCase(8192, 28672, 4096),
    GemmCase(8192, 4096, 14336),
    GemmCase(16384, 4096, 512),
    GemmCase(512, 4096, 4096),
    GemmCase(512, 512, 65536),
    GemmCase(1024, 1024, 128, batch=64),
    GemmCase(1, 4096, 4096),
    GemmCase(16, 4096, 4096),
    GemmCase(64, 4096, 14336),
    GemmCase(128, 7168, 2048),
    GemmCase(32, 28672, 4096),
    GemmCase(4096, 50257, 768),
    GemmCase(4095, 4097, 4099),
    GemmCase(9477, 1152, 588),
)


def random_cases(count: int, seed: int) -> list[GemmCase]:
    """M from 1 to 16384, and N and K multiples of 8 from 64 to 16384, all log-uniform."""
    source = random.Random(seed)

    def size(low: int, multiple: int) -> int:
        return multiple * round(math.exp(source.uniform(math.log(low), math.log(16384))) / multiple)

    return [GemmCase(size(1, 1), size(64, 8), size(64, 8)) for _ in range(count)]
