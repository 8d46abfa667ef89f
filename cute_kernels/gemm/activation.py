"""The named activations, as functions of float32 sums. All of them pass NaN on, and map 0 to 0."""

import math
from collections.abc import Callable

import cutlass.cute as cute


def _relu(x: cute.TensorSSA) -> cute.TensorSSA:
    return cute.where(x <= 0, cute.zeros_like(x), x)


def _gelu(x: cute.TensorSSA) -> cute.TensorSSA:
    return 0.5 * x * (1 + cute.math.erf(x * math.sqrt(0.5)))


def _times_sigmoid(x: cute.TensorSSA, gate: cute.TensorSSA) -> cute.TensorSSA:
    return x / (1 + cute.math.exp2(gate * -math.log2(math.e), fastmath=True))


def _gelu_tanh(x: cute.TensorSSA) -> cute.TensorSSA:
    """Through (1 + tanh y) / 2 = sigmoid 2y, since the hardware's tanh has only 11 good bits."""
    return _times_sigmoid(x, math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


FUNCTIONS: dict[str, Callable[[cute.TensorSSA], cute.TensorSSA]] = {
    "relu": _relu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: _times_sigmoid(x, x),
}


def activate(name: str | None, sums: cute.TensorSSA) -> cute.TensorSSA:
    return sums if name is None else FUNCTIONS[name](sums)
