"""Tensor maps: the host-made descriptions of a global tensor and of the box that one TMA instruction moves.

Dimensions of a map, its box and its coordinates are in the hardware's order: innermost first, the reverse of torch's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int64, Numeric, Uint8
from cutlass._mlir import ir
from cutlass.experimental.cuda import tensor_map as dsl_maps

from primitives import _atoms
from primitives._define import SM90, primitive
from primitives.drawing import Drawable, Picture
from primitives.layouts import TileLayout
from primitives.view import View

_SWIZZLES = {0: "none", 32: "s32b", 64: "s64b", 128: "s128b"}

IM2COL_BITS = {3: 16, 4: 8, 5: 5}
"""For each rank, the width of an im2col map's corners and of its filter offsets."""


class _HostOnly(tuple[Any, ...]):
    """A map's shape or strides inside a kernel."""

    def __getitem__(self, index: Any) -> Any:
        raise TypeError("a kernel cannot read a tensor map's shape or strides; pass them as arguments of their own")


@dataclass(frozen=True, eq=False)
class TensorMap(Drawable):
    """A tensor map. Make one with `tiled` or `im2col`, and pass it to a kernel as an argument.

    Inside the kernel, `address`, `shape` and `strides` are gone; the type, box and swizzle remain, and the tile's
    layout and byte count follow from them.
    """

    address: Any
    dtype: type[Numeric]
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    box: tuple[int, ...]
    swizzle: int
    steps: tuple[int, ...]
    nan_fill: bool = False
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    l2_fetch: int = 128
    atom_for: str | None = None
    source: Any = field(default=None, repr=False)
    handle: Any = field(default=None, repr=False)

    @property
    def rank(self) -> int:
        return len(self.steps)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """The elements that one copy moves along each dimension, innermost first."""
        if self.corners is not None:
            return self.box
        return tuple(-(-side // step) for side, step in zip(self.box, self.steps, strict=True))

    @property
    def nbytes(self) -> int:
        """The bytes that one load credits to its barrier."""
        return math.prod(self.tile_shape) * self.dtype.width // 8

    @property
    def tile_layout(self) -> TileLayout:
        """Where one copy puts each element, counting all outer dimensions as rows."""
        return TileLayout(math.prod(self.tile_shape[1:]), self.tile_shape[0], self.dtype, self.swizzle)

    def draw(self, coords: Sequence[int] | None = None, offsets: Sequence[int] | None = None) -> Picture:
        """On the host: the copy at `coords`, by default the first, with an im2col map's filter `offsets`."""
        from primitives.drawing import maps

        return maps.draw(self, coords, offsets)

    @property
    def atom(self) -> cute.CopyAtom:
        """Inside a kernel, the DSL's TMA atom of a map that was made with `atom_for`."""
        if not isinstance(self.handle, cute.CopyAtom):
            raise ValueError(f"{self} has no atom here; make it with atom_for='load' or 'store', and ask in the kernel")
        return self.handle

    def coordinates(self, shape: Sequence[Any]) -> cute.Tensor:
        """Inside a kernel, the coordinate tensor that goes with `atom`: indexed as a torch tensor of `shape` is."""
        if len(shape) != self.rank:
            raise ValueError(f"shape has {len(shape)} entries; pass {self.rank}, one per dimension of {self}")
        identity = cute.make_identity_tensor(tuple(shape)[::-1])
        return cute.make_tensor(identity.iterator, cute.select(identity.layout, list(reversed(range(self.rank)))))

    def encoded(self) -> "TensorMap":
        """Emit the host code that encodes this map. Needs a trace."""
        if self.atom_for or self.corners:
            return replace(self, handle=_atoms.encode(self))
        handle = dsl_maps.create_tensor_map_tiled(
            self.address,
            self.dtype,
            [Int64(size) for size in self.shape],
            [(Int64(stride) * (self.dtype.width // 8)) >> 4 for stride in self.strides[1:]],
            self.box,
            traversal_strides=self.steps,
            swizzle=dsl_maps.TensorMapSwizzle[_SWIZZLES[self.swizzle]],
            l2_promotion=dsl_maps.TensorMapL2Promotion[f"l2_{self.l2_fetch}b" if self.l2_fetch else "none"],
            oob_fill=dsl_maps.TensorMapFloatOOBFill(int(self.nan_fill)),
        )
        return replace(self, handle=handle)

    def device_address(self) -> Int64:
        """The map's own generic address inside a kernel."""
        return _atoms.map_address(self.handle) if self._is_atom else self.handle.get_ptr().toint()

    @property
    def _is_atom(self) -> bool:
        return isinstance(self.handle, cute.CopyAtom)

    # The DSL's protocol for kernel arguments: a map is one 128-byte grid constant.
    def __extract_mlir_values__(self) -> list[ir.Value]:
        return self.handle.__extract_mlir_values__() if self._is_atom else [self.handle.value]

    def __get_mlir_types__(self) -> list[ir.Type]:
        return [value.type for value in self.__extract_mlir_values__()]

    def __extract_mlir_attributes__(self) -> list[ir.DictAttr]:
        if self._is_atom:
            return self.handle.__extract_mlir_attributes__()
        return [ir.DictAttr.get({"cuda.grid_constant": ir.UnitAttr.get()})]

    def __new_from_mlir_values__(self, values: list[ir.Value]) -> "TensorMap":
        old = self.handle
        handle = old.__new_from_mlir_values__(values) if self._is_atom else replace(old, value=values[0])
        return replace(self, address=None, shape=_HostOnly(), strides=_HostOnly(), source=None, handle=handle)

    def __str__(self) -> str:
        return f"TensorMap({self.dtype.__name__}, box={self.box}, swizzle={self.swizzle})"


def tiled(
    tensor: Any,
    box: Sequence[int],
    *,
    swizzle: int = 0,
    steps: Sequence[int] | None = None,
    nan_fill: bool = False,
    l2_fetch: int = 128,
    atom_for: str | None = None,
) -> TensorMap:
    """Describe copies of `box` elements (innermost first) of a torch tensor, `View` or traced `cute.Tensor`.

    The tensor's last dimension must be contiguous. `swizzle` is 0, 32, 64 or 128 bytes. `steps` takes every n-th
    element of the box along each dimension. Loads fill what lies outside the tensor with zeros, or with NaN if
    `nan_fill`. `l2_fetch` (0, 64, 128 or 256) is the size in bytes to which L2 misses are widened.

    With `atom_for`, "load" or "store", the kernel can also use the map as the DSL's TMA atom, `map.atom`. `steps`,
    `nan_fill` and `l2_fetch` then keep their defaults.
    """
    if isinstance(box, int):
        raise TypeError(f"box is {box}; pass a tuple with a side for each dimension, innermost first")
    result = _describe(tensor, tuple(box), swizzle, steps, nan_fill=nan_fill, l2_fetch=l2_fetch, atom_for=atom_for)
    if len(result.box) != len(result.shape) or result.rank != len(result.shape):
        raise ValueError(
            f"box is {result.box} and steps {result.steps}; give each one entry per dimension, {len(result.shape)} here"
        )
    if atom_for is not None:
        _check_atom(result)
    return _finish(result)


def im2col(
    tensor: Any,
    channels: int,
    pixels: int,
    *,
    lower: Sequence[int] | None = None,
    upper: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
    swizzle: int = 0,
) -> TensorMap:
    """Describe copies of `channels` channels of a run of `pixels` pixels of an (N[, D][, H], W, C) tensor.

    `lower`, `upper` and `steps` are in the order w, h, d. The run visits every `steps`-th position from `lower` to
    `size - 1 + upper`, wrapping to the next row and image, and a load reads each position plus its filter offsets.
    For a convolution, `lower` is `-padding`, `upper` is `padding - (filter - 1) * dilation` and `steps` the stride.
    """
    count = len(View.of(tensor).shape) - 2
    if count + 2 not in IM2COL_BITS:
        raise ValueError(f"the tensor has {count + 2} dimensions and im2col takes 3 to 5; pass (N[, D][, H], W, C)")
    low, high, strides = (
        (default,) * count if given is None else tuple(given) for given, default in ((lower, 0), (upper, 0), (steps, 1))
    )
    if {len(low), len(high), len(strides)} != {count}:
        raise ValueError(f"lower is {low}, upper {high} and steps {strides}; give each {count} entries: w, h, d")
    result = _describe(tensor, (channels, pixels), swizzle, (1, *strides, 1), corners=(low, high))
    limit = 2 ** (IM2COL_BITS[count + 2] - 1)
    if not all(-limit <= corner < limit for corner in low + high):
        raise ValueError(f"lower is {low} and upper {high}; at this rank keep each from {-limit} to {limit - 1}")
    for size, first, last in zip(result.shape[1:-1], low, high, strict=True):
        if isinstance(size, int) and size + last <= first:
            raise ValueError(f"lower {first} and upper {last} leave no position in a size of {size}; widen them")
    return _finish(result)


def _describe(tensor: Any, box: tuple[int, ...], swizzle: int, steps: Sequence[int] | None, **rest: Any) -> TensorMap:
    view = View.of(tensor)
    shape, strides = view.shape[::-1], _innermost_first_strides(view)
    steps = (1,) * len(shape) if steps is None else tuple(steps)
    result = TensorMap(view.address, view.dtype, shape, strides, box, swizzle, steps, source=view.source, **rest)
    _check_tensor(result)
    return result


def _finish(map: TensorMap) -> TensorMap:
    _check_box(map)
    return map if isinstance(map.address, int) else map.encoded()


def _check_atom(map: TensorMap) -> None:
    if map.atom_for not in _atoms.OPERATIONS:
        raise ValueError(f"atom_for is {map.atom_for!r}; use 'load', 'store' or None")
    if map.nan_fill or map.l2_fetch != 128 or set(map.steps) != {1}:
        raise ValueError("steps, nan_fill or l2_fetch is set, which the DSL's atoms lack; drop it, or drop atom_for")
    if 1 in map.box and max(map.box[map.box.index(1) :]) > 1:
        raise ValueError(f"box is {map.box}, and an atom would reorder its dimensions; put the sides of 1 last")


def _innermost_first_strides(view: View) -> tuple[Any, ...]:
    """The view's strides reversed, with a legal value for dimensions of size 1, whose stride means nothing."""
    pairs = enumerate(zip(view.shape[::-1], view.strides[::-1], strict=True))
    return tuple((16 if i else 1) if isinstance(size, int) and size == 1 else stride for i, (size, stride) in pairs)


def _check_tensor(map: TensorMap) -> None:
    itemsize = map.dtype.width // 8
    if not 1 <= len(map.shape) <= 5:
        raise ValueError(f"the tensor has {len(map.shape)} dimensions and TMA takes 1 to 5; merge or add dimensions")
    if not isinstance(map.strides[0], int) or map.strides[0] != 1:
        raise ValueError(
            f"the tensor's last stride is {map.strides[0]} and TMA needs 1; permute the contiguous dimension to the end"
        )
    if isinstance(map.address, int) and map.address % 16:
        raise ValueError(
            f"the tensor starts {map.address % 16} bytes past a 16-byte boundary, where TMA needs it; copy it first"
        )
    for size in map.shape:
        if isinstance(size, int) and not 1 <= size < 2**31:
            raise ValueError(f"the tensor has a dimension of {size} and TMA takes 1 to 2**31 - 1; skip or split it")
    for stride in map.strides[1:]:
        if isinstance(stride, int) and (stride * itemsize % 16 or not 0 <= stride * itemsize < 2**40):
            raise ValueError(
                f"the tensor has a pitch of {stride * itemsize} bytes and TMA needs multiples of 16 below 2**40; "
                f"pad the rows to a multiple of {16 // itemsize} elements"
            )


def _check_box(map: TensorMap) -> None:
    if not all(isinstance(side, int) and 1 <= side <= 256 for side in map.box):
        raise ValueError(f"box is {map.box}; each side must be a Python int from 1 to 256, so use several copies")
    if map.steps[0] != 1 or not all(1 <= step <= 8 for step in map.steps):
        raise ValueError(f"steps is {map.steps}; use 1 for the innermost dimension and 1 to 8 for the others")
    if map.swizzle not in _SWIZZLES:
        raise ValueError(f"swizzle is {map.swizzle!r}; use 0, 32, 64 or 128 (bytes)")
    row = map.box[0] * map.dtype.width // 8
    if row % 16 or (map.swizzle and row != map.swizzle):
        need = f"exactly {map.swizzle} with that swizzle" if map.swizzle else "a multiple of 16"
        raise ValueError(f"box {map.box} has rows of {row} bytes; change its first side to make them {need}")
    if map.l2_fetch not in (0, 64, 128, 256):
        raise ValueError(f"l2_fetch is {map.l2_fetch!r}; use 0, 64, 128 or 256 (bytes)")
    if map.nan_fill and not (map.dtype.is_float and map.dtype.width >= 16):
        raise ValueError(f"nan_fill needs a float type of 16 bits or more, not {map.dtype.__name__}; leave it off")


@dataclass(frozen=True)
class _Chosen:
    address: Int64

    def get_ptr(self) -> cute.Pointer:
        return cute.make_ptr(Uint8, self.address, assumed_align=64)


@primitive(SM90)
def select(condition: Boolean, if_true: TensorMap, if_false: TensorMap) -> TensorMap:
    """One of two maps that are arguments of the kernel and agree in type, box and swizzle. Any thread calls it."""
    if str(if_true) != str(if_false):
        raise ValueError(f"if_true is {if_true} and if_false {if_false}; make both with one type, box and swizzle")
    address = cutlass.select_(condition, if_true.device_address(), if_false.device_address())
    return replace(if_true, handle=_Chosen(Int64(address)))
