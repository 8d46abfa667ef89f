"""Floating-point arithmetic. The approximate instructions are as accurate as NumPy's functions."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from ..decoder import Decoder, instruction
from ..errors import UnsupportedError
from ..formats import F32, FLOATS, PRED, Float, Function, Pair, Type, Value, flush_subnormals, select, sum_to_odd


def _wide(a: Value) -> Value:
    return a.astype(np.float64)


def _fused(a: Value, b: Value, c: Value) -> Value:
    wider = np.longdouble if a.dtype == np.float64 else np.float64
    return a.astype(wider) * b + c


def _extreme(pick: Function, zeros: Function) -> Function:
    """`pick`, with -0 counting as less than +0."""

    def pair(a: Value, b: Value) -> Value:
        bits = f"u{a.itemsize}"
        return select(a == b, zeros(a.view(bits), b.view(bits)).view(a.dtype), pick(a, b))

    return lambda *values: reduce(pair, values)


_NEAREST: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": _fused,
    "mad": _fused,
    "neg": operator.neg,
    "abs": abs,
    "min": _extreme(np.fmin, operator.or_),
    "max": _extreme(np.fmax, operator.and_),
    "min.NaN": _extreme(np.minimum, operator.or_),
    "max.NaN": _extreme(np.maximum, operator.and_),
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(_wide(a)),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
# These keep enough of the exact result for it to be rounded in any direction.
_DIRECTED: dict[str, Function] = {
    "add": sum_to_odd,
    "sub": lambda a, b: sum_to_odd(a, -b),
    "mul": lambda a, b: _wide(a) * b,
    "div": lambda a, b: _wide(a) / b,
    "fma": lambda a, b, c: sum_to_odd(_wide(a) * b, c),
    "mad": lambda a, b, c: sum_to_odd(_wide(a) * b, c),
    "rcp": lambda a: 1 / _wide(a),
    "sqrt": lambda a: np.sqrt(_wide(a)),
}


def clamping(d: Decoder) -> Function | None:
    """What the modifiers `.sat` and `.relu` do to a result."""
    if d.flag("sat"):
        return lambda x: select(x > 0, np.minimum(x, 1), x.dtype.type(0))
    if d.flag("relu"):
        return lambda x: select(x <= 0, x.dtype.type(0), x)
    return None


def _on_bits(d: Decoder, of: Float) -> Function:
    rounding = d.option("rn", "rz", "rm", "rp") or "rn"
    d.ignore("approx", "full")
    if rounding != "rn" and (of.size == 8 or d.name not in _DIRECTED):
        raise UnsupportedError(f"rounding .{rounding} is not modelled for {of.name}")
    function = (_NEAREST if rounding == "rn" else _DIRECTED)[d.name + ".NaN" * d.flag("NaN")]
    flush, clamp = d.flag("ftz"), clamping(d)
    if of is F32 and rounding == "rn" and not flush and not clamp:
        single, word = np.dtype(np.float32), np.dtype(np.uint32)
        return lambda *bits: function(*[each.view(single) for each in bits]).astype(single, copy=False).view(word)

    def general(*bits: Value) -> Value:
        values = [of.decode(each) for each in bits]
        result = function(*[flush_subnormals(each, of.least) for each in values] if flush else values)
        result = clamp(result) if clamp else result
        return of.encode(flush_subnormals(result, of.least) if flush else result, rounding)

    return general


def on_halves(function: Function, of: Pair) -> Function:
    return lambda *bits: of.join(*map(function, *[of.split(each) for each in bits]))


def _mixed_precision(d: Decoder, narrow: Float) -> None:
    """All operands but the last are 16 bits wide."""
    function = _on_bits(d, F32)
    d.compute(
        lambda *bits: function(*[F32.encode(narrow.decode(each)) for each in bits[:-1]], bits[-1]),
        F32,
        *[narrow] * (len(d.operands) - 2),
        F32,
    )


@instruction("fma", "copysign", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh")
def arithmetic(d: Decoder, of: Type | None = None) -> None:
    of = of or d.type()
    if of is F32 and (narrow := FLOATS.get(d.option("f16", "bf16"))):
        _mixed_precision(d, narrow)
        return
    if isinstance(of, Pair):
        function = on_halves(_on_bits(d, of.half), of)
    elif isinstance(of, Float):
        function = _on_bits(d, of)
    else:
        raise UnsupportedError(f"the type .{of.name} is not modelled for it")
    d.compute(function, of, *[of] * (len(d.operands) - 1))


_COMPARISONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def comparison(d: Decoder, of: Float) -> Function:
    compare = _COMPARISONS[d.require(*_COMPARISONS)]
    if d.flag("ftz"):
        return lambda *bits: compare(*[flush_subnormals(of.decode(each), of.least) for each in bits])
    return lambda a, b: compare(of.decode(a), of.decode(b))


@instruction("testp")
def classify(d: Decoder) -> None:
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "notanumber": np.isnan,
        "number": lambda x: x == x,
    }
    test, of = tests[d.require(*tests)], d.type()
    d.compute(lambda bits: test(of.decode(bits)), PRED, of)
