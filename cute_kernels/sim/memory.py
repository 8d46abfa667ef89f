"""Bytes that a kernel can address, with their bounds."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cute_kernels.indexing import round_up

from .errors import Fault, Kind

if TYPE_CHECKING:
    import torch

CHUNK = 16
"""The unit in which asynchronous copies and tensor cores address memory."""
POISON = 0xFF
"""What memory holds before it is written: NaN in every float type."""
_WIDEST_ACCESS = 32


class Buffer:
    """Bytes whose first has address `base`."""

    def __init__(self, data: np.ndarray, base: int = 0) -> None:
        self.data = data
        self.base = base
        self._views: dict[int, np.ndarray] = {}

    def items(self, size: int) -> np.ndarray:
        """The bytes as opaque items of `size` bytes, which NumPy gathers and scatters quickly."""
        if size not in self._views:
            self._views[size] = self.data.view(f"V{size}")
        return self._views[size]

    def gather(self, index: np.ndarray, size: int, dtype: Any) -> np.ndarray:
        """Items `index` of `size` bytes, each as a last axis of `dtype` values."""
        return self.items(size).take(index).view(dtype).reshape(*index.shape, -1)

    def scatter(self, index: np.ndarray, size: int, values: np.ndarray) -> None:
        items = self.items(size)
        items[index.ravel()] = np.ascontiguousarray(values).reshape(-1).view(items.dtype)


class Span(NamedTuple):
    """The addresses from a tensor's first element to its last; its allocation goes on to `limit`."""

    start: int
    end: int
    limit: int
    name: str


def span_of(tensor: torch.Tensor) -> Span:
    if tensor.device.type != "cpu":
        raise ValueError(f"a tensor is on {tensor.device}; the simulator takes CPU tensors, so pass tensor.cpu()")
    start, storage = tensor.data_ptr(), tensor.untyped_storage()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    end = start + (last + 1) * tensor.element_size() if tensor.numel() else start
    name = f"the {str(tensor.dtype).removeprefix('torch.')} tensor of shape {tuple(tensor.shape)}"
    return Span(start, end, storage.data_ptr() + storage.nbytes(), name)


class Region(Buffer):
    """A span of the process's own memory."""

    def __init__(self, span: Span) -> None:
        # Rounding outwards stays within the pages that the span touches.
        base = span.start - span.start % _WIDEST_ACCESS
        raw = (ctypes.c_uint8 * (round_up(span.end, _WIDEST_ACCESS) - base)).from_address(base)
        super().__init__(np.frombuffer(memoryview(raw), np.uint8), base)
        self.span = span


class GlobalMemory:
    """Global addresses are the CPU's own, and only those inside the given spans are ever touched."""

    def __init__(self, spans: Iterable[Span]) -> None:
        merged: list[Span] = []
        for span in sorted(span for span in spans if span.end > span.start):
            if merged and span.start < merged[-1].end:
                last = merged[-1]
                merged[-1] = last._replace(end=max(last.end, span.end), limit=max(last.limit, span.limit))
            else:
                merged.append(span)
        self.regions = [Region(span) for span in merged]
        self.starts = [span.start for span in merged]

    def find(self, start: int, end: int) -> Region | None:
        """The region that holds all of `start` to `end`."""
        index = bisect_right(self.starts, start) - 1
        return self.regions[index] if index >= 0 and end <= self.regions[index].span.end else None

    def region(self, start: int, end: int, position: int = 0) -> Region:
        """Like `find`, but the lack of one is a finding."""
        if region := self.find(start, end):
            return region
        message = f"the {end - start} bytes at global address {start:#x} are not inside any tensor of the launch"
        if self.regions:
            near = min((region.span for region in self.regions), key=lambda s: max(s.start - start, end - s.end))
            where = f"starts {near.start - start} bytes before" if start < near.start else ""
            message += f"; the access {where or f'ends {end - near.end} bytes past'} {near.name}"
        raise Fault(Kind.OUT_OF_BOUNDS, message, position)


def check_alignment(address: int, multiple: int, what: str, position: int = 0) -> None:
    if address % multiple:
        raise Fault(Kind.MISALIGNED, f"{what} is {address:#x}; it must be a multiple of {multiple}", position)
