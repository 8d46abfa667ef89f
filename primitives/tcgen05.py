"""Blackwell's asynchronous matrix multiply into tensor memory (sm_100a, 100f, 103a). Simulated, not run on hardware.

One thread issues `mma` and `copy`, and the same thread calls `commit` to learn of their end through a barrier. With
`cta_group=2`, two blocks whose cluster ranks differ in the last bit work as a pair, and the even one issues for both.
"""

import itertools
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Int8, Int32

from primitives import mbarrier, tmem
from primitives._asm import asm
from primitives._copies import kernel_group_modifier, options
from primitives._define import TCGEN05, TCGEN05_INT8, primitive
from primitives._layout import Axis, Matrix
from primitives._operands import Int, Memory, flag, shared_address, space_of
from primitives._products import Product, Signed
from primitives.descriptor import STEP_BYTES, SharedMatrix

_SUM_CODES = {"f16": 0, "f32": 1, "s32": 2}
_INPUT_CODES = {"f16": 0, "bf16": 1, "tf32": 2, "e4m3": 0, "e5m2": 1, "u8": 0, "s8": 1}


@primitive(TCGEN05)
def fence_before_sync() -> None:
    """`tcgen05.fence::before_thread_sync` (sm_100a, 100f, 103a): order earlier tcgen05 work before the next sync.

    Any thread calls it, for its own work. It does not wait.
    """
    asm("tcgen05.fence::before_thread_sync;")


@primitive(TCGEN05)
def fence_after_sync() -> None:
    """`tcgen05.fence::after_thread_sync` (sm_100a, 100f, 103a): order later tcgen05 work after the last sync.

    Any thread calls it, for its own work. It does not wait.
    """
    asm("tcgen05.fence::after_thread_sync;")


@primitive(TCGEN05)
def commit(barrier: Memory, *, multicast: Int | None = None, cta_group: int = 1) -> None:
    """`tcgen05.commit.mbarrier::arrive::one` (sm_100a, 100f, 103a): arrive on `barrier` when earlier work has ended.

    The thread that issued those `mma`s and `copy`s calls it. With `multicast`, a mask of cluster ranks, the arrival
    goes to the barrier at the same offset in each of those blocks.
    """
    modifiers, extra = options(multicast=multicast)
    asm(
        f"tcgen05.commit{kernel_group_modifier(cta_group)}.mbarrier::arrive::one.shared::cluster{modifiers}.b64 [$at]"
        + (", $extra;" if extra else ";"),
        at=shared_address("barrier", barrier, mbarrier.BYTES),
        extra=extra,
    )


