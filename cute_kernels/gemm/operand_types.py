"""Which types can be multiplied with which, and what they give."""

import torch
from torch import Tensor

from cute_kernels.gemm import architectures
from cute_kernels.gemm.problem import Precision
from cute_kernels.runtime import checks
from cute_kernels.runtime.device import Device

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INT8 = (torch.int8, torch.uint8)


def check_operands(a: Tensor, b: Tensor, types: tuple[torch.dtype, ...] = (*FLOATS, *FP8, *INT8)) -> None:
    """The two fp8 types mix, and so do the two integer ones."""
    checks.check_tensor("a", a, types)
    checks.check_tensor("b", b, FP8 if a.dtype in FP8 else INT8 if a.dtype in INT8 else (a.dtype,))


def result_types(dtype: torch.dtype, scaled: bool) -> tuple[torch.dtype, ...]:
    """Those that operands of this type can give, with the default first."""
    if dtype in INT8 and not scaled:
        return (torch.int32, *FLOATS)
    return tuple(sorted(FLOATS, key=lambda other: other != dtype))


def allows_tf32() -> bool:
    """`torch.set_float32_matmul_precision` and the older `allow_tf32` both show in this setting."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def precision(dtype: torch.dtype, device: Device, fast_sums: bool = False) -> Precision:
    if dtype in FP8 and not fast_sums:
        return architectures.fp8_precision(device)
    return "split" if dtype == torch.float32 and not allows_tf32() else "plain"
