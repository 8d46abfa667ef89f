"""Index arithmetic, with division in kernels as one multiply and one shift."""

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, Uint32, Uint64, select_


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def pick(condition: Boolean, yes: Int32 | int, no: Int32 | int) -> Int32:
    """One of two numbers in a kernel, without a branch."""
    return Int32(select_(condition, Int32(yes), Int32(no)))


def next_power_of_two(n: int) -> int:
    """The least that is `n` or more, for a positive `n`."""
    return 1 << (n - 1).bit_length()


@dataclass(frozen=True)
class Divisor:
    """A kernel argument that divides any Int32 from 0 to 2**31 - 1 exactly."""

    value: Int32
    multiplier: Uint32
    shift: Uint32

    @staticmethod
    def of(value: int) -> "Divisor":
        shift = 31 + (value - 1).bit_length()
        return Divisor(value, ceil_div(1 << shift, value), shift)

    def divmod(self, x: Int32) -> tuple[Int32, Int32]:
        quotient = Int32((Uint64(Uint32(x)) * Uint64(self.multiplier)) >> Uint64(self.shift))
        return quotient, x - quotient * self.value


def unravel(index: Int32, sizes: tuple[Divisor, ...]) -> tuple[Int32, ...]:
    """The digits of `index`, outermost first. The outermost is unbounded, so there is one more than `sizes`."""
    digits: tuple[Int32, ...] = ()
    for size in reversed(sizes):
        index, digit = size.divmod(index)
        digits = (digit, *digits)
    return (index, *digits)


def offset(coords: tuple[Int32, ...], strides: tuple[Int64, ...]) -> Int64:
    return sum(Int64(coord) * stride for coord, stride in zip(coords, strides, strict=True))
