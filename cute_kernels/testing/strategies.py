"""Hypothesis strategies for the inputs that break kernels. Each shrinks towards the plainest case."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from cute_kernels.indexing import round_up
from cute_kernels.testing.data import Layout
from primitives import tensor_map

HALF_TYPES = (torch.bfloat16, torch.float16)
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
COPY_TYPES = (*HALF_TYPES, torch.float32, torch.float64, *FP8_TYPES, torch.uint8, torch.int8, torch.int32, torch.int64)


def seeds() -> st.SearchStrategy[int]:
    """Seeds for `small_integers` and `random_values`."""
    return st.integers(0, 2**31 - 1)


def dtypes(choices: Sequence[torch.dtype] = COPY_TYPES) -> st.SearchStrategy[torch.dtype]:
    """Element types: by default, of every width."""
    return st.sampled_from(choices)


def sizes(
    tiles: Sequence[int] = (8, 64, 128, 256), *, minimum: int = 1, maximum: int = 520, multiple: int = 1
) -> st.SearchStrategy[int]:
    """Multiples of `multiple`, most of them at or next to a whole number of one of the `tiles`."""
    legal = range(round_up(minimum, multiple), maximum + 1, multiple)
    if not legal:
        raise ValueError(f"no multiple of {multiple} lies between minimum {minimum} and maximum {maximum}; widen them")

    def edges(tile: int) -> st.SearchStrategy[int]:
        near = {whole + step * multiple for whole in range(0, maximum + tile, tile) for step in (-1, 0, 1)}
        return st.sampled_from(sorted({legal[0], *(size for size in near if size in legal)}))

    return st.one_of(*map(edges, tiles), st.sampled_from(legal))


def shapes(rank: int, *, minimum: int = 1, maximum: int = 520) -> st.SearchStrategy[tuple[int, ...]]:
    """Shapes whose every side comes from `sizes`."""
    return st.tuples(*[sizes(minimum=minimum, maximum=maximum)] * rank)


@st.composite
def layouts(
    draw: st.DrawFn, shape: Sequence[int], *, writable: bool = False, align: int = 1, permuted: bool = True
) -> Layout:
    """Views of `shape`: dense, transposed, padded, offset, taking every second element, and expanded.

    A `writable` view is never expanded. With `align` above 1, one stride is 1, and the others and the offset are
    multiples of `align` elements, as TMA needs. Without `permuted`, the last dimension is the innermost.
    """
    dims = list(range(len(shape)))
    order = draw(st.permutations(dims)) if permuted else dims
    rarely = st.sampled_from([False, False, False, True])
    strides, extent = [0] * len(shape), 1
    for dim in reversed(order):
        if align > 1 and dim == order[-1]:
            strides[dim] = 1
        elif draw(rarely) and (shape[dim] == 1 or not writable):
            strides[dim] = draw(st.integers(0, 99)) * align if shape[dim] == 1 else 0
            continue
        else:
            strides[dim] = extent * (2 if draw(rarely) else 1)
        pitch = math.lcm(align, draw(st.sampled_from([1, 8, 16])))
        extent = round_up(strides[dim] * max(shape[dim], 1), pitch) + draw(st.sampled_from([0, 0, 1, 16])) * align
    return Layout(tuple(shape), tuple(strides), draw(st.sampled_from([0, 0, 1, 3, 16])) * align)


@dataclass(frozen=True)
class MapCase:
    """A tensor's layout and type, with a box that TMA can move and a place for it. `coords` is innermost first."""

    layout: Layout
    dtype: torch.dtype
    box: tuple[int, ...]
    swizzle: int
    coords: tuple[int, ...]

    def map(self, tensor: torch.Tensor) -> tensor_map.TensorMap:
        """The tensor map over a tensor with this layout and type."""
        return tensor_map.tiled(tensor, self.box, swizzle=self.swizzle)


@st.composite
def boxes(draw: st.DrawFn, rank: int, dtype: torch.dtype, swizzle: int) -> tuple[int, ...]:
    """Legal boxes of at most 32 KiB, innermost side first. Each distinct box costs a compile."""
    row_bytes = swizzle or draw(st.sampled_from([16, 48, 256]))
    return (row_bytes // dtype.itemsize, *(draw(st.integers(1, (128, 11, 5, 3)[rank - 2])) for _ in range(rank - 1)))


@st.composite
def tensor_maps(
    draw: st.DrawFn,
    rank: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    box: Sequence[int] | None = None,
    swizzle: int | None = None,
    store: bool = False,
) -> MapCase:
    """Tensors round the size of a box, with coordinates that put it inside, across any edge, or wholly outside.

    What is left as None is drawn; fix the type, box and swizzle to stay with one compiled kernel. For a `store`, the
    coordinates are not negative.
    """
    dtype = draw(dtypes()) if dtype is None else dtype
    if swizzle is None:
        swizzle = 0 if box else draw(st.sampled_from([0, 32, 64, 128]))
    sides = tuple(box or draw(boxes(rank or draw(st.integers(1, 5)), dtype, swizzle)))
    unit = 16 // dtype.itemsize
    shape = [draw(sizes((side,), maximum=2 * side + 1)) for side in sides]
    coords = []
    for dim, (size, side) in enumerate(zip(shape, sides, strict=True)):
        inside, anywhere = st.integers(0, size - 1), st.integers(0 if store else -side, size + side)
        coord = draw(anywhere if draw(st.integers(0, len(sides))) == 1 else inside)
        coords.append(coord if dim else coord // unit * unit)
    layout = draw(layouts(shape[::-1], writable=True, align=unit, permuted=False))
    return MapCase(layout, dtype, sides, swizzle, tuple(coords))
