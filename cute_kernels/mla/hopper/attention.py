"""What all the warpgroups of the kernel know."""

from dataclasses import dataclass

from cutlass import Constexpr, Float32, Int32

from cute_kernels.mla.partition import Partition
from cute_kernels.mla.results import Outputs, Statistics
from primitives.tensor_map import TensorMap


@dataclass(frozen=True)
class Attention:
    """Queries and keys are `panels` wide. The `sharers` blocks of a cluster each fetch a part of the keys for all.

    `scale` takes scores to base 2. `causal` is 1 if each token sees one key more than the token before, and else 0.
    """

    queries: TensorMap
    partition: Partition
    statistics: Statistics
    outputs: Outputs
    scale: Float32
    causal: Int32
    panels: Constexpr[int]
    sharers: Constexpr[int]
    bodies: Constexpr[int]
