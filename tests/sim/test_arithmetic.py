"""Scalar instructions against Python's exact arithmetic and torch's conversions, on per-thread and uniform values."""

import itertools
import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.sim.ptx import run

REGISTERS = {16: "h", 32: "r", 64: "x"}


def evaluate(text, widths, rows):
    """Run `text`, with result {d} and inputs {a}, {b}, {c} of those `widths`, on rows of bits."""
    names = [f"{REGISTERS[width]}{i}" for i, width in enumerate(widths)]
    table = np.zeros((len(rows), 4), np.uint64)
    table[:, 1 : len(widths)] = rows
    loads = "".join(f"ld.global.b{widths[i]} {names[i]}, [x7+{8 * i}];" for i in range(1, len(widths)))
    code = text.format(**dict(zip("dabc", names, strict=False)))
    results = []
    # With a loop, all threads read the same row, so the values are scalars.
    for index, count in ("rank", len(rows)), ("0", min(len(rows), 300)):
        data = torch.from_numpy(table.copy())
        step = f"mad.wide.u32 x7, r9, 32, arg0; {loads} {code}; st.global.b{widths[0]} [x7], {names[0]};"
        loop = f"add.u32 r9, r9, 1; setp.lt.u32 p7, r9, {count}; @p7 bra NEXT;" * (index == "0")
        run(f"mov.u32 r9, {index}; NEXT: {step} {loop}", data, grid=1 if loop else count, block=1, target="sm_100a")
        results.append(data.numpy()[:count, 0].tolist())
    assert results[1] == results[0][: len(results[1])]
    return results[0]


def samples(widths):
    generator = random.Random(0)
    edges = [[0, 1, 5, 31, 32, 64, 2 ** (w - 1) - 1, 2 ** (w - 1), 2**w - 1] for w in widths]
    rows = [*itertools.product(*edges), *([generator.getrandbits(w) for w in widths] for _ in range(60))]
    generator.shuffle(rows)
    return rows


def signed(value, width=32):
    return (value + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)


def divide(a, b):
    return math.trunc(Fraction(a, b)) if b else -1


def field(a, start, length, width=32):
    start, length = start & 255, length & 255
    return signed(signed(a, width) >> start, min(length, width)) if length else 0


def permute(a, b, selectors):
    picks = [((b << 32 | a) >> 8 * (selectors >> 4 * i & 7) & 255, selectors >> 4 * i & 8) for i in range(4)]
    return sum((255 * (byte >> 7) if sign else byte) << 8 * i for i, (byte, sign) in enumerate(picks))


