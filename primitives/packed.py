"""Float32 arithmetic two lanes at a time, and small aligned vectors in registers.

The arithmetic takes fragments of one even length. It is one `.f32x2` instruction a pair on sm_100 and later, and two
scalar ones before. Any thread calls it. The assembler may fuse a `mul` that feeds an `add`.
"""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Numeric

from primitives._asm import Out, asm
from primitives._define import SM75, SM80, SM90, SM100, primitive
from primitives._operands import Fragment, floats, from_registers, registers


@primitive(SM75)
def add(a: Fragment, b: Fragment) -> cute.TensorSSA:
    """`add.rn.f32x2` (sm_100+, else scalar): `a + b`."""
    return _pairwise("add", a=a, b=b)


@primitive(SM75)
def mul(a: Fragment, b: Fragment) -> cute.TensorSSA:
    """`mul.rn.f32x2` (sm_100+, else scalar): `a * b`."""
    return _pairwise("mul", a=a, b=b)


@primitive(SM75)
def fma(a: Fragment, b: Fragment, c: Fragment) -> cute.TensorSSA:
    """`fma.rn.f32x2` (sm_100+, else scalar): `a * b + c`, rounded once."""
    return _pairwise("fma", a=a, b=b, c=c)


@primitive(SM75)
def neg(a: Fragment) -> cute.TensorSSA:
    """`mul.rn.f32x2` by -1 (sm_100+, else scalar): `-a`. The bits of a NaN may change."""
    return _pairwise("mul", a=a, b=[Float32(-1)] * len(floats("a", a)))


@primitive(SM90)
def scale_e4m3(values: Fragment, scale: BFloat16) -> cute.TensorSSA:
    """`cvt.f16x2.e4m3x2` and `mul.bf16x2` (sm_90+): e4m3 values, four to a register, times `scale`, as BFloat16.

    The product is rounded once, and NaN stays NaN.
    """
    if not isinstance(scale, BFloat16):
        raise TypeError(f"scale is a {type(scale).__name__}; convert it to BFloat16")
    (scales,) = registers("scale", cute.full((2,), scale, BFloat16))
    # An e4m3 value is exact in bfloat16, so the high half of its float32 will do, which is quicker than rounding.
    text = (
        "{\n.reg .b16 low, high;\n.reg .b32 pair, x, y;\nmov.b32 {low, high}, $word;\n"
        "cvt.rn.f16x2.e4m3x2 pair, HALF;\nmov.b32 {low, high}, pair;\ncvt.f32.f16 x, low;\ncvt.f32.f16 y, high;\n"
        "prmt.b32 pair, x, y, 0x7632;\nmul.rn.bf16x2 $d, pair, $scales;\n}"
    )
    pairs = [
        asm(text.replace("HALF", half), d=Out(Int32), word=word, scales=scales, pure=True)[0]
        for word in registers("values", values)
        for half in ("low", "high")
    ]
    return from_registers(pairs, BFloat16)


@primitive(SM80)
def to_tf32(a: Fragment) -> cute.TensorSSA:
    """`cvt.rn.tf32.f32` (sm_90+; `cvt.rna` on sm_80+): floats rounded to 10 bits of fraction, at any length.

    The tensor cores cut a float32 short instead.
    """
    text = f"cvt.{'rn' if SM90.include_current() else 'rna'}.tf32.f32 $d, $a;"
    results = [asm(text, d=Out(Int32), a=word, pure=True)[0] for word in floats("a", a)]
    return from_registers(results, Float32, getattr(a, "shape", None))


@primitive(SM75)
def int32x8(values: Sequence[Any] = (0,) * 8) -> cute.Tensor:
    """A register tensor of 8 Int32: 32 bytes."""
    return _vector(Int32, values)


@primitive(SM75)
def float32x8(values: Sequence[Any] = (0,) * 8) -> cute.Tensor:
    """A register tensor of 4 Float32 pairs: 32 bytes."""
    return _vector(Float32, values)


@primitive(SM75)
def bfloat16x8(values: Sequence[Any] = (0,) * 8) -> cute.Tensor:
    """A register tensor of 4 BFloat16 pairs: 16 bytes."""
    return _vector(BFloat16, values)


def _vector(dtype: type[Numeric], values: Sequence[Any]) -> cute.Tensor:
    if len(values) != 8:
        raise ValueError(f"values has {len(values)} entries; pass 8")
    vector = cute.make_rmem_tensor(8, dtype)
    for i, value in enumerate(values):
        vector[i] = dtype(value)
    return vector


def _pairwise(verb: str, **fragments: Fragment) -> cute.TensorSSA:
    inputs = {name: floats(name, fragment) for name, fragment in fragments.items()}
    count = len(inputs["a"])
    if count % 2 or any(len(words) != count for words in inputs.values()):
        lengths = ", ".join(f"{name} has {len(words)}" for name, words in inputs.items())
        raise ValueError(f"{lengths} floats; pass the same even number in each")
    names = ", ".join(inputs)
    if SM100.include_current():
        packs = "".join(f"mov.b64 {name}, {{${name}}};\n" for name in inputs)
        lanes, text = 2, f"{{\n.reg .b64 d, {names};\n{packs}{verb}.rn.f32x2 d, {names};\nmov.b64 {{$d}}, d;\n}}"
    else:
        lanes, text = 1, f"{verb}.rn.f32 $d, {', '.join(f'${name}' for name in inputs)};"
    results = []
    for i in range(0, count, lanes):
        operands: dict[str, Any] = {name: words[i : i + lanes] for name, words in inputs.items()}
        results += asm(text, d=Out(Float32, lanes), pure=True, **operands)
    return from_registers(results, Float32, getattr(fragments["a"], "shape", None))
