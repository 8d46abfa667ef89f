"""The element types that tensor cores multiply."""

from dataclasses import dataclass
from typing import TypeAlias

from cutlass import BFloat16, Float8E4M3FN, Float8E5M2, Float16, Float32, Int8, Int32, Numeric, TFloat32, Uint8

Signed: TypeAlias = bool | tuple[bool, bool] | None

INPUT_NAMES = {
    Float16: "f16",
    BFloat16: "bf16",
    TFloat32: "tf32",
    Float32: "tf32",
    Float8E4M3FN: "e4m3",
    Float8E5M2: "e5m2",
    Int8: "s8",
    Uint8: "u8",
}
SUM_NAMES = {Float16: "f16", Float32: "f32", Int32: "s32"}

_FAMILIES = (
    ("f16", {"f16"}, {"f16", "f32"}),
    ("f16", {"bf16"}, {"f32"}),
    ("tf32", {"tf32"}, {"f32"}),
    ("f8f6f4", {"e4m3", "e5m2"}, {"f16", "f32"}),
    ("i8", {"s8", "u8"}, {"s32"}),
)


@dataclass(frozen=True)
class Product:
    """A legal choice of types, by their PTX names. `kind` is the family's name in tcgen05."""

    kind: str
    d: str
    a: str
    b: str
    step: int
    """The K of one instruction."""

    @staticmethod
    def of(acc: type[Numeric], a: type[Numeric], b: type[Numeric], signed: Signed) -> "Product":
        """The DSL turns Uint8 into Int8 whenever a tensor is sliced, so the sign of integers is taken from `signed`."""
        if {a, b} <= {Int8, Uint8}:
            if signed is None:
                raise ValueError(
                    "signed is None for 8-bit integers, whose sign the DSL's tensors do not keep; "
                    "pass True, False, or a pair of them for a and b"
                )
            a, b = (Int8 if sign else Uint8 for sign in (signed if isinstance(signed, tuple) else (signed, signed)))
        names = SUM_NAMES.get(acc, ""), INPUT_NAMES.get(a, ""), INPUT_NAMES.get(b, "")
        for kind, inputs, sums in _FAMILIES:
            if names[0] in sums and inputs.issuperset(names[1:]):
                return Product(kind, *names, step=256 // a.width)
        legal = "; ".join(f"{'/'.join(sorted(inputs))} into {'/'.join(sorted(sums))}" for _, inputs, sums in _FAMILIES)
        raise TypeError(f"a is {a.__name__}, b is {b.__name__} and acc is {acc.__name__}; use one of: {legal}")

    def check_options(self, *, negate: bool, saturate: bool) -> None:
        if negate and self.kind == "i8":
            raise ValueError(f"negate_a or negate_b is set for {self.a} inputs; only floats can be negated, so drop it")
        if saturate and self.kind != "i8":
            raise ValueError(f"saturate is set for {self.a} inputs; only integer sums saturate, so drop it")

    def check_width(self, n: int, multiple: int = 8) -> None:
        """Refuse an N that one instruction cannot have."""
        if self.kind == "i8" and n > 32:
            multiple = max(multiple, 16)
        if n % multiple or not 0 < n <= 256:
            raise ValueError(f"b gives N = {n}; with these {self.b} operands use a multiple of {multiple} up to 256")
