"""The warp-wide matrix multiply of sm_80 and later, on fragments in registers."""

import itertools
import math
from typing import Any

import cutlass.cute as cute

from primitives._asm import InOut, asm
from primitives._define import SM80, primitive, since
from primitives._operands import fill, registers, writable_registers
from primitives._products import Product, Signed


@primitive(SM80)
def mma(
    acc: cute.Tensor,
    a: cute.Tensor | cute.TensorSSA,
    b: cute.Tensor | cute.TensorSSA,
    *,
    signed: Signed = None,
    saturate: bool = False,
) -> None:
    """`mma.sync.aligned.m16n8kK.row.col` (sm_80+; fp8 on sm_89+): `acc += a @ b.T`.

    The whole warp calls it, and the result is ready on return. One instruction takes 4 elements of `acc` (16×8), 4
    registers of `a` (16 rows, 32 bytes of K) and 2 of `b` (8 rows). Longer fragments hold several blocks in CuTe's
    order: (M, N) for `acc`, (M, K) for `a` and (N, K) for `b`, the first fastest. Register r of lane t holds 4 bytes
    at byte 4 (t % 4) of a row: for `a`, row t / 4 + 8 (r % 2), 16 (r / 2) bytes on; for `b`, row t / 4, 16 r bytes
    on. The layout of `acc`, Float32 inputs, `signed` and `saturate` are as in `wgmma`.
    """
    sums, left, right = writable_registers("acc", acc), registers("a", a), registers("b", b)
    product = Product.of(acc.element_type, a.element_type, b.element_type, signed)
    product.check_options(negate=False, saturate=saturate)
    if product.kind == "f8f6f4":
        since(89).require("warp_mma.mma of fp8")
    size = acc.element_type.width // 8
    steps = max(1, math.isqrt(len(left) * len(right) * size // (8 * len(sums))))
    m_blocks, n_blocks = len(left) // (4 * steps), len(right) // (2 * steps)
    if (len(sums), len(left), len(right)) != (size * m_blocks * n_blocks, 4 * m_blocks * steps, 2 * n_blocks * steps):
        raise ValueError(
            f"acc, a and b have {len(sums)}, {len(left)} and {len(right)} registers; for m × n × k blocks pass "
            f"{size} m n, 4 m k and 2 n k"
        )
    operands: dict[str, Any] = {f"d{i}": InOut(sums[i * size :][:size]) for i in range(m_blocks * n_blocks)}
    operands |= {f"a{i}": left[4 * i :][:4] for i in range(m_blocks * steps)}
    operands |= {f"b{i}": right[2 * i :][:2] for i in range(n_blocks * steps)}
    opcode = (
        f"mma.sync.aligned.m16n8k{product.step}.row.col{'.satfinite' if saturate else ''}"
        f".{product.d}.{product.a}.{product.b}.{product.d}"
    )
    lines = []
    for k, j, i in itertools.product(range(steps), range(n_blocks), range(m_blocks)):
        block = f"{{$d{i + m_blocks * j}}}"
        lines.append(f"{opcode} {block}, {{$a{i + m_blocks * k}}}, {{$b{j + n_blocks * k}}}, {block};")
    fill(acc, asm("\n".join(lines), **operands))
