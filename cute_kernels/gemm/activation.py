"""The named activations, as functions of float32 sums. All of them pass NaN on, and map 0 to 0."""

import functools
import math
from collections.abc import Callable

import cutlass.cute as cute

_TAIL_TERMS = tuple(term / 2 for term in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592))


def _relu(x: cute.TensorSSA) -> cute.TensorSSA:
    return cute.where(x <= 0, cute.zeros_like(x), x)


def _reciprocal(x: cute.TensorSSA) -> cute.TensorSSA:
    return cute.math.rcp(x, approx=True, ftz=True)


def _exp(x: cute.TensorSSA, scale: float) -> cute.TensorSSA:
    return cute.math.exp2(x * (scale * math.log2(math.e)), fastmath=True)


def _gelu(x: cute.TensorSSA) -> cute.TensorSSA:
    """With the normal distribution's tail from Abramowitz and Stegun 7.1.26, which is within 1e-7 and has no branch."""
    t = _reciprocal(1 + 0.3275911 * math.sqrt(0.5) * cute.math.absf(x))
    tail = _exp(x * x, -0.5) * t * functools.reduce(lambda rest, term: rest * t + term, _TAIL_TERMS)
    return x * cute.where(x < 0, tail, 1 - tail)


def _times_sigmoid(x: cute.TensorSSA, gate: cute.TensorSSA) -> cute.TensorSSA:
    return x * _reciprocal(1 + _exp(gate, -1))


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


def check_name(activation: object) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in FUNCTIONS):
        raise ValueError(f"activation is {activation!r}; pass None or one of {tuple(FUNCTIONS)}")
