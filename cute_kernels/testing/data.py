"""Test values, and strided views of them between guard bands."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cute_kernels.indexing import round_up

Device = torch.device | str

# All ones is NaN in every float type, so a stray read shows in the result too.
_GUARD_BYTE = 0xFF
_BAND_BYTES = 1024


def small_integers(
    shape: Sequence[int], dtype: torch.dtype, *, device: Device = "cpu", seed: int = 0, limit: int = 3
) -> torch.Tensor:
    """Integers from `-limit` (0 if unsigned) to `limit`, whose sums are exact. A seed gives the same on any device."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-limit if dtype.is_signed else 0, limit + 1, tuple(shape), generator=generator)
    return values.to(dtype).to(device)


def random_values(shape: Sequence[int], dtype: torch.dtype, *, device: Device = "cpu", seed: int = 0) -> torch.Tensor:
    """Standard normal floats, or integers from the type's whole range. A seed gives the same on any device."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        values = torch.randn(tuple(shape), generator=generator)
    else:
        high = 2 if dtype == torch.bool else 2**63 - 1
        values = torch.randint(0 if dtype == torch.bool else -high, high, tuple(shape), generator=generator)
    return values.to(dtype).to(device)


@dataclass(frozen=True)
class Layout:
    """A view's shape, with its strides and its offset from a 256-byte boundary in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(shape: Sequence[int], order: Sequence[int] | None = None, *, pitch: int = 1) -> "Layout":
        """Dimensions stored in `order`, outermost first, with rows padded to a multiple of `pitch` elements."""
        strides, extent = [0] * len(shape), 1
        for dim in reversed(range(len(shape)) if order is None else order):
            strides[dim] = extent
            extent = round_up(extent * max(shape[dim], 1), pitch)
        return Layout(tuple(shape), tuple(strides))

    @property
    def span(self) -> int:
        """The elements from the boundary to the end of the view."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (0 if 0 in self.shape else reach + 1)


class Guarded:
    """A `tensor` with the given layout (or dense shape), whose gaps and surroundings hold NaN, or -1 for integers.

    The tensor starts as that too, unless `values` is given; an expanded dimension takes the first of its values.
    """

    def __init__(
        self,
        layout: Layout | Sequence[int],
        dtype: torch.dtype,
        *,
        device: Device = "cpu",
        values: torch.Tensor | None = None,
    ) -> None:
        self.layout = layout if isinstance(layout, Layout) else Layout.dense(layout)
        nbytes = self.layout.span * dtype.itemsize + 2 * _BAND_BYTES
        self._bytes = torch.full((nbytes + 256,), _GUARD_BYTE, dtype=torch.uint8, device=device)
        self._start = _BAND_BYTES + -self._bytes.data_ptr() % 256 + self.layout.offset * dtype.itemsize
        self.tensor = self._bytes.view(dtype).as_strided(
            self.layout.shape, self.layout.strides, self._start // dtype.itemsize
        )
        if values is not None:
            distinct = tuple(slice(None if stride else 1) for stride in self.layout.strides)
            self.tensor[distinct].copy_(values.expand(self.layout.shape)[distinct])

    def check(self) -> None:
        """Raise AssertionError if any byte outside the tensor has changed."""
        changed, itemsize = self._bytes != _GUARD_BYTE, self.tensor.element_size()
        byte_strides = [stride * itemsize for stride in self.layout.strides]
        changed.as_strided((*self.layout.shape, itemsize), (*byte_strides, 1), self._start).fill_(False)
        if changed.any():
            places = changed.nonzero().flatten() - self._start
            raise AssertionError(
                f"{len(places)} bytes outside {self.layout} changed; the first is in element "
                f"{int(places[0]) // itemsize} of memory, counting from the tensor's first"
            )
