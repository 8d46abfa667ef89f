"""`ck.gemm` as torch operators."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm import eager
from cute_kernels.gemm.call import check
from cute_kernels.gemm.config import GemmConfig
from cute_kernels.runtime.torch_ops import register

_INPUTS = "Tensor a, Tensor b, Tensor? bias, str? activation"
_OPTIONS = "ScalarType? out_dtype, int[]? config"


def _run(*arguments: Any) -> Tensor:
    *inputs, dtype, config = arguments
    return _run_with(inputs, None, dtype, config)


def _run_into(*arguments: Any) -> None:
    *inputs, out, dtype, config = arguments
    _run_with(inputs, out, dtype, config)


def _run_with(inputs: list[Any], out: Tensor | None, dtype: torch.dtype | None, config: list[int] | None) -> Tensor:
    arguments: tuple[Any, ...] = (*inputs, out, dtype, GemmConfig.from_numbers(config) if config else None)
    return eager.gemm(*arguments)


def _fake(*arguments: Any) -> Tensor:
    unconfigured: tuple[Any, ...] = (*arguments[:-2], None, arguments[-2], None)
    shape, dtype = check(*unconfigured)
    return arguments[0].new_empty(shape, dtype=dtype)


def _fake_into(*arguments: Any) -> None:
    unconfigured: tuple[Any, ...] = (*arguments[:-1], None)
    check(*unconfigured)


gemm = register(f"gemm({_INPUTS}, {_OPTIONS}) -> Tensor", _run, _fake)
gemm_into = register(f"gemm_into({_INPUTS}, Tensor(a!) out, {_OPTIONS}) -> ()", _run_into, _fake_into)
