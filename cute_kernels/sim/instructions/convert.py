"""`cvt`: conversions between number types."""

from __future__ import annotations

import numpy as np

from ..decoder import Decoder, instruction
from ..formats import F32, TO_INTEGER, Float, Function, Pair, Type, Value, flush_subnormals, select, sum_to_odd
from .floating import clamping
from .integer import saturate


@instruction("cvt")
def convert(d: Decoder) -> None:
    result, source = d.type(), d.type()
    if isinstance(result, Pair):
        one = _to_float(d, result.half, source.half if isinstance(source, Pair) else source)
        if isinstance(source, Pair):
            d.compute(lambda both: result.join(*map(one, source.split(both))), result, source)
        else:
            d.compute(lambda high, low: result.join(one(low), one(high)), result, source, source)
    elif isinstance(result, Float):
        d.compute(_to_float(d, result, source), result, source)
    elif isinstance(source, Float):
        d.compute(_float_to_integer(d, result, source), result, source)
    elif d.flag("sat"):
        d.compute(lambda bits: saturate(source.decode(bits), result).view(result.bits), result, source)
    else:
        d.compute(lambda bits: source.decode(bits).astype(result.bits), result, source)


def _to_float(d: Decoder, result: Float, source: Type) -> Function:
    whole = TO_INTEGER.get(d.option("rni", "rzi", "rmi", "rpi")[:2])
    rounding = d.option(*TO_INTEGER) or "rn"
    flush, finite, clamp = d.flag("ftz"), d.flag("satfinite"), clamping(d)

    def function(bits: Value) -> Value:
        value = source.decode(bits)
        if not isinstance(source, Float):
            low = value & 0xFFFF if source.size == 8 else value & 0
            value = value.astype(np.float64) if result.size == 8 else sum_to_odd(value - low, low)
        if flush and F32 in (source, result):
            value = flush_subnormals(value)
        value = whole(value) if whole else value
        return result.encode(clamp(value) if clamp else value, rounding, finite)

    return function


def _float_to_integer(d: Decoder, result: Type, source: Float) -> Function:
    whole, flush = TO_INTEGER[d.require("rni", "rzi", "rmi", "rpi")[:2]], d.flag("ftz")
    d.ignore("sat")
    limits = np.iinfo(result.number)
    # The GPU turns NaN into zero, unless either type is 64 bits wide.
    nan = result.bits(1 << result.width - 1 if 8 in (result.size, source.size) else 0)

    def function(bits: Value) -> Value:
        value = source.decode(bits)
        value = whole(flush_subnormals(value) if flush else value).astype(np.float64)
        clamped = np.maximum(value, float(limits.min)).astype(result.number)
        clamped = select(value >= float(limits.max), result.number(limits.max), clamped)
        return select(value != value, nan, clamped.view(result.bits))

    return function
