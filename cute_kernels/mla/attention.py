"""What all the warps of an attention kernel know."""

from dataclasses import dataclass

from cutlass import Constexpr, Float32, Int32

from cute_kernels.mla.partition import Partition
from cute_kernels.mla.problem import Problem
from cute_kernels.mla.results import Outputs, Statistics
from cute_kernels.mla.softmax import LOG2_E
from cute_kernels.mla.tiles import SPAN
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

    @staticmethod
    def of(
        problem: Problem, partition: Partition, statistics: Statistics, outputs: Outputs, sharers: int
    ) -> "Attention":
        queries, panels = partition.tiles.panels(problem.q), problem.q.shape[-1] // SPAN
        scale, causal = problem.scale * LOG2_E, int(problem.causal)
        return Attention(queries, partition, statistics, outputs, scale, causal, panels, sharers)

    def visible(self, length: Int32, first_token: Int32) -> Int32:
        """The keys that a tile's first token sees, of a request that has `length`."""
        return length - self.causal * (self.partition.tiles.all_tokens - 1 - first_token)

    def limit(self, visible: Int32, row: Int32) -> Int32:
        """The keys that a row of that tile sees."""
        return visible + self.causal * self.partition.tiles.heads.divmod(row)[0]
