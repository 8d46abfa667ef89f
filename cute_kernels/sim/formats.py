"""PTX's number types. A register holds the bits of its value, as an unsigned NumPy array or scalar."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

Value: TypeAlias = Any
"""A NumPy array with one entry per thread, or a NumPy scalar when all threads agree."""
Function: TypeAlias = Callable[..., Value]

UNSIGNED: dict[int, Any] = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
SIGNED: dict[int, Any] = {1: np.int8, 2: np.int16, 4: np.int32, 8: np.int64}
_NATIVE: dict[str, Any] = {"f16": np.float16, "f32": np.float32, "f64": np.float64}
TO_INTEGER: dict[str, Function] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


def select(condition: Value, chosen: Value, otherwise: Value) -> Value:
    """`np.where` that keeps uniform values scalar."""
    if condition.ndim == 0:
        return chosen if condition else otherwise
    return np.where(condition, chosen, otherwise)


@dataclass(frozen=True)
class Type:
    """An integer, untyped or predicate type of `size` bytes."""

    name: str
    size: int

    @cached_property
    def bits(self) -> Any:
        """The dtype in which a register holds it."""
        return np.bool_ if self.name == "pred" else UNSIGNED[self.size]

    @cached_property
    def signed(self) -> bool:
        return self.name[0] == "s"

    @cached_property
    def number(self) -> Any:
        """The dtype whose arithmetic is this type's."""
        return SIGNED[self.size] if self.signed else self.bits

    @property
    def width(self) -> int:
        return 8 * self.size

    def decode(self, bits: Value) -> Value:
        return bits.view(self.number) if self.signed else bits


@dataclass(frozen=True)
class Float(Type):
    """A floating-point type with `mantissa` stored bits, whose normal numbers span 2**`least` to `largest`."""

    mantissa: int
    least: int
    largest: float

    @cached_property
    def nan(self) -> Value:
        return self.bits((1 << self.width - 1) - 1)

    @cached_property
    def _table(self) -> np.ndarray:
        """The value of each of the 256 codes of an 8-bit type."""
        exponent, fraction = np.divmod(np.arange(128), 1 << self.mantissa)
        significand = fraction + (exponent > 0) * (1 << self.mantissa)
        values = np.ldexp(significand, np.maximum(exponent, 1) - 1 + self.least - self.mantissa)
        beyond = values > self.largest
        values[beyond] = np.where(fraction[beyond] == 0, np.inf, np.nan)
        return np.concatenate([values, -values]).astype(np.float32)

    def decode(self, bits: Value) -> Value:
        """The numbers that `bits` stand for: float64 for f64, float32 otherwise."""
        if self.size == 1:
            return self._table.take(bits)
        if self.name == "bf16":
            return (bits.astype(np.uint32) << 16).view(np.float32)
        if self.name == "tf32":
            return (bits & 0xFFFFE000).view(np.float32)
        values = bits.view(_NATIVE[self.name])
        return values.astype(np.float32) if self.size == 2 else values

    def encode(self, values: Value, rounding: str = "rn", finite: bool = False) -> Value:
        """Round to this type. With `finite`, overflow gives the largest number instead of infinity."""
        if finite:
            values = np.clip(values, -self.largest, self.largest)
        if self.name == "f64" or (self.name == "f32" and rounding == "rn"):
            return values.astype(_NATIVE[self.name], copy=False).view(self.bits)
        if self.name == "bf16" and rounding == "rn" and values.dtype == np.float32:
            wide = values.view(np.uint32)
            bits = ((wide + 0x7FFF + (wide >> 16 & 1)) >> 16).astype(np.uint16)
        elif self.name == "f16" and rounding == "rn":
            bits = values.astype(np.float16).view(np.uint16)
        else:
            bits = self._pack(self._round(values.astype(np.float64), rounding))
        return select(values != values, self.nan, bits)

    def _round(self, values: Value, rounding: str) -> Value:
        step = np.maximum(np.frexp(values)[1] - 1, self.least) - self.mantissa
        rounded = np.ldexp(TO_INTEGER[rounding](np.ldexp(values, -step)), step)
        top = self.largest if rounding in ("rz", "rm") else np.inf
        bottom = -self.largest if rounding in ("rz", "rp") else -np.inf
        rounded = np.where(rounded > self.largest, top, np.where(rounded < -self.largest, bottom, rounded))
        return np.where(np.isinf(values), values, rounded)[()]

    def _pack(self, exact: Value) -> Value:
        if self.size == 1:
            codes = np.searchsorted(self._table[:128], np.abs(exact))
            return (codes | np.signbit(exact) * 128).astype(np.uint8)
        if self.name == "f16":
            return exact.astype(np.float16).view(np.uint16)
        return (exact.astype(np.float32).view(np.uint32) >> (32 - self.width)).astype(self.bits)


@dataclass(frozen=True)
class Pair(Type):
    """Two numbers in one register, the first in the low half."""

    half: Float

    def split(self, bits: Value) -> tuple[Value, Value]:
        return bits.astype(self.half.bits), (bits >> self.half.width).astype(self.half.bits)

    def join(self, low: Value, high: Value) -> Value:
        return low.astype(self.bits) | high.astype(self.bits) << self.half.width


FLOATS = {
    each.name: each
    for each in (
        Float("e4m3", 1, 3, -6, 448.0),
        Float("e5m2", 1, 2, -14, 57344.0),
        Float("f16", 2, 10, -14, 65504.0),
        Float("bf16", 2, 7, -126, (2 - 2**-7) * 2.0**127),
        Float("tf32", 4, 10, -126, (2 - 2**-10) * 2.0**127),
        Float("f32", 4, 23, -126, (2 - 2**-23) * 2.0**127),
        Float("f64", 8, 52, -1022, (2 - 2**-52) * 2.0**1023),
    )
}
TYPES: dict[str, Type] = {
    "pred": Type("pred", 1),
    **{f"{kind}{8 * size}": Type(f"{kind}{8 * size}", size) for kind in "bus" for size in UNSIGNED},
    **FLOATS,
    **{f"{name}x2": Pair(f"{name}x2", 2 * half.size, half) for name, half in FLOATS.items() if half.size < 8},
}
PRED, U16, U32, S32, U64 = (TYPES[name] for name in ("pred", "u16", "u32", "s32", "u64"))
F16, F32 = FLOATS["f16"], FLOATS["f32"]


def flush_subnormals(values: Value, least: int = -126) -> Value:
    return select(np.abs(values) < 2.0**least, values * 0, values)


def sum_to_odd(a: Value, b: Value) -> Value:
    """`a + b` in float64, with inexact sums made odd, so that rounding them once more is still right."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.uint64) & 1 == 0)
    return select(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)