INTEGER = [
    ("sub.s16 {d}, {a}, {b}", (16, 16, 16), lambda a, b: a - b),
    ("add.sat.s32 {d}, {a}, {b}", (32, 32, 32), lambda a, b: max(-(2**31), min(signed(a) + signed(b), 2**31 - 1))),
    ("neg.s64 {d}, {a}", (64, 64), lambda a: -a),
    ("abs.s32 {d}, {a}", (32, 32), lambda a: abs(signed(a))),
    ("min.s32 {d}, {a}, {b}", (32, 32, 32), lambda a, b: min(signed(a), signed(b))),
    ("max.u64 {d}, {a}, {b}", (64, 64, 64), max),
    ("mul.hi.s32 {d}, {a}, {b}", (32, 32, 32), lambda a, b: signed(a) * signed(b) >> 32),
    ("mul.hi.u64 {d}, {a}, {b}", (64, 64, 64), lambda a, b: a * b >> 64),
    ("mul.hi.s64 {d}, {a}, {b}", (64, 64, 64), lambda a, b: signed(a, 64) * signed(b, 64) >> 64),
    ("mul.wide.u16 {d}, {a}, {b}", (32, 16, 16), lambda a, b: a * b),
    ("mad.wide.s32 {d}, {a}, {b}, {c}", (64, 32, 32, 64), lambda a, b, c: signed(a) * signed(b) + c),
    ("div.s32 {d}, {a}, {b}", (32, 32, 32), lambda a, b: divide(signed(a), signed(b))),
    ("div.u64 {d}, {a}, {b}", (64, 64, 64), divide),
    ("rem.s32 {d}, {a}, {b}", (32, 32, 32), lambda a, b: signed(a) - signed(b) * divide(signed(a), signed(b))),
    ("add.cc.u32 {d}, {a}, {b}; addc.u32 {d}, {c}, 0", (32,) * 4, lambda a, b, c: c + (a + b >> 32)),
    ("sub.cc.u32 {d}, {a}, {b}; subc.u32 {d}, {c}, 0", (32,) * 4, lambda a, b, c: c - (a < b)),
    ("mad.lo.cc.u32 {d}, {a}, {b}, {c}; madc.hi.u32 {d}, {a}, {b}, 0", (32,) * 4, lambda a, b, c: a * b + c >> 32),
    ("shl.b32 {d}, {a}, {b}", (32, 32, 32), lambda a, b: a << min(b, 32)),
    ("shr.s64 {d}, {a}, {b}", (64, 64, 32), lambda a, b: signed(a, 64) >> b),
    ("shr.u16 {d}, {a}, {b}", (16, 16, 32), lambda a, b: a >> b),
    ("shr.s32 {d}, {a}, 40", (32, 32), lambda a: signed(a) >> 40),
    ("shf.l.wrap.b32 {d}, {a}, {b}, {c}", (32,) * 4, lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
    ("shf.r.clamp.b32 {d}, {a}, {b}, {c}", (32,) * 4, lambda a, b, c: (b << 32 | a) >> min(c, 32)),
    ("lop3.b32 {d}, {a}, {b}, {c}, 0x6A", (32,) * 4, lambda a, b, c: a & b ^ c),
    ("prmt.b32 {d}, {a}, {b}, {c}", (32,) * 4, permute),
    ("bfe.u32 {d}, {a}, {b}, {c}", (32,) * 4, lambda a, b, c: a >> b % 256 & 2 ** (c % 256) - 1),
    ("bfe.s32 {d}, {a}, {b}, {c}", (32,) * 4, field),
    ("bfi.b32 {d}, {a}, {b}, {c}, 8", (32,) * 4, lambda a, b, c: b & ~(255 << c % 256) | a % 256 << c % 256),
    ("popc.b64 {d}, {a}", (32, 64), int.bit_count),
    ("clz.b64 {d}, {a}", (32, 64), lambda a: 64 - a.bit_length()),
    ("bfind.s32 {d}, {a}", (32, 32), lambda a: max(signed(a), ~signed(a)).bit_length() - 1),
    ("brev.b32 {d}, {a}", (32, 32), lambda a: int(f"{a:032b}"[::-1], 2)),
    ("setp.lt.s32 p0, {a}, {b}; selp.b32 {d}, 7, -1, p0", (32,) * 3, lambda a, b: 7 if signed(a) < signed(b) else -1),
    (
        "setp.ne.u32 p2, {c}, 0; setp.hs.or.u32 p0|p1, {a}, {b}, !p2; selp.b32 {d}, 1, 0, p1",
        (32,) * 4,
        lambda a, b, c: a < b or not c,
    ),
    ("set.gt.u32.s32 {d}, {a}, {b}", (32,) * 3, lambda a, b: -(signed(a) > signed(b))),
    (
        "dp4a.s32.u32 {d}, {a}, {b}, {c}",
        (32,) * 4,
        lambda a, b, c: c + sum(signed(a >> i, 8) * (b >> i & 255) for i in (0, 8, 16, 24)),
    ),
    ("cvt.s64.s16 {d}, {a}", (64, 16), lambda a: signed(a, 16)),
    ("cvt.s8.s32 {d}, {a}", (32, 32), lambda a: signed(a, 8)),
    ("cvt.sat.u8.s32 {d}, {a}", (16, 32), lambda a: max(0, min(signed(a), 255))),
    ("mov.b64 {d}, {{{a}, {b}}}", (64, 32, 32), lambda a, b: b << 32 | a),
    ("mov.b32 {{_, {d}}}, {a}", (16, 32), lambda a: a >> 16),
]


@pytest.mark.parametrize(("text", "widths", "reference"), INTEGER, ids=[case[0].split()[0] for case in INTEGER])
def test_integers(text, widths, reference):
    rows = samples(widths[1:])
    assert evaluate(text, widths, rows) == [reference(*row) % 2 ** widths[0] for row in rows]


def bits(tensor):
    return tensor.view(
        {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}[tensor.element_size()]
    ).tolist()


def columns(*tensors):
    return list(zip(*map(bits, tensors), strict=True))


def floats(seed, spread=20):
    generator = torch.Generator().manual_seed(seed)
    scales = 2.0 ** torch.randint(-spread, spread, (400,), generator=generator)
    ties = torch.randint(-4096, 4096, (100,), generator=generator) / 16
    return torch.cat([torch.randn(400, generator=generator) * scales, ties])


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16), ("f64", torch.float64)])
def test_conversions_of_floats(name, dtype):
    x = torch.cat([floats(0, 30), torch.tensor([math.inf, -0.0, 3.4e38, 1e-40])])
    width, narrow = 8 * dtype.itemsize, dtype is not torch.float64
    assert evaluate(f"cvt{'.rn' * narrow}.{name}.f32 {{d}}, {{a}}", (width, 32), columns(x)) == bits(x.to(dtype))
    back = evaluate(f"cvt{'.rn' * (not narrow)}.f32.{name} {{d}}, {{a}}", (32, width), columns(x.to(dtype)))
    assert back == bits(x.to(dtype).float())


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_conversions_of_fp8_pairs(name, dtype):
    pairs, top = torch.stack([floats(0), floats(1)], 1), torch.finfo(dtype).max
    packed = pairs.clamp(-top, top).to(dtype).view(torch.int16).ravel()
    assert evaluate(f"cvt.rn.satfinite.{name}x2.f32 {{d}}, {{b}}, {{a}}", (16, 32, 32), bits(pairs)) == bits(packed)
    widened = packed.view(dtype).half().view(torch.int32)
    assert evaluate(f"cvt.rn.f16x2.{name}x2 {{d}}, {{a}}", (32, 16), columns(packed)) == bits(widened)


