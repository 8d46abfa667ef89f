"""The pieces of the TMA kernels that another op can replace with its own. Each is a frozen dataclass.

A `Problem` describes its matrices as `View`s, from which a configuration is chosen. Its `make_a`, `make_b` and
`make_output` turn them into these pieces, and may ignore the view's address and strides. The scheduler is passed to
`architectures.launch`.

The pieces learn of a tile through `Work.batch`. It starts with the batch indices, and a scheduler may append numbers
of its own, which the standard pieces ignore.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, runtime_checkable

import cutlass.cute as cute
from cutlass import Int32, Numeric

from primitives import View
from primitives.cluster import Remote
from primitives.tensor_map import TensorMap

COPIERS = 96
"""The threads that copy what TMA cannot load: the three warps beside the producer's."""

Credit: TypeAlias = cute.Pointer | Remote
"""The barrier that a load credits: this block's, or that of the even block of its pair."""


class Loads(Protocol):
    """The TMA loads of one operand for one tile of the output. One thread issues them."""

    @property
    def nbytes(self) -> Int32:
        """What the loads of one step credit to their barrier."""

    def load(self, stage: cute.Pointer, step: Int32, barrier: Credit, mask: Int32 | None = None) -> None: ...

    def prefetch(self, step: Int32) -> None: ...


class Copies(Protocol):
    """One thread's share of the `cp.async` copies for one tile of the output."""

    def copy(self, stage: cute.Pointer, step: Int32) -> None: ...


class Staged(Protocol):
    """An operand, as it lies in a stage."""

    @property
    def rows(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def tile(self, stage: cute.Pointer, rows: int, index: Int32 | int = 0) -> cute.Tensor:
        """The `index`-th run of `rows` rows of a stage, as a (rows, K) tensor."""


class Loaded(Staged, Protocol):
    """An operand that TMA loads."""

    @property
    def maps(self) -> tuple[TensorMap | None, ...]:
        """Those that are worth fetching ahead."""

    def panel(self, row: Int32, batch: tuple[Int32, ...]) -> Loads: ...


@runtime_checkable
class Copied(Protocol):
    """A `Staged` operand that the `COPIERS` fill. Multicast passes it by, and "tmem_pair" cannot take it."""

    def copies(self, row: Int32, batch: tuple[Int32, ...], thread: Int32) -> Copies: ...


class Output(Protocol):
    """Where a warp's subtiles go from their staging buffers. See `epilogue.TmaOutput`."""

    @property
    def dtype(self) -> type[Numeric]: ...

    def wait_for_buffer(self, pending: int) -> None: ...

    def write(self, staged: cute.Tensor, row_major: bool, at: Any) -> None: ...


MakeOperand: TypeAlias = Callable[[View, int, int], Any]
"""A `Loaded` or `Copied` operand, from its view and a stage's rows and elements of K."""

MakeOutput: TypeAlias = Callable[[View, int, int], Output]
"""From the view, a tile's columns and an L2 policy."""

MakePipeline: TypeAlias = Callable[[Any, Any, Any], Any]
"""Hopper only: stands for `Pipeline.of`, where the operands do not advance together, a stage at a time."""
