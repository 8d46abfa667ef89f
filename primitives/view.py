"""A strided array in global memory, as the host describes it."""

from dataclasses import dataclass, field
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Numeric

_TYPES = {
    "bool": cutlass.Uint8,
    "int8": cutlass.Int8,
    "uint8": cutlass.Uint8,
    "int16": cutlass.Int16,
    "uint16": cutlass.Uint16,
    "int32": cutlass.Int32,
    "uint32": cutlass.Uint32,
    "int64": cutlass.Int64,
    "uint64": cutlass.Uint64,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": cutlass.Float32,
    "float64": cutlass.Float64,
}


def element_type(dtype: Any) -> type[Numeric]:
    """The DSL type of a torch dtype."""
    name = str(dtype).removeprefix("torch.")
    if name not in _TYPES:
        raise TypeError(f"{dtype} has no DSL type; use one of {', '.join(_TYPES)}")
    return _TYPES[name]


@dataclass(frozen=True)
class View:
    """An address with a shape and strides (in elements), outermost dimension first as in torch.

    The numbers are Python ints, or traced values inside a `@cute.jit` function. `source` is the tensor whose memory
    this is.
    """

    address: Any
    dtype: type[Numeric]
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    source: Any = field(default=None, compare=False, repr=False)

    @staticmethod
    def of(tensor: Any) -> "View":
        """The view of a torch tensor, a traced `cute.Tensor` or a `View`."""
        if isinstance(tensor, View):
            return tensor
        if isinstance(tensor, cute.Tensor):
            shape, strides = cute.flatten_to_tuple(tensor.shape), cute.flatten_to_tuple(tensor.stride)
            return View(tensor.iterator.toint(), tensor.element_type, shape, strides, tensor)
        if not hasattr(tensor, "data_ptr"):
            raise TypeError(f"got a {type(tensor).__name__}; pass a torch tensor, a cute.Tensor or a primitives.View")
        return View(tensor.data_ptr(), element_type(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor)

    @property
    def itemsize(self) -> int:
        return self.dtype.width // 8

    def restride(self, shape: tuple[Any, ...], strides: tuple[Any, ...], offset: Any = 0) -> "View":
        """Another view of the same memory, starting `offset` elements further on."""
        return View(self.address + offset * self.itemsize, self.dtype, shape, strides, self.source)

    def with_axis(self, axis: int, size: int = 1) -> "View":
        """The view, repeated `size` times along a new dimension at `axis`."""
        shape, strides = self.shape, self.strides
        return self.restride((*shape[:axis], size, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))

    def permute(self, *dims: int) -> "View":
        return self.restride(tuple(self.shape[d] for d in dims), tuple(self.strides[d] for d in dims))
