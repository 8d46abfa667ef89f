"""The products of float32, tf32, 8-bit integers and scaled fp8 that the benchmark times."""

import importlib.util
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cute_kernels.bench import gemm_cases
from cute_kernels.bench.timing import Inputs, input_sets
from cute_kernels.gemm.api import gemm
from cute_kernels.gemm.scaled import scaled_gemm
from cute_kernels.indexing import ceil_div, round_up
from cute_kernels.testing import Reference, assert_close, matmul_reference, scaled_reference

_FP8 = torch.float8_e4m3fn
BYTE_COST = 826 / 1517
# For each kind: its type, the bytes of a result, and the time of a multiply against a 16-bit one, from the best rates.
_KINDS = {
    "float32": (torch.float32, 4, 3 * 826 / 432),
    "tf32": (torch.float32, 4, 826 / 432),
    "int8": (torch.int8, 4, BYTE_COST),
    **dict.fromkeys(("fp8 tensor", "fp8 row", "fp8 block"), (_FP8, 2, BYTE_COST)),
}


@dataclass(frozen=True)
class TypedCase:
    """A linear layer, or with the `layout` "nn" a product with a row-major `b`. fp8 is named by its kind of scales."""

    kind: str
    m: int
    n: int
    k: int
    layout: str = "nt"

    @property
    def name(self) -> str:
        return f"typed {self.kind} {self.m}x{self.n}x{self.k}{'' if self.layout == 'nt' else ' ' + self.layout}"

    @property
    def precision(self) -> str:
        return "high" if self.kind == "tf32" else "highest"

    @property
    def flops(self) -> int:
        return round(2 * self.m * self.n * self.k * _KINDS[self.kind][2])

    @property
    def nbytes(self) -> int:
        dtype, out_itemsize, _ = _KINDS[self.kind]
        return (self.m + self.n) * self.k * dtype.itemsize + self.m * self.n * out_itemsize

    def inputs(self) -> list[Inputs]:
        dtype, flip = _KINDS[self.kind][0], self.layout == "nt"
        sets = input_sets([(self.m, self.k), (self.n, self.k) if flip else (self.k, self.n)], dtype)
        return [(a, b.T if flip else b, *self._scales()) for a, b in sets]

    def _scales(self) -> list[Tensor]:
        """Block scales are column-major, which is all that the peers take."""
        blocks = ceil_div(self.k, 128)
        shapes: dict[str, list[tuple[int, ...]]] = {
            "fp8 tensor": [(), ()],
            "fp8 row": [(self.m, 1), (1, self.n)],
            "fp8 block": [(blocks, self.m), (ceil_div(self.n, 128), blocks)],
        }
        scales = [torch.rand(shape, device="cuda") + 0.5 for shape in shapes.get(self.kind, [])]
        return [scale.T for scale in scales] if self.kind == "fp8 block" else scales

    def ours(self, *inputs: Tensor) -> Tensor:
        return gemm(*inputs) if len(inputs) == 2 else scaled_gemm(*inputs)

    def check(self, function: Callable[..., Tensor], inputs: Inputs, *, ours: bool) -> None:
        """Compare the last few hundred rows with float64. A peer may round split sums to 16 bits."""
        a, b, *scales = inputs
        if scales:
            reference = scaled_reference(a[-300:], b, scales[0][-300:] if scales[0].ndim else scales[0], scales[1])
            reference = Reference(reference.value, reference.error + (not ours) * self.k**0.5 / 16)
        else:
            reference = matmul_reference(a[-300:], b, tf32=self.kind == "tf32")
        assert_close(function(*inputs)[-300:], reference)

    def peer(self, name: str) -> Callable[..., Tensor] | None:
        if name == "torch":
            return {"float32": torch.matmul, "tf32": torch.matmul, "int8": torch._int_mm}.get(self.kind, _scaled_mm)
        has_deep_gemm = self.kind == "fp8 block" and importlib.util.find_spec("deep_gemm")
        return _deep_gemm if name == "deepgemm" and has_deep_gemm else None


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16)


def _deep_gemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    import deep_gemm

    out = a.new_empty(a.shape[0], b.shape[1], dtype=torch.bfloat16)
    deep_gemm.fp8_gemm_nt((a, scale_a), (b.T, scale_b.T), out)
    return out


STANDARD = (
    TypedCase("float32", 4096, 4096, 4096),
    TypedCase("tf32", 4096, 4096, 4096),
    TypedCase("int8", 8192, 8192, 8192),
    TypedCase("int8", 4096, 4096, 4096),
    TypedCase("fp8 tensor", 8192, 8192, 8192),
    TypedCase("fp8 row", 8192, 8192, 8192),
    TypedCase("fp8 row", 32, 8192, 8192),
    TypedCase("fp8 block", 4096, 7168, 16384),
    TypedCase("fp8 block", 4096, 7168, 2048),
    TypedCase("fp8 block", 64, 2176, 7168),
)


def random_cases(count: int, seed: int) -> list[TypedCase]:
    """The dense cases' sizes, rounded up to what torch takes. Half of the 32-bit ones have a row-major `b`."""
    source, cases = random.Random(seed), []
    for dense in gemm_cases.random_cases(count, seed):
        kind = source.choice(list(_KINDS))
        multiples = {"int8": (24, 16, 16), "fp8 block": (4, 128, 512)}.get(kind, (1, 16, 16))
        m, n, k = map(round_up, (dense.m, dense.n, dense.k), multiples)
        cases.append(TypedCase(kind, m, n, k, source.choice(("nt", "nn")) if "32" in kind else "nt"))
    return cases
