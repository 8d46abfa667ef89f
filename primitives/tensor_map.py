"""Tensor maps: the host-made descriptions of a global tensor and of the box that one TMA instruction moves.

Dimensions of a map, its box and its coordinates are in the hardware's order: innermost first, the reverse of torch's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cutlass import Int64, Numeric
from cutlass._mlir import ir
from cutlass.experimental.cuda import tensor_map as dsl_maps

from primitives.view import View

_SWIZZLES = {0: "none", 32: "s32b", 64: "s64b", 128: "s128b"}


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A tensor map. Make one with `tiled`, and pass it to a kernel as an argument.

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
    source: Any = field(default=None, repr=False)
    handle: Any = field(default=None, repr=False)

    @property
    def rank(self) -> int:
        return len(self.steps)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """The elements that one copy moves along each dimension, innermost first."""
        return tuple(-(-side // step) for side, step in zip(self.box, self.steps, strict=True))

    @property
    def nbytes(self) -> int:
        """The bytes that one load credits to its barrier."""
        return math.prod(self.tile_shape) * self.dtype.width // 8

    def encoded(self) -> "TensorMap":
        """Emit the host code that encodes this map. Needs a trace."""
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
        return self.handle.get_ptr().toint()

    # The DSL's protocol for kernel arguments: a map is one 128-byte grid constant.
    def __extract_mlir_values__(self) -> list[ir.Value]:
        return [self.handle.value]

    def __get_mlir_types__(self) -> list[ir.Type]:
        return [self.handle.value.type]

    def __extract_mlir_attributes__(self) -> list[ir.DictAttr]:
        return [ir.DictAttr.get({"cuda.grid_constant": ir.UnitAttr.get()})]

    def __new_from_mlir_values__(self, values: list[ir.Value]) -> "TensorMap":
        handle = replace(self.handle, value=values[0])
        return replace(self, address=None, shape=(), strides=(), source=None, handle=handle)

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
) -> TensorMap:
    """Describe copies of `box` elements (innermost first) of a torch tensor, `View` or traced `cute.Tensor`.

    The tensor's last dimension must be contiguous. `swizzle` is 0, 32, 64 or 128 bytes. `steps` takes every n-th
    element of the box along each dimension. Loads fill what lies outside the tensor with zeros, or with NaN if
    `nan_fill`. `l2_fetch` (0, 64, 128 or 256) is the size in bytes to which L2 misses are widened.
    """
    view = View.of(tensor)
    box = tuple(box)
    result = TensorMap(
        view.address,
        view.dtype,
        view.shape[::-1],
        _innermost_first_strides(view),
        box,
        swizzle,
        (1,) * len(view.shape) if steps is None else tuple(steps),
        nan_fill,
        l2_fetch=l2_fetch,
        source=view.source,
    )
    _check_tensor(result)
    _check_box(result)
    return result if isinstance(view.address, int) else result.encoded()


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
    rank = len(map.shape)
    if len(map.box) != rank or len(map.steps) != rank:
        raise ValueError(f"box is {map.box} and steps {map.steps}; give each one entry per dimension, {rank} here")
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
