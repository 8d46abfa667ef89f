"""Hopper's asynchronous warpgroup matrix multiply (sm_90a).

All 128 threads of an aligned warpgroup call every function here, in the order `fence`, `mma`..., `commit`, `wait`.
In each 64-row block, accumulator element i of lane t in warp w is row 16 w + t / 4 + 8 (i / 2 % 2) and column
8 (i / 4) + 2 (t % 4) + i % 2.
"""

import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float16

from primitives._asm import InOut, asm
from primitives._define import SM90A, primitive
from primitives._operands import from_registers, registers
from primitives.descriptor import SharedMatrix

_TYPES = {BFloat16: "bf16", Float16: "f16"}


@primitive(SM90A)
def fence() -> None:
    """`wgmma.fence` (sm_90a): order earlier register accesses before the multiplies that follow."""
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
    if not isinstance(pending, int) or pending < 0:
        raise ValueError(f"pending is {pending}; pass a Python int of 0 or more")
    asm(f"wgmma.wait_group.sync.aligned {pending};")
    for acc in accumulators:
        acc.store(from_registers(asm("", d=InOut(registers("accumulator", acc))), acc.element_type, acc.shape))


@primitive(SM90A)
def mma(acc: cute.Tensor, a: cute.Tensor, b: cute.Tensor, *, accumulate: bool | Boolean = True) -> None:
    """`wgmma.mma_async` (sm_90a): start `acc = a @ b.T + (acc if accumulate else 0)`.

    `a` is an (M, K) and `b` an (N, K) shared tile; one instruction is issued for each 64 rows and each 32 bytes of K.
    `acc` holds the 64-row blocks one after another, and must not be touched before `commit` and `wait`.
    """
    left, right = SharedMatrix.of("a", a), SharedMatrix.of("b", b)
    kind, n, step = _TYPES[a.element_type], right.rows, 16
    words = registers("acc", acc)
    blocks = {f"d{i}": InOut(words[i * n // 2 :][: n // 2]) for i in range(left.rows // 64)}
    lines = ["{", ".reg .b64 a, b;"]
    for k in range(0, left.depth, step):
        lines.append(f"add.s64 b, $b, {right.offset(0, k) >> 4};")
        for i, block in enumerate(blocks):
            lines.append(f"add.s64 a, $a, {left.offset(64 * i, k) >> 4};")
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{n}k{step}.f32.{kind}.{kind} {{${block}}}, a, b, "
                f"{'1' if k else '$accumulate'}, 1, 1, {int(not left.k_major)}, {int(not right.k_major)};"
            )
    result = asm(
        "\n".join([*lines, "}"]),
        a=left.wgmma_descriptor(),
        b=right.wgmma_descriptor(),
        accumulate=accumulate if isinstance(accumulate, bool) else Boolean(accumulate),
        **blocks,
    )
    acc.store(from_registers(result, acc.element_type, acc.shape))
