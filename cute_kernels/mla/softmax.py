"""The running softmax of one row, in base 2. It knows nothing of how the row's scores are spread over threads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32

LOG2_E = math.log2(math.e)
SLACK = 8.0
"""How far a kernel may let scaled scores pass the peak before it raises it. Weights stay far within float16."""


@dataclass(frozen=True)
class Softmax:
    """`peak` is at or near the highest scaled score, and `total` sums `2 ** (score - peak)` over this thread's."""

    peak: Float32
    total: Float32

    @staticmethod
    def empty() -> "Softmax":
        return Softmax(Float32(-math.inf), Float32(0))

    def raised(self, peak: Float32) -> tuple["Softmax", Float32]:
        """The same sums under a peak of at least `peak`, and the factor that takes the weighted values there."""
        higher = cute.arch.fmax(self.peak, peak)
        factor = exp2(self.peak - _origin(higher))
        return Softmax(higher, self.total * factor), factor

    def weigh(self, scores: Sequence[Float32], scale: Float32) -> tuple["Softmax", list[Float32]]:
        """Add scores that are at most `SLACK` above the peak once they are scaled, and return their weights."""
        shift = -_origin(self.peak)
        weights = [exp2(cute.math.fma(score, scale, shift)) for score in scores]
        return Softmax(self.peak, self.total + fold(Float32.__add__, weights)), weights

    def weight(self, other: "Softmax") -> Float32:
        """The total of other keys of the row, under this peak."""
        return other.total * exp2(other.peak - _origin(self.peak))

    def normaliser(self, sink: Float32) -> Float32:
        """What turns the weighted values into the output, given the whole row's total. A `sink` of -inf is none."""
        total = self.total + exp2(sink * LOG2_E - self.peak)
        return Float32(cutlass.select_(self.total == 0, Float32(0), cute.arch.rcp_approx(total)))

    def lse(self) -> Float32:
        """In natural units, and +inf for a row without keys."""
        lse = (self.peak + cute.math.log2(self.total, fastmath=True)) * math.log(2)
        return Float32(cutlass.select_(self.total == 0, Float32(math.inf), lse))

    def max_logit(self) -> Float32:
        return self.peak * math.log(2)


def exp2(x: Float32) -> Float32:
    return Float32(cute.math.exp2(x, fastmath=True))


def fold(combine: Callable[[Float32, Float32], Float32], values: Sequence[Float32]) -> Float32:
    """`combine` over the values in two chains, which hides its latency at the cost of one register."""
    chains = list(values[:2])
    for i, value in enumerate(values[2:]):
        chains[i % 2] = combine(chains[i % 2], value)
    return combine(*chains) if len(chains) > 1 else chains[0]


def across_lanes(combine: Callable[[Float32, Float32], Float32], value: Float32, masks: Sequence[int]) -> Float32:
    """`combine` over the lanes whose indices differ in these bits. The whole warp calls it."""
    for mask in masks:
        value = combine(value, cute.arch.shuffle_sync_bfly(value, mask))
    return value


def _origin(peak: Float32) -> Float32:
    """What scores are measured from. It is finite while a row has no key, so that masked scores weigh 0."""
    return cute.arch.fmax(peak, Float32(-3e38))
