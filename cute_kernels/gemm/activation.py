"""Activations, as functions of float32 sums. The named ones pass NaN on, and map 0 to 0."""

import functools
import math
from collections.abc import Callable

import cutlass.cute as cute

from cute_kernels.gemm import traced

# A minimax fit of the base-2 logarithm of the normal distribution's tail, highest power first. It falls all the way.
_TAIL_TERMS = (-5.18868852e-4, 7.38725066e-3, -5.25380969e-2, -0.459276646, -1.15108311, -1.00000083)


def _relu(x: cute.TensorSSA) -> cute.TensorSSA:
    return cute.where(x <= 0, cute.zeros_like(x), x)


def _reciprocal(x: cute.TensorSSA) -> cute.TensorSSA:
    return cute.math.rcp(x, approx=True, ftz=True)


def _exp(x: cute.TensorSSA, scale: float) -> cute.TensorSSA:
    return cute.math.exp2(x * (scale * math.log2(math.e)), fastmath=True)


def _normal_cdf(x: cute.TensorSSA) -> cute.TensorSSA:
    """Within 4e-7, with one exponential and no branch."""
    t = cute.math.absf(x)
    tail = cute.math.exp2(functools.reduce(lambda rest, term: rest * t + term, _TAIL_TERMS), fastmath=True)
    return cute.where(x < 0, tail, 1 - tail)


def _sigmoid(x: cute.TensorSSA) -> cute.TensorSSA:
    return _reciprocal(1 + _exp(x, -1))


def _cubic(x: cute.TensorSSA, weight: int = 1) -> cute.TensorSSA:
    """For "gelu_tanh", through (1 + tanh y) / 2 = sigmoid 2y, since the hardware's tanh has only 11 good bits.

    With a `weight` of 3, this is x times the cubic's derivative.
    """
    return math.sqrt(8 / math.pi) * x * (1 + weight * 0.044715 * x * x)


def _sigmoid_slope(y: cute.TensorSSA, x_dy: cute.TensorSSA) -> cute.TensorSSA:
    """The derivative of x sigmoid(y)."""
    sigmoid = _sigmoid(y)
    return sigmoid * (1 + x_dy * (1 - sigmoid))


FUNCTIONS: dict[str, Callable[[cute.TensorSSA], cute.TensorSSA]] = {
    "relu": _relu,
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_tanh": lambda x: x * _sigmoid(_cubic(x)),
    "silu": lambda x: x * _sigmoid(x),
}
GATED = {"swiglu": "silu", "geglu": "gelu"}
"""Each applies this activation to the first half of the columns, the gate, and multiplies by the second half."""

_SLOPES: dict[str, Callable[[cute.TensorSSA], cute.TensorSSA]] = {
    "gelu": lambda x: _normal_cdf(x) + x * _exp(x * x, -0.5) * (2 * math.pi) ** -0.5,
    "gelu_tanh": lambda x: _sigmoid_slope(_cubic(x), _cubic(x, 3)),
    "silu": lambda x: _sigmoid_slope(x, x),
}


def gradient_of(name: str, sums: cute.TensorSSA, gradient: cute.TensorSSA) -> cute.TensorSSA:
    """The gradient of the sums, from that of their activation."""
    if name == "relu":
        return cute.where(sums <= 0, cute.zeros_like(gradient), gradient)
    return gradient * _SLOPES[name](sums)


def activate(name: str | None, sums: cute.TensorSSA) -> cute.TensorSSA:
    """`name` may also be the text of a traced function."""
    if name is None:
        return sums
    return traced.replay(name, sums) if traced.is_traced(name) else FUNCTIONS[name](sums)


def gate(name: str, gates: cute.TensorSSA, values: cute.TensorSSA) -> cute.TensorSSA:
    return activate(GATED[name], gates) * values


def check_name(activation: object, *, gated: bool = False) -> None:
    names = (*FUNCTIONS, *(GATED if gated else ()))
    if activation is not None and not (
        isinstance(activation, str) and (activation in names or traced.is_traced(activation))
    ):
        raise ValueError(f"activation is {activation!r}; pass None, a function, or one of {names}")
