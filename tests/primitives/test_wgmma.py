"""Every wgmma form and option, on integers whose sums are exact."""

import itertools
from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass import Float16, Float32, Int32

from cute_kernels.testing import assert_equal, random_values, small_integers, strategies
from cute_kernels.testing.fixtures import fuzz
from primitives import wgmma
from tests.primitives.support import (
    Tile,
    accumulator_fragments,
    data,
    fetch,
    operand_fragments,
    put,
    run,
    signs,
    thread,
    upload,
)

F16, BF16, F32, I32 = torch.float16, torch.bfloat16, torch.float32, torch.int32
E4M3, E5M2 = strategies.FP8_TYPES
TYPES = [
    (F16, F16, F16),
    (F32, F16, F16),
    (F32, BF16, BF16),
    (F32, F32, F32),
    *itertools.product((F16, F32), (E4M3, E5M2), (E4M3, E5M2)),
    *itertools.product((I32,), (torch.int8, torch.uint8), (torch.int8, torch.uint8)),
]
B_AT = 32 * 1024


def widths(sums):
    return tuple(n for n in range(8, 257, 8) if sums != I32 or n <= 32 or n % 16 == 0)


def test_the_forms_number_456():
    assert sum(len(widths(sums)) for sums, _, _ in TYPES) == 456


