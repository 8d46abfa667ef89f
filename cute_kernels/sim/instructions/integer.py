"""Integer and bit arithmetic. Opcodes that also take floats hand those over to `floating`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ..decoder import Decoder, instruction
from ..formats import PRED, SIGNED, TYPES, U16, U32, Float, Function, Pair, Type, Value, select
from ..syntax import Name
from ..threads import Strand
from . import floating

_ONE = np.uint64(1)


def _as_numbers(function: Function, of: Type) -> Function:
    """`function` on numbers of type `of`, as a function on their bits."""
    if not of.signed:
        return function
    number, bits = of.number, of.bits
    return lambda *values: function(*[value.view(number) for value in values]).view(bits)


def _remainder(a: Value, b: Value) -> Value:
    return select(b == 0, a, np.fmod(a, b))


def _quotient(a: Value, b: Value) -> Value:
    """Rounds towards zero. Division by zero gives all ones."""
    return select(b == 0, ~(b & 0), (a - np.fmod(a, b)) // b)


_SIGNLESS: dict[str, Function] = {"add": operator.add, "sub": operator.sub, "neg": lambda a: ~a + 1}
_SIGNED: dict[str, Function] = {"div": _quotient, "rem": _remainder, "min": np.minimum, "max": np.maximum, "abs": abs}


@instruction(*_SIGNLESS, *_SIGNED, "mul", "mad")
def arithmetic(d: Decoder) -> None:
    of = d.type()
    if isinstance(of, Float | Pair):
        floating.arithmetic(d, of)
    elif "cc" in d.modifiers:
        with_carry(d, of)
    elif d.name in ("mul", "mad"):
        _multiply(d, of)
    else:
        _elementary(d, of)


def _elementary(d: Decoder, of: Type) -> None:
    function = _SIGNLESS.get(d.name) or _as_numbers(_SIGNED[d.name], of)
    if d.name in ("add", "sub") and d.flag("sat"):
        wide = function
        function = _as_numbers(lambda a, b: saturate(wide(a.astype(np.int64), b.astype(np.int64)), of), of)
    elif d.name in ("min", "max") and d.flag("relu"):
        function = _as_numbers(lambda a, b: np.maximum(_SIGNED[d.name](a, b), 0), of)
    d.compute(function, of, *[of] * (len(d.operands) - 1))


def saturate(values: Value, of: Type) -> Value:
    """Clamp integers to the range of `of`."""
    have, want = np.iinfo(values.dtype), np.iinfo(of.number)
    return np.clip(values, max(have.min, want.min), min(have.max, want.max)).astype(of.number)


def _high_half_64(a: Value, b: Value, signed: bool) -> Value:
    (a1, a0), (b1, b0) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)
    return high - (a >> 63) * b - (b >> 63) * a if signed else high


def _product(of: Type, part: str) -> Function:
    if part == "lo":
        return operator.mul
    if of.size == 8:
        return lambda a, b: _high_half_64(a, b, of.signed)
    wide = TYPES[f"u{2 * of.width}"].bits

    def whole(a: Value, b: Value) -> Value:
        return of.decode(a).astype(wide) * of.decode(b).astype(wide)

    return whole if part == "wide" else lambda a, b: (whole(a, b) >> of.width).astype(of.bits)


def _multiply(d: Decoder, of: Type) -> None:
    part = d.require("lo", "hi", "wide")
    product, result = _product(of, part), TYPES[f"{of.name[0]}{2 * of.width}"] if part == "wide" else of
    if d.name == "mul":
        d.compute(product, result, of, of)
    else:
        d.compute(lambda a, b, c: product(a, b) + c, result, of, of, result)


@instruction("addc", "subc", "madc")
def with_carry(d: Decoder, of: Type | None = None) -> None:
    of = of or d.type()
    product = _product(of, d.require("lo", "hi")) if d.name.startswith("mad") else lambda a: a
    *factors, addend = d.sources(d.operands[1:], of)
    flag, subtracts = d.file.slot("carry", np.False_), d.name.startswith("sub")
    carry_in = flag if d.name.endswith("c") else d.file.constant(0, PRED)
    result, carry_out = d.target(d.operands[0], of), flag if d.flag("cc") else d.target(Name("_"), PRED)
    d.reads.append(carry_in)
    d.writes.append(carry_out)

    def run(s: Strand) -> None:
        r = s.registers
        a, b, carry = product(*[r[slot] for slot in factors]), r[addend], r[carry_in]
        total = a - b - carry if subtracts else a + b + carry
        r[result], r[carry_out] = total, (total > a if subtracts else total < a) | carry & (total == a)

    d.emit(run)


_LOGIC: dict[str, Function] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}


@instruction(*_LOGIC)
def logic(d: Decoder) -> None:
    of = d.type()
    d.compute(_LOGIC[d.name], of, *[of] * (len(d.operands) - 1))


@instruction("lop3")
def truth_table(d: Decoder) -> None:
    of, table = d.type(), d.literal(d.operands[4])

    def function(a: Value, b: Value, c: Value, _: Value) -> Value:
        result = a & 0
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    d.compute(function, of, of, of, of, of)


@instruction("shl", "shr")
def shift(d: Decoder) -> None:
    """NumPy, like PTX, shifts everything out when the amount is the width or more."""
    of = d.type()
    move = operator.lshift if d.name == "shl" else operator.rshift
    bits, number, width = of.bits, of.number, of.width
    if isinstance(d.operands[2], int):
        amount = number(min(d.operands[2] & 0xFFFFFFFF, width))
        d.compute(_as_numbers(lambda a, _: move(a, amount), of), of, of, U32)
    else:
        d.compute(lambda a, n: move(a.view(number), np.minimum(n, width).astype(number)).view(bits), of, of, U32)


def _concatenate(low: Value, high: Value) -> Value:
    return high.astype(np.uint64) << 32 | low.astype(np.uint64)


@instruction("shf")
def funnel_shift(d: Decoder) -> None:
    left, clamp, of = d.require("l", "r") == "l", d.require("clamp", "wrap") == "clamp", d.type()

    def function(low: Value, high: Value, amount: Value) -> Value:
        amount = np.minimum(amount, 32) if clamp else amount & 31
        return (_concatenate(low, high) >> (32 - amount if left else amount)).astype(np.uint32)

    d.compute(function, of, of, of, U32)


@instruction("prmt")
def permute_bytes(d: Decoder) -> None:
    def function(low: Value, high: Value, selectors: Value) -> Value:
        both, result = _concatenate(low, high), np.uint32(0)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = (both >> 8 * (selector & 7)).astype(np.uint32) & 0xFF
            result = result | select(selector & 8 != 0, (byte >> 7) * 0xFF, byte) << 8 * place
        return result

    of = d.type()
    d.compute(function, of, of, of, of)


def _ones(count: Value) -> Value:
    return (_ONE << count.astype(np.uint64)) - _ONE


@instruction("bfe")
def extract_field(d: Decoder) -> None:
    of = d.type()

    def function(a: Value, start: Value, length: Value) -> Value:
        start, length = start & 0xFF, length & 0xFF
        mask = _ones(length).astype(of.bits)
        field = (of.decode(a) >> np.minimum(start, of.width).astype(of.number)).view(of.bits) & mask
        return select(field > mask >> 1, field | ~mask, field) if of.signed else field

    d.compute(function, of, of, U32, U32)


@instruction("bfi")
def insert_field(d: Decoder) -> None:
    of = d.type()

    def function(field: Value, into: Value, start: Value, length: Value) -> Value:
        start = (start & 0xFF).astype(of.bits)
        mask = _ones(length & 0xFF).astype(of.bits) << start
        return into & ~mask | field << start & mask

    d.compute(function, of, of, of, U32, U32)


def _bit_length(a: Value) -> Value:
    wide = a.astype(np.uint64)
    high, low = (np.frexp(half.astype(np.float64))[1] for half in (wide >> 32, wide & 0xFFFFFFFF))
    return select(high > 0, high + 32, low).astype(np.uint32)


def _reversed_bits(a: Value, of: Type) -> Value:
    return sum(((a >> bit & 1) << of.width - 1 - bit for bit in range(of.width)), of.bits(0))


@instruction("popc", "clz", "brev", "bfind")
def count_bits(d: Decoder) -> None:
    of = d.type()
    as_shift = d.name == "bfind" and d.flag("shiftamt")

    def highest(a: Value) -> Value:
        length = _bit_length(select(a.view(SIGNED[of.size]) < 0, ~a, a) if of.signed else a)
        return select(length > 0, of.width - length, length - 1) if as_shift else length - 1

    functions: dict[str, Function] = {
        "popc": lambda a: np.bitwise_count(a).astype(np.uint32),
        "clz": lambda a: of.width - _bit_length(a),
        "brev": lambda a: _reversed_bits(a, of),
        "bfind": highest,
    }
    d.compute(functions[d.name], of if d.name == "brev" else U32, of)


_ORDERS: dict[str, Any] = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ORDERS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}


def _comparison(d: Decoder, of: Type) -> Function:
    if isinstance(of, Float):
        return floating.comparison(d, of)
    order, number = _ORDERS[name := d.require(*_ORDERS)], of.number
    return order if not of.signed or name in ("eq", "ne") else lambda a, b: order(a.view(number), b.view(number))


@instruction("setp")
def set_predicate(d: Decoder) -> None:
    of, combine = d.type(), _LOGIC.get(d.option("and", "or", "xor"))
    compare = _comparison(d, of.half if isinstance(of, Pair) else of)
    if not combine and not isinstance(d.operands[0], tuple):
        d.compute(compare, PRED, of, of)
        return
    a, b = (d.source(operand, of) for operand in d.operands[1:3])
    c = d.source(d.operands[3] if combine else 1, PRED)
    first, second = d.target_and_flag(PRED)
    merge = combine or operator.and_

    def run(s: Strand) -> None:
        r = s.registers
        if isinstance(of, Pair):
            p, q = map(compare, of.split(r[a]), of.split(r[b]))
        else:
            q = ~(p := compare(r[a], r[b]))
        r[first], r[second] = merge(p, r[c]), merge(q, r[c])

    d.emit(run)


@instruction("set")
def set_value(d: Decoder) -> None:
    result, of = d.type(), d.type()
    compare = _comparison(d, of.half if isinstance(of, Pair) else of)
    one = result.half if isinstance(result, Pair) else U16 if isinstance(of, Pair) else result
    true = one.encode(np.float32(1)) if isinstance(one, Float) else ~one.bits(0)

    def function(a: Value, b: Value) -> Value:
        return select(compare(a, b), true, one.bits(0))

    d.compute(floating.on_halves(function, of) if isinstance(of, Pair) else function, result, of, of)


@instruction("dp4a")
def dot_product(d: Decoder) -> None:
    left, right = (TYPES[d.type().name[0] + "8"] for _ in range(2))

    def function(a: Value, b: Value, total: Value) -> Value:
        for shift in range(0, 32, 8):
            x, y = (of.decode((v >> shift).astype(np.uint8)).astype(np.uint32) for of, v in ((left, a), (right, b)))
            total = total + x * y
        return total

    d.compute(function, U32, U32, U32, U32)


@instruction("selp")
def choose(d: Decoder) -> None:
    of = d.type()
    d.compute(lambda a, b, condition: select(condition, a, b), of, of, of, PRED)
