"""What all tensor-core instructions share: matrices in shared memory, register fragments, and the sum itself."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cute_kernels.indexing import ceil_div
from primitives.layouts import swizzled

from ..errors import Fault, Kind, UnsupportedError
from ..formats import Float, Type
from ..machine import SHARED_START, Block
from ..memory import CHUNK
from ..ordering import Cells
from ..threads import WARP
from .integer import saturate

K_BYTES = 32
"""The depth of one multiply, in bytes of an operand's row."""
WIDE_ATOMS = -128
"""Stands for Blackwell's 128-byte swizzle of 32-byte atoms."""


@lru_cache(maxsize=4096)
def _chunks(descriptor: int, swizzle: int, rows: int, itemsize: int | None, parts: int) -> tuple[np.ndarray, int, int]:
    """A K-major matrix's chunks by row and K, or given an `itemsize` an MN-major one's by K and run of rows.

    The first byte that they cover and the one after the last follow.
    """
    start, leading, stride = (descriptor >> shift & 0x3FFF for shift in (0, 16, 32))
    span = abs(swizzle) // CHUNK
    if itemsize is None:
        row, part = np.ogrid[:rows, :parts]
        chunks = start + row // 8 * stride + (row % 8 * span + part if span else row % 8 + part * leading)
    else:
        k, run = np.ogrid[: K_BYTES // itemsize, : ceil_div(rows * itemsize, CHUNK)]
        height = 4 if swizzle == WIDE_ATOMS else 8
        if span:
            chunks = start + run % span + run // span * leading + k % height * span + k // height * stride
        else:
            chunks = start + run * stride + k % 8 + k // 8 * leading
    chunks = chunks ^ (chunks >> 2 & 6) if swizzle == WIDE_ATOMS else swizzled(chunks, swizzle)
    return chunks, int(chunks.min()) * CHUNK, (int(chunks.max()) + 1) * CHUNK


class SharedMatrix(NamedTuple):
    """`rows` rows of `K_BYTES` bytes that a descriptor points at."""

    block: Block
    chunks: np.ndarray
    rows: int
    of: Type
    mn_major: bool

    @property
    def cells(self) -> Cells:
        return Cells(self.chunks.ravel(), CHUNK)

    def bits(self) -> np.ndarray:
        return self.block.wave.shared.gather(self.chunks, CHUNK, self.of.bits).reshape(len(self.chunks), -1)

    def read(self) -> np.ndarray:
        values = numbers(self.bits(), self.of)
        return values.T[: self.rows] if self.mn_major else values


def shared_matrix(
    block: Block, descriptor: int, swizzle: int, rows: int, of: Type, mn_major: bool, parts: int = K_BYTES // CHUNK
) -> SharedMatrix:
    if descriptor >> 49 & 15:
        raise UnsupportedError(
            f"the descriptor {descriptor:#x} has a base offset or an absolute stride, which are not modelled"
        )
    chunks, low, high = _chunks(descriptor, swizzle, rows, of.size if mn_major else None, parts)
    end = block.wave.launch.shared_end
    if low < SHARED_START or high > end:
        message = f"the descriptor {descriptor:#x} covers shared addresses {low:#x} to {high:#x}"
        raise Fault(Kind.OUT_OF_BOUNDS, f"{message}, but the block has {SHARED_START:#x} to {end:#x}")
    return SharedMatrix(block, chunks + block.base // CHUNK, rows, of, mn_major)


def numbers(bits: np.ndarray, of: Type) -> np.ndarray:
    """Operands as floats. One instruction's sum of 8-bit integer products is exact in float32."""
    values = of.decode(bits)
    return values if isinstance(of, Float) else values.astype(np.float32)


def accumulate(old: np.ndarray | None, product: np.ndarray, of: Type, saturating: bool = False) -> np.ndarray:
    """The bits of `old + product` in the accumulator's type."""
    if isinstance(of, Float):
        if old is not None:
            product += of.decode(old)
        return of.encode(product)
    total = product.astype(np.int64) + (0 if old is None else of.decode(old))
    return (saturate(total, of) if saturating else total).astype(of.bits)


def from_fragments(words: np.ndarray, of: Type, height: int = 16, width: int = 1) -> np.ndarray:
    """The matrix of each warp, `height` rows high, whose registers are the rows of `words`, one for each thread.

    Each run of `width` registers holds a piece of a row; four neighbouring threads hold neighbouring pieces; eight such
    quads hold eight rows. Later registers go down to the next eight rows, and then on to the right.
    """
    pieces = words.reshape(len(words) // WARP, 8, 4, -1, height // 8, width).transpose(0, 4, 1, 3, 2, 5)
    return np.ascontiguousarray(pieces).view(of.bits).reshape(len(words) // WARP, height, -1)


def to_fragments(matrices: np.ndarray, width: int, word: type = np.uint32) -> np.ndarray:
    """The inverse of `from_fragments`."""
    warps, height, _ = matrices.shape
    pieces: np.ndarray = np.ascontiguousarray(matrices).view(word).reshape(warps, height // 8, 8, -1, 4, width)
    return pieces.transpose(0, 2, 4, 3, 1, 5).reshape(warps * WARP, -1)
