"""Hopper's asynchronous warpgroup matrix multiply (sm_90a).

All 128 threads of an aligned warpgroup call every instruction here, in the order `fence`, `mma`..., `commit`, `wait`.
In each 64-row block, accumulator element i of lane t in warp w is row 16 w + t / 4 + 8 (i / 2 % 2) and column
8 (i / 4) + 2 (t % 4) + i % 2.
"""

import itertools
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Numeric

from primitives._asm import InOut, asm
from primitives._define import SM90A, primitive
from primitives._operands import check_pending, fill, flag, pin, registers, space_of, writable_registers
from primitives._products import INPUT_NAMES, SUM_NAMES, Product, Signed
from primitives.descriptor import SharedMatrix

_ROWS = 64
_OTHER_ELEMENTS = ("Int32", "Int16", "Uint16", "Int4", "Uint4")


def element_bits(dtype: type[Numeric]) -> int:
    """The width of a tensor-core element type. Other types are refused."""
    if dtype not in INPUT_NAMES and dtype.__name__ not in _OTHER_ELEMENTS:
        known = ", ".join([*(kind.__name__ for kind in INPUT_NAMES), *_OTHER_ELEMENTS])
        raise TypeError(f"dtype is {dtype.__name__}, which is no tensor-core element; use one of {known}")
    return dtype.width


def accumulator_registers(n: int, dtype: type[Numeric]) -> int:
    """The 32-bit registers in which each thread holds its part of a 64×`n` accumulator."""
    if dtype not in SUM_NAMES:
        raise TypeError(f"dtype is {dtype.__name__}; accumulate in Float32, Float16 or Int32")
    if n not in range(8, 257, 8):
        raise ValueError(f"n is {n}; pass a multiple of 8 up to 256")
    return n * dtype.width // 64


@primitive(SM90A)
def fence(*fragments: cute.Tensor) -> None:
    """`wgmma.fence` (sm_90a): order earlier register accesses before the multiplies that follow.

    Name the `fragments` that ordinary code has just written, so that the compiler keeps those writes ahead of it.
    """
    pin(fragments)
    asm("wgmma.fence.sync.aligned;")


@primitive(SM90A)
def commit() -> None:
    """`wgmma.commit_group` (sm_90a): close a group of the multiplies issued since the last one."""
    asm("wgmma.commit_group.sync.aligned;")


@primitive(SM90A)
def wait(pending: int = 0, *accumulators: cute.Tensor) -> None:
    """`wgmma.wait_group` (sm_90a): wait until all but the newest `pending` groups are complete.

    Name the `accumulators` that will be read next, so that the compiler keeps those reads behind the wait.
    """
    check_pending(pending)
    asm(f"wgmma.wait_group.sync.aligned {pending};")
    pin(accumulators)


@primitive(SM90A)
def mma(
    acc: cute.Tensor,
    a: cute.Tensor | cute.TensorSSA,
    b: cute.Tensor,
    *,
    accumulate: bool | Boolean = True,
    negate_a: bool = False,
    negate_b: bool = False,
    signed: Signed = None,
    saturate: bool = False,
) -> None:
    """`wgmma.mma_async` (sm_90a): start `acc = ±a @ ±b.T + (acc if accumulate else 0)`.

    `a` is an (M, K) and `b` an (N, K) shared tile, or a tiled MMA's partition of one; 16-bit tiles may be M- or
    N-major. `a` may instead be a register fragment. One instruction is issued for each 64 rows and each 32 bytes of
    K; `acc` and a fragment `a` hold those blocks one after another, rows first. Float32 tiles are read as tf32.
    8-bit integers need `signed`, one flag or one each for `a` and `b`, and `saturate` clamps their sums. Neither `acc`
    nor `a` may be touched before `commit` and `wait`.
    """
    right, words = SharedMatrix.of("b", b), writable_registers("acc", acc)
    left = None if space_of("a", a) == AddressSpace.rmem else SharedMatrix.of("a", a)
    product = Product.of(acc.element_type, a.element_type, b.element_type, signed)
    product.check_options(negate=negate_a or negate_b, saturate=saturate)
    n = right.layout.block_rows or right.rows
    product.check_width(n)
    size, n_blocks = accumulator_registers(n, acc.element_type), right.rows // n
    m_blocks, operands = _shared_a(left, right) if left else _register_a(a, right.depth // product.step)
    if len(words) != size * m_blocks * n_blocks:
        raise ValueError(
            f"acc has {len(words)} registers and a {_ROWS * m_blocks}×{right.rows} product needs "
            f"{size * m_blocks * n_blocks}; give it {m_blocks * right.rows // 2} elements"
        )
    operands |= {f"d{i}": InOut(words[i * size :][:size]) for i in range(m_blocks * n_blocks)}
    opcode = (
        f"wgmma.mma_async.sync.aligned.m64n{n}k{product.step}{'.satfinite' if saturate else ''}"
        f".{product.d}.{product.a}.{product.b}"
    )
    constants = _constants(product, left, right, negate_a, negate_b)
    lines = ["{", ".reg .b64 a, b;"]
    for k, j in itertools.product(range(0, right.depth, product.step), range(n_blocks)):
        lines.append(f"add.s64 b, $b, {right.offset(n * j, k) >> 4};")
        for i in range(m_blocks):
            if left:
                lines.append(f"add.s64 a, $a, {left.offset(_ROWS * i, k) >> 4};")
            source = "a" if left else f"{{$a{i + m_blocks * k // product.step}}}"
            lines.append(f"{opcode} {{$d{i + m_blocks * j}}}, {source}, b, {'1' if k else '$keep'}{constants};")
    fill(acc, asm("\n".join([*lines, "}"]), **operands, b=right.wgmma_descriptor(n), keep=flag(accumulate)))


def _shared_a(left: SharedMatrix, right: SharedMatrix) -> tuple[int, dict[str, Any]]:
    if left.rows % _ROWS or left.depth != right.depth:
        raise ValueError(
            f"a is {left.rows}×{left.depth}; give it a multiple of {_ROWS} rows and the K of b, {right.depth}"
        )
    return left.rows // _ROWS, {"a": left.wgmma_descriptor(_ROWS)}


def _register_a(a: cute.Tensor | cute.TensorSSA, steps: int) -> tuple[int, dict[str, Any]]:
    words = registers("a", a)
    if len(words) % (4 * steps):
        raise ValueError(f"a has {len(words)} registers; the K of b needs {4 * steps} for each {_ROWS} rows")
    return len(words) // (4 * steps), {f"a{i}": words[4 * i :][:4] for i in range(len(words) // 4)}


def _constants(product: Product, left: SharedMatrix | None, right: SharedMatrix, *negated: bool) -> str:
    """The trailing operands: signs for floats, and transposes for 16-bit types."""
    tiles = [tile for tile in (left, right) if tile]
    numbers = [] if product.kind == "i8" else [-1 if negate else 1 for negate in negated]
    for tile in tiles:
        if product.kind == "f16":
            numbers.append(int(not tile.k_major))
        elif not tile.k_major:
            raise ValueError(f"{tile.what} is not K-major, which only 16-bit types may be; make K its contiguous mode")
    return "".join(f", {number}" for number in numbers)
