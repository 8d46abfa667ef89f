import contextlib
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cute_kernels.sim import ParseError, UnsupportedError, program
from cute_kernels.sim.parser import parse
from cute_kernels.sim.syntax import Address, FloatBits, Name
from tests.sim.ptx import kernel, wait

names = st.from_regex(r"[%$_a-z][a-z0-9_]{1,6}", fullmatch=True).map(Name)
integers = st.integers(-(2**63), 2**64 - 1)
floats = st.sampled_from([4, 8]).flatmap(
    lambda size: st.builds(FloatBits, st.integers(0, 256**size - 1), st.just(size))
)
scalars = names | integers | floats | names.map(lambda name: Name(name.text, negated=True))
vectors = st.lists(scalars, min_size=1, max_size=4).map(tuple)
operands = scalars | vectors | st.builds(Address, st.none() | names, integers, st.just(()) | vectors)
opcodes = st.from_regex(r"[a-z]{2,6}(\.[a-zL0-9_]{1,6}(::[a-z0-9]{1,4}){0,2}){0,4}", fullmatch=True)
statements = st.tuples(opcodes, st.lists(operands, max_size=4).map(tuple), st.none() | names)
gaps = st.sampled_from([" ", "\t", "\n", "\r\n", " // a; {comment\n", " /* another\n} */ "])


def tokens(operand, base):
    if isinstance(operand, Name):
        return ["!"] * operand.negated + [operand.text]
    if isinstance(operand, int):
        return ["-"] * (operand < 0) + [base.format(abs(operand))]
    if isinstance(operand, FloatBits):
        return [f"0{'f' if operand.size == 4 else 'd'}{operand.bits:0{2 * operand.size}X}"]
    if isinstance(operand, tuple):
        return ["{", *listed(operand, base), "}"]
    coordinates = [",", *tokens(operand.coordinates, base)] if operand.coordinates else []
    return ["[", *([operand.base.text, "+"] if operand.base else []), *tokens(operand.offset, base), *coordinates, "]"]


def listed(items, base):
    return [token for item in items for token in [",", *tokens(item, base)]][1:]


@settings(max_examples=100, deadline=None)
@given(st.lists(statements, max_size=4), gaps, st.sampled_from(["{}", "0x{:x}", "0X{:X}U", "0{:o}", "0b{:b}"]))
def test_printed_instructions_parse_back(written, gap, base):
    words = []
    for opcode, items, guard in written:
        words += [*(["@", guard.text] if guard else []), opcode, *listed(items, base), ";"]
    parsed = parse(f".entry k() {{ {gap.join(words)} }}").kernels["k"].instructions
    assert [each[:3] for each in parsed] == written


VALID = kernel("ld.global.v2.f32 {r1, r2}, [arg0+-8]; fma.rn.f32 r1, r1, 0f3F800000, 1.5;" + wait("smem+8", 1), [0])


@settings(max_examples=300, deadline=None)
@given(
    st.integers(0, len(VALID)),
    st.integers(0, 12),
    st.text('{}[]()<>;,.:@!|+-="/* \n0189xrp%', max_size=4) | st.text(max_size=3),
)
def test_damaged_text_is_decoded_or_refused_cleanly(start, length, inserted):
    text = VALID[:start] + inserted + VALID[start + length :]
    with contextlib.suppress(ParseError, UnsupportedError):
        module = parse(text)
        assert all(program.Program(module, each).segments for each in module.kernels.values())


@settings(deadline=None)
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_decimal_floats_keep_their_value(value):
    (instruction,) = parse(f".entry k() {{ mov {value:.17e}; }}").kernels["k"].instructions
    assert instruction.operands == (FloatBits(*struct.unpack("Q", struct.pack("d", value)), 8),)


def test_scopes_keep_labels_and_registers_apart():
    text = ".entry k() { .reg .b32 a<2>; { .reg .pred a1; L: x; } { y; L: z; } }"
    x, y, _ = parse(text).kernels["k"].instructions
    assert (x.scope.label("L"), y.scope.label("L")) == (0, 2)
    assert (x.scope.register("a1")[1], y.scope.register("a1")[1], y.scope.register("a2")) == ("pred", "b32", None)


def test_declarations():
    module = parse(
        """.target sm_90a, debug
        .global .align 2 .u16 table[] = {1, 2, 3};
        .extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);
        .entry k(.param .u64 .ptr .global .align 1 p, .param .align 64 .b8 m[128])
        .reqntid 64, 2 { .local .f32 s[2][3]; }
        .section .debug_info { .b8 1 }"""
    )
    k = module.kernels["k"]
    found = [(each.name, each.size, each.alignment) for each in (*module.variables, *k.parameters, *k.variables)]
    assert found == [("table", 6, 2), ("p", 8, 8), ("m", 128, 64), ("s", 24, 4)]
    assert (module.target, k.directives) == ("sm_90a", {"reqntid": (64, 2)})


def test_all_lines_of_inline_assembly_belong_to_its_call():
    text = ".entry k() {\n.loc 1 7 0\n// begin inline asm\na;\n.loc 1 8 0\nb;\n// end inline asm\n"
    text += '.loc 1 9 0\nc; }\n.file 1 "f"'
    module = parse(text)
    assert [each.source for each in module.kernels["k"].instructions] == [(1, 7), (1, 7), (1, 9)]
    assert module.files == {1: "f"}


@pytest.mark.parametrize("text", [".entry k() {\n\n add r1 r2; }", ".entry k() {\n\n" + "{" * 5000, "\n\nnonsense"])
def test_errors_give_the_line(text):
    with pytest.raises(ParseError, match="line 3 of the PTX: expected"):
        parse(text)