def rounded(exact, direction, mantissa=23):
    """The bits of the float32 that a fraction in the normal range rounds to."""
    unit = Fraction(2) ** (math.frexp(abs(exact) * (1 - Fraction(1, 2**52)))[1] - 1 - mantissa)
    return int(np.float32(direction(exact / unit) * unit).view(np.uint32))


@pytest.mark.parametrize(
    ("mode", "direction"), [("rn", round), ("rz", math.trunc), ("rm", math.floor), ("rp", math.ceil)]
)
def test_rounding_directions(mode, direction):
    a, b, c = (floats(seed, 40)[:400] for seed in range(3))
    exact = [[Fraction(value) for value in row] for row in zip(a.tolist(), b.tolist(), c.tolist(), strict=True)]
    fused = evaluate(f"fma.{mode}.f32 {{d}}, {{a}}, {{b}}, {{c}}", (32,) * 4, columns(a, b, c))
    assert fused == [rounded(x * y + z, direction) for x, y, z in exact]
    quotients = evaluate(f"div.{mode}.f32 {{d}}, {{a}}, {{b}}", (32,) * 3, columns(a, b))
    assert quotients == [rounded(x / y, direction) for x, y, _ in exact]
    whole = evaluate(f"cvt.{mode}i.s32.f32 {{d}}, {{a}}", (32, 32), columns(a))
    assert whole == [max(-(2**31), min(direction(x), 2**31 - 1)) % 2**32 for x, _, _ in exact]
    rows = [row for row in samples([64]) if row[0]]
    assert evaluate(f"cvt.{mode}.f32.u64 {{d}}, {{a}}", (32, 64), rows) == [
        rounded(Fraction(n), direction) for (n,) in rows
    ]


def test_tf32_rounds_ties_away_from_zero():
    x = floats(0)[floats(0) != 0]
    away = [rounded(Fraction(v), lambda q: math.trunc(q + Fraction(1 if q > 0 else -1, 2)), 10) for v in x.tolist()]
    assert evaluate("cvt.rna.tf32.f32 {d}, {a}", (32, 32), columns(x)) == away


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16), ("f32", torch.float32)])
def test_packed_arithmetic(name, dtype):
    a, b = (floats(seed, 6).to(dtype) for seed in range(2))
    word, widths = (torch.int64, (64,) * 3) if name == "f32" else (torch.int32, (32,) * 3)
    for opcode, expected in ("add", a + b), ("mul", a * b):
        results = evaluate(f"{opcode}.rn.{name}x2 {{d}}, {{a}}, {{b}}", widths, columns(a.view(word), b.view(word)))
        assert results == bits(expected.view(word))


@pytest.mark.parametrize(
    ("text", "a", "b", "expected"),
    [
        ("max.f32 {d}, {a}, {b}", math.nan, 2.0, 2.0),
        ("max.NaN.f32 {d}, {a}, {b}", math.nan, 2.0, math.nan),
        ("min.f32 {d}, {a}, {b}", 0.0, -0.0, -0.0),
        ("mul.ftz.f32 {d}, {a}, {b}", -1e-30, 1e-10, -0.0),
        ("add.sat.f32 {d}, {a}, {b}", 0.75, 0.5, 1.0),
        ("copysign.f32 {d}, {a}, {b}", -1.0, 3.0, -3.0),
        ("ex2.approx.ftz.f32 {d}, {a}", -math.inf, 0.0, 0.0),
        ("rsqrt.approx.f32 {d}, {a}", 16.0, 0.0, 0.25),
        ("cvt.rn.bf16.f32 h0, {a}; fma.rn.f32.bf16 {d}, h0, h0, {b}", 3.0, 0.25, 9.25),
        ("set.lt.bf16x2.bf16x2 {d}, {a}, {b}", 2.0, 3.0, 1.0),
        ("cvt.rni.f32.f32 {d}, {a}", 2.5, 0.0, 2.0),
        ("cvt.rzi.s32.f32 {d}, {a}", math.nan, 0.0, 0.0),
        ("setp.ne.f32 p0, {a}, {b}; selp.f32 {d}, 1.0, 2.0, p0", math.nan, 1.0, 2.0),
        ("setp.ltu.f32 p0, {a}, {b}; selp.f32 {d}, 1.0, 2.0, p0", math.nan, 1.0, 1.0),
        ("testp.finite.f32 p0, {a}; selp.f32 {d}, 1.0, 2.0, p0", math.inf, 0.0, 2.0),
    ],
)
def test_special_values(text, a, b, expected):
    (result,) = evaluate(text, (32, 32, 32), columns(torch.tensor([a]), torch.tensor([b])))
    assert str(np.uint32(result).view(np.float32)) == str(expected)