def multiply_each_width(a_tile, b_tile, ns, out):
    for i, n in enumerate(ns):
        acc = cute.make_rmem_tensor(n // 2, out.element_type)
        wgmma.fence()
        wgmma.mma(
            acc,
            a_tile.at(data()),
            replace(b_tile, rows=n).at(data(B_AT)),
            accumulate=False,
            signed=signs(a_tile, b_tile),
        )
        wgmma.commit()
        wgmma.wait(0, acc)
        put(out[i, thread(), None], 0, acc)


@cute.kernel
def many_forms(a, b, out, a_tile: cutlass.Constexpr, b_tile: cutlass.Constexpr, ns: cutlass.Constexpr):
    upload(a)
    upload(b, B_AT)
    multiply_each_width(a_tile, b_tile, ns, out)


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize(("sums", "a_type", "b_type"), TYPES, ids=lambda dtype: str(dtype)[6:])
@fuzz(simulated=1, gpu=3, seed=strategies.seeds())
def test_every_form(backend, sums, a_type, b_type, half, seed):
    ns = widths(sums)[half::2]
    a_tile, b_tile = (Tile(dtype, rows, 32 // dtype.itemsize, 32) for dtype, rows in ((a_type, 64), (b_type, 256)))
    a, b = a_tile.values(seed), b_tile.values(seed + 1)
    out = torch.zeros(len(ns), 128, 128, dtype=sums, device=backend.device)
    run(many_forms, a_tile.image(a).to(backend.device), b_tile.image(b).to(backend.device), out, a_tile, b_tile, ns)
    expected = accumulator_fragments(a.double() @ b.double().T)
    for i, n in enumerate(ns):
        assert_equal(out[i, :, : n // 2], expected[:, : n // 2])


@dataclass(frozen=True)
class Case:
    sums: torch.dtype
    a: Tile
    b: Tile
    a_in_registers: bool = False
    negate_a: bool = False
    negate_b: bool = False
    saturate: bool = False


@cute.kernel
def one_product(a, b, sums, accumulate, case: cutlass.Constexpr):
    acc = fetch(sums, thread(), case.a.rows * case.b.rows // 128)
    if cutlass.const_expr(case.a_in_registers):
        left = fetch(a, thread(), case.a.rows * case.a.depth // 128)
    else:
        upload(a)
        left = case.a.at(data())
    upload(b, B_AT)
    wgmma.fence(acc, *([left] * case.a_in_registers))
    options = {"negate_a": case.negate_a, "negate_b": case.negate_b, "saturate": case.saturate}
    wgmma.mma(acc, left, case.b.at(data(B_AT)), accumulate=accumulate, signed=signs(case.a, case.b), **options)
    wgmma.commit()
    wgmma.wait(0, acc)
    put(sums, thread(), acc)


def multiply(backend, case, a, b, before, accumulate):
    left = operand_fragments(a, 4, 16) if case.a_in_registers else case.a.image(a)
    sums = accumulator_fragments(before).contiguous().to(backend.device)
    run(one_product, left.flatten().to(backend.device), case.b.image(b).to(backend.device), sums, accumulate, case)
    return sums


LAYOUTS = [
    Case(F32, Tile(BF16, 128, 128, swizzle, a_major), Tile(BF16, 128, 128, swizzle, b_major))
    for swizzle in (0, 32, 64, 128)
    for a_major, b_major in ((True, False), (False, True))
]
OPTIONS = [
    Case(F16, Tile(F16, 64, 64, 64, False), Tile(F16, 96, 64, 32, False), negate_a=True),
    Case(F32, Tile(F32, 64, 64, 128), Tile(F32, 24, 64, 0), negate_b=True),
    Case(F32, Tile(E4M3, 128, 128, 64), Tile(E5M2, 40, 128, 128), negate_a=True, negate_b=True),
    Case(I32, Tile(torch.int8, 64, 256, 128), Tile(torch.uint8, 48, 256, 32)),
    Case(F32, Tile(BF16, 128, 64), Tile(BF16, 64, 64, 128, False), a_in_registers=True, negate_a=True),
    Case(F16, Tile(F16, 64, 64), Tile(F16, 256, 64), a_in_registers=True, negate_b=True),
    Case(F32, Tile(F32, 64, 32), Tile(F32, 16, 32), a_in_registers=True),
    Case(F32, Tile(E5M2, 64, 128), Tile(E4M3, 8, 128), a_in_registers=True),
    Case(I32, Tile(torch.uint8, 128, 128), Tile(torch.int8, 32, 128), a_in_registers=True),
]


@pytest.mark.parametrize("case", LAYOUTS + OPTIONS)
@fuzz(simulated=1, gpu=5, seed=strategies.seeds())
def test_layouts_and_options(backend, case, seed):
    a, b = case.a.values(seed), case.b.values(seed + 1)
    before = small_integers((case.a.rows, case.b.rows), case.sums, seed=seed + 2, limit=50)
    product = a.double() @ b.double().T * (-1) ** (case.negate_a + case.negate_b)
    for accumulate in (False, True):
        expected = accumulator_fragments(product + accumulate * before.double())
        assert_equal(multiply(backend, case, a, b, before, accumulate), expected)


@pytest.mark.parametrize("saturate", [False, True])
def test_integer_sums_wrap_or_saturate(backend, saturate):
    case = Case(I32, Tile(torch.uint8, 64, 32, 32), Tile(torch.uint8, 16, 32, 32), saturate=saturate)
    a, b, before = case.a.values(1), case.b.values(2), torch.full((64, 16), 2**31 - 500_000, dtype=I32)
    exact = a.long() @ b.long().T + before
    expected = exact.clamp(max=2**31 - 1) if saturate else exact.int()
    assert_equal(multiply(backend, case, a, b, before, True), accumulator_fragments(expected))


def test_tf32_ignores_the_low_13_bits(backend):
    case = Case(F32, Tile(F32, 64, 8, 32), Tile(F32, 8, 8, 32))
    a = random_values((64, 8), F32)
    sums = multiply(backend, case, a, torch.eye(8), torch.zeros(64, 8), False)
    assert_equal(sums, accumulator_fragments((a.view(I32) & -(2**13)).view(F32)))


def test_register_counts_and_element_widths():
    assert [wgmma.accumulator_registers(64, dtype) for dtype in (Float32, Int32, Float16)] == [32, 32, 16]
    kinds = (cutlass.TFloat32, Int32, cutlass.BFloat16, cutlass.Uint16, cutlass.Float8E5M2, cutlass.Int4)
    assert [wgmma.element_bits(dtype) for dtype in kinds] == [32, 32, 16, 16, 8, 4]
    for dtype in (cutlass.Uint32, cutlass.Float64):
        with pytest.raises(TypeError, match=dtype.__name__):
            wgmma.element_bits(dtype)
