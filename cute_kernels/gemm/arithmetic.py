"""How the tensor cores form the sums of each type of operand."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int8, Int32, Numeric, Uint8

from cute_kernels.gemm.config import Tiling
from cute_kernels.gemm.problem import Problem, is_row_major
from primitives import packed

_FRAGMENT_REGISTERS = 16


@dataclass(frozen=True)
class Arithmetic:
    """By default, the tensor cores read both operands from shared memory and keep the sums themselves.

    They cut their sums short, and those of fp8 to 13 bits on some GPUs. So `promoted` sums start afresh with each span
    of 128 bytes of K, and are then added to float32 registers, times any block scales.

    On Hopper, a float32 `a` goes `through_registers` if it is not K-major or has to be `split` (see `splitting`).
    """

    signed: tuple[bool, bool] | None = None
    promoted: bool = False
    through_registers: bool = False
    split: bool = False

    @staticmethod
    def of(problem: Problem) -> "Arithmetic":
        a, b = problem.a, problem.b
        signed = (a.dtype is Int8, b.dtype is Int8) if a.dtype in (Int8, Uint8) else None
        split = problem.precision == "split"
        promoted = problem.precision != "plain" or problem.has_block_scales
        return Arithmetic(signed, promoted, split or (a.itemsize == 4 and not is_row_major(a)), split)

    @property
    def waits(self) -> bool:
        """Whether a warpgroup has to wait for each span's multiplies."""
        return self.promoted or self.through_registers

    @property
    def partial_type(self) -> type[Numeric]:
        """That of the tensor cores' own sums."""
        return Float32 if self.signed is None else Int32

    @property
    def sum_type(self) -> type[Numeric]:
        return Float32 if self.promoted else self.partial_type

    def registers(self, tiling: Tiling) -> int:
        """What a thread of the Hopper kernel holds of its tiles while it multiplies."""
        fragments = _FRAGMENT_REGISTERS * (self.through_registers + self.split)
        return tiling.held_registers + self.promoted * tiling.cols // 2 + fragments


def promote(sums: cute.Tensor, partial: cute.TensorSSA, factors: list[Float32] | None) -> None:
    partial = partial.to(Float32)
    sums.store(packed.add(partial, sums) if factors is None else packed.fma(partial, factors, sums))