@primitive(TCGEN05)
def copy(destination: Memory, tile: cute.Tensor, *, cta_group: int = 1) -> None:
    """`tcgen05.cp.128x256b` (sm_100a, 100f, 103a): start copying a K-major (128, K) shared tile to a `tmem.operand`.

    One thread calls it, and then `commit`. A later `mma` of that thread sees the data without waiting.
    """
    source, start = SharedMatrix.of("tile", tile), tmem.address("destination", destination)
    if source.rows != tmem.LANES or not source.k_major:
        raise ValueError(f"tile has layout {tile.layout}; pass {tmem.LANES} rows with K contiguous")
    opcode, lines = f"tcgen05.cp{kernel_group_modifier(cta_group)}.128x256b", ["{", ".reg .b32 d;", ".reg .b64 a;"]
    for k in range(0, source.depth, STEP_BYTES // source.itemsize):
        lines += [f"add.s32 d, $d, {k * source.itemsize // 4};", f"add.s64 a, $a, {source.offset(0, k) >> 4};"]
        lines.append(f"{opcode} [d], a;")
    asm("\n".join([*lines, "}"]), d=start, a=source.tcgen05_descriptor(tmem.LANES))


@primitive(TCGEN05)
def mma(
    acc: cute.Tensor,
    a: cute.Tensor,
    b: cute.Tensor,
    *,
    accumulate: bool | Boolean = True,
    cta_group: int | cute.TiledMma = 1,
    negate_a: bool = False,
    negate_b: bool = False,
    signed: Signed = None,
    saturate: bool = False,
    weight_stationary: bool = False,
) -> None:
    """`tcgen05.mma[.ws].kind::K` (sm_100a, 100f, 103a): start `acc = ±a @ ±b.T + (acc if accumulate else 0)`.

    One thread calls it, and then `commit`. `acc` is a `tmem.accumulator`, `b` an (N, K) shared tile, and `a` an (M, K)
    shared tile or a `tmem.operand`; a tiled MMA's partitions and tensor-memory fragments serve too. Shared tiles may
    be M- or N-major, except Float32 ones, which are read as tf32. One instruction is issued for each 128 rows and each
    32 bytes of K. In a pair, each block holds half the rows of `a`, of `b` and of `acc`. `cta_group` may be a tiled
    MMA, which is only read. `signed` and `saturate` are as for `wgmma.mma`; integers need sm_100a.

    Where 64 or 32 rows of `acc` fill all lanes, a `tmem.operand` still has 128 rows: each part of N is multiplied by
    the rows in its own lanes, which may be copies or differ.
    """
    right, left = SharedMatrix.of("b", b), None if space_of("a", a) == AddressSpace.tmem else SharedMatrix.of("a", a)
    start, sums, rows = tmem.address("acc", acc), Matrix.of("acc", acc), left.layout if left else Matrix.of("a", a)
    product = Product.of(acc.element_type, a.element_type, b.element_type, signed)
    product.check_options(negate=negate_a or negate_b, saturate=saturate)
    group = cta_group if isinstance(cta_group, int) else _group_of(cta_group, product)
    opcode = f"tcgen05.mma{'.ws' if weight_stationary else ''}{kernel_group_modifier(group)}.kind::{product.kind}"
    m, n = sums.block_rows or min(sums.rows.size, tmem.LANES), (right.layout.block_rows or right.rows) * group
    _check_instruction(product, m, n, group, weight_stationary, left, right)
    folded = group == 2 or weight_stationary
    copies = tmem.LANES // m if folded and not left else 1
    _check_tiles(sums, rows, right, m, group, copies)
    _check_placement("acc", sums, (m, n), folded, (32 // acc.element_type.width,) * 2)
    if not left:
        _check_placement("a", rows, (m * copies, product.step), folded, (32 // a.element_type.width, 1))
    transposed = (bool(left and not left.k_major), not right.k_major)
    code = instruction_descriptor(product, m * group, n, transposed, (negate_a, negate_b), saturate)
    lines = ["{", ".reg .b32 d;", ".reg .b64 b;", f".reg .b{64 if left else 32} a;"]
    blocks = range(0, right.depth, product.step), range(0, sums.columns.size, n), range(0, sums.rows.size, m)
    for k, j, i in itertools.product(*blocks):
        lines += [
            f"add.s32 d, $d, {_cell(acc, sums, i, j)};",
            f"add.s64 a, $a, {left.offset(i, k) >> 4};" if left else f"add.s32 a, $a, {_cell(a, rows, i, k)};",
            f"add.s64 b, $b, {right.offset(j // group, k) >> 4};",
            f"{opcode} [d], {'a' if left else '[a]'}, b, $code, {'1' if k else '$keep'};",
        ]
    asm(
        "\n".join([*lines, "}"]),
        d=start,
        a=left.tcgen05_descriptor(m) if left else tmem.address("a", a),
        b=right.tcgen05_descriptor(n // group),
        code=Int32(code),
        keep=flag(accumulate),
    )


def instruction_descriptor(
    product: Product, m: int, n: int, transposed: tuple[bool, bool], negated: tuple[bool, bool], saturate: bool
) -> int:
    """The 32 bits that tell `tcgen05.mma` its types and its shape. In a pair, `m` and `n` cover both blocks."""
    types = _SUM_CODES[product.d] << 4 | _INPUT_CODES[product.a] << 7 | _INPUT_CODES[product.b] << 10
    switches = sum(on << bit for bit, on in enumerate((*negated, *transposed), start=13))
    return saturate << 3 | types | switches | n >> 3 << 17 | m >> 4 << 24


def _group_of(tiled_mma: cute.TiledMma, product: Product) -> int:
    op: Any = getattr(tiled_mma, "op", None)
    if not hasattr(op, "cta_group"):
        raise TypeError(f"cta_group is a {type(tiled_mma).__name__}; pass 1, 2 or a tiled MMA of a tcgen05 operation")
    signs = op.a_dtype is Int8, op.b_dtype is Int8
    if (expected := Product.of(op.acc_dtype, op.a_dtype, op.b_dtype, signs)) != product:
        raise TypeError(f"the tiled MMA is for {expected} and the tiles hold {product}; give them the same types")
    return op.cta_group.value


def _cell(tensor: cute.Tensor, layout: Matrix, row: int, column: int) -> int:
    """An element's tensor-memory address, from the tensor's start."""
    return (layout.rows(row) + layout.columns(column)) * tensor.element_type.width // 32


def _check_instruction(
    product: Product, m: int, n: int, group: int, stationary: bool, left: SharedMatrix | None, right: SharedMatrix
) -> None:
    if product.kind == "i8":
        TCGEN05_INT8.require("tcgen05.mma of integers")
    if stationary and (group != 1 or n not in (64, 128, 256)):
        raise ValueError(f"cta_group is {group} and N is {n}; weight_stationary needs 1, and 64, 128 or 256")
    if m not in (64, 128) and not (stationary and m == 32):
        raise ValueError(f"acc has {m} rows; use 64 or a multiple of 128 in each block (or 32, weight-stationary)")
    for tile in (left, right):
        if tile and not tile.k_major and product.kind == "tf32":
            raise ValueError(f"{tile.what} is not K-major, which tf32 must be; make K its contiguous mode")
    coarse = (right.itemsize == 1 and not right.k_major) or (product.kind == "i8" and group == 2)
    product.check_width(n, (16 if coarse else 8) * group)


def _check_tiles(sums: Matrix, rows: Matrix, right: SharedMatrix, m: int, group: int, copies: int) -> None:
    got = (sums.rows.size, sums.columns.size), (rows.rows.size, rows.columns.size)
    if got != ((sums.rows.size, right.rows * group), (sums.rows.size * copies, right.depth)) or sums.rows.size % m:
        raise ValueError(
            f"acc is {got[0]}, a is {got[1]} and b is {(right.rows, right.depth)}; pass (M, {'2 ' * (group - 1)}N), "
            f"({f'{copies} ' * (copies > 1)}M, K) and (N, K) with M a multiple of {m}"
        )


def _check_placement(what: str, layout: Matrix, block: tuple[int, int], folded: bool, scales: tuple[int, int]) -> None:
    """Require each instruction's block to lie as the hardware has it. `scales` turn addresses into elements."""
    modes = zip((layout.rows, layout.columns), *tmem.accumulator_layout(*block, folded=folded), scales, strict=True)
    for (axis, sizes, strides, scale), length in zip(modes, block, strict=True):
        if not axis.repeats(Axis(sizes, tuple(stride * scale for stride in strides)), length):
            raise ValueError(
                f"{what} has rows {layout.rows} and columns {layout.columns}, unlike this instruction's; make it with "
                f"tmem.{'operand' if what == 'a' else 'accumulator, given the same cta_group and weight_stationary'}"
            )
