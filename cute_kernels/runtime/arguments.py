"""Split a kernel's arguments into a static form, which selects the compiled code, and the numbers that fill it.

Each kind of argument has a form with two readings of the same numbers: `traced` builds the value that the DSL passes to
the kernel, and `parameters` gives the PTX parameters as the simulator takes them.
"""

import dataclasses
import functools
import inspect
import struct
import typing
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import AddressSpace, Boolean, Constexpr, Float32, Int32, Int64, Numeric

from primitives.tensor_map import TensorMap
from primitives.view import View


@dataclass(frozen=True)
class Address:
    """A kernel argument that arrives as a `cute.Pointer` to the start of `view`, so no layout selects the code."""

    view: View
    alignment: int

    @property
    def dtype(self) -> type[Numeric]:
        """As the pointer's."""
        return self.view.dtype


@dataclass(frozen=True)
class SmallerBox:
    """A kernel argument that arrives looking like `map` but moves only `box`, whose sides are run-time values."""

    map: TensorMap
    box: tuple[int, ...]

    @property
    def dtype(self) -> type[Numeric]:
        return self.map.dtype


@dataclass(frozen=True)
class AnyWalk:
    """A kernel argument that arrives as the im2col `map`, with its corners and steps as run-time values."""

    map: TensorMap


@dataclass
class Numbers:
    """The run-time side of a launch. `values[i]` for `i` in `pointers` is a byte offset into `sources[pointers[i]]`."""

    sources: list[Any] = field(default_factory=list)
    values: list[int] = field(default_factory=list)
    pointers: dict[int, int] = field(default_factory=dict)

    def add_address(self, memory: View | TensorMap) -> None:
        if not any(source is memory.source for source in self.sources):
            self.sources.append(memory.source)
        self.pointers[len(self.values)] = next(i for i, s in enumerate(self.sources) if s is memory.source)
        self.values.append(memory.address - memory.source.data_ptr())


@dataclass(frozen=True)
class Constant:
    """A compile-time argument. Its type is compared too, since 1 == 1.0 == True."""

    value: Any
    kind: type

    def traced(self, numbers: Iterator[Int64]) -> Any:
        return self.value

    def parameters(self, numbers: Iterator[int]) -> list[Any]:
        return []


@dataclass(frozen=True)
class Scalar:
    """An integer, or a float carried as the bits of a float64."""

    dtype: type[Numeric]

    def traced(self, numbers: Iterator[Int64]) -> Numeric:
        number = next(numbers)
        return self.dtype(number.bitcast(cutlass.Float64) if self.dtype.is_float else number)

    def parameters(self, numbers: Iterator[int]) -> list[Any]:
        number = next(numbers)
        if not self.dtype.is_float:
            return [number]
        (value,) = struct.unpack("d", struct.pack("q", number))
        half = {cutlass.Float16: torch.float16, cutlass.BFloat16: torch.bfloat16}.get(self.dtype)
        return [
            value if half is None else torch.tensor(value, dtype=half, device="cpu").view(torch.int16).numpy().tobytes()
        ]


@dataclass(frozen=True)
class Pointer:
    dtype: type[Numeric]
    alignment: int

    def traced(self, numbers: Iterator[Int64]) -> cute.Pointer:
        return cute.make_ptr(self.dtype, next(numbers), AddressSpace.gmem, assumed_align=self.alignment)

    def parameters(self, numbers: Iterator[int]) -> list[Any]:
        return [next(numbers)]


@dataclass(frozen=True)
class Tensor:
    """A `cute.Tensor` with run-time sizes. Stride `unit` is a static 1; if `aligned`, its rows start on 16 bytes."""

    dtype: type[Numeric]
    rank: int
    unit: int | None
    aligned: bool

    def traced(self, numbers: Iterator[Int64]) -> cute.Tensor:
        itemsize = self.dtype.width // 8
        alignment = 16 if self.aligned else itemsize
        start = Pointer(self.dtype, alignment).traced(numbers)
        shape = tuple(Int32(next(numbers)) for _ in range(self.rank))
        strides = tuple(
            1 if dim == self.unit else cute.assume(next(numbers), divby=alignment // itemsize)
            for dim in range(self.rank)
        )
        return cute.make_tensor(start, cute.make_layout(shape, stride=strides))

    def parameters(self, numbers: Iterator[int]) -> list[Any]:
        codes = "Q" + "i" * self.rank + "q" * (self.rank - (self.unit is not None))
        return [struct.pack(codes + "0q", *(next(numbers) for _ in codes))]


@dataclass(frozen=True)
class Map:
    """A tensor map: every field but its address, shape and strides."""

    fields: tuple[tuple[str, Any], ...]
    rank: int

    def _filled(self, numbers: Iterator[Any]) -> TensorMap:
        address, *rest = (next(numbers) for _ in range(2 * self.rank))
        return TensorMap(address, shape=tuple(rest[: self.rank]), strides=(1, *rest[self.rank :]), **dict(self.fields))

    def traced(self, numbers: Iterator[Int64]) -> TensorMap:
        return self._filled(numbers).encoded()

    def parameters(self, numbers: Iterator[int]) -> list[Any]:
        return [self._filled(numbers)]


@dataclass(frozen=True)
class ResizedMap:
    map: Map

    def traced(self, numbers: Iterator[Int64]) -> TensorMap:
        (resized,) = self.parameters(numbers)
        return dataclasses.replace(resized.encoded(), box=dict(self.map.fields)["box"])

    def parameters(self, numbers: Iterator[int]) -> list[Any]:
        (map,) = self.map.parameters(numbers)
        return [dataclasses.replace(map, box=tuple(next(numbers) for _ in map.box))]


@dataclass(frozen=True)
class WalkedMap:
    """`map` has corners of 0 and steps of 1, which is how the kernel sees it."""

    map: Map

    def traced(self, numbers: Iterator[Int64]) -> TensorMap:
        plain = self.map.parameters(numbers)[0]
        return dataclasses.replace(plain, handle=self._walked(plain, map(Int32, numbers)).encoded().handle)

    def parameters(self, numbers: Iterator[int]) -> list[Any]:
        return [self._walked(self.map.parameters(numbers)[0], numbers)]

    def _walked(self, plain: TensorMap, numbers: Iterator[Any]) -> TensorMap:
        lower, upper, steps = (tuple(next(numbers) for _ in range(plain.rank - 2)) for _ in range(3))
        return dataclasses.replace(plain, corners=(lower, upper), steps=(1, *steps, 1))


@dataclass(frozen=True)
class Group:
    """A tuple, list, named tuple or dataclass of arguments."""

    kind: type
    members: tuple[Any, ...]

    def traced(self, numbers: Iterator[Int64]) -> Any:
        members = [member.traced(numbers) for member in self.members]
        return self.kind(members) if self.kind in (tuple, list) else self.kind(*members)

    def parameters(self, numbers: Iterator[int]) -> list[Any]:
        return [parameter for member in self.members for parameter in member.parameters(numbers)]


def split(kernel: Any, args: tuple[Any, ...], numbers: Numbers) -> Group:
    """Return the form of a kernel's arguments, and append their run-time values to `numbers`."""
    parameters = _parameters(kernel)
    if len(args) != len(parameters):
        raise TypeError(f"{kernel.__name__} takes {len(parameters)} arguments and got {len(args)}; pass them all")
    members = (_split(name, arg, hint, numbers) for (name, hint), arg in zip(parameters, args, strict=True))
    return Group(tuple, tuple(members))


@functools.lru_cache(maxsize=1024)
def _parameters(function: Any) -> list[tuple[str, Any]]:
    return [(name, p.annotation) for name, p in inspect.signature(function, eval_str=True).parameters.items()]


_MAP_FIELDS = [
    f.name for f in dataclasses.fields(TensorMap) if f.name not in ("address", "shape", "strides", "source", "handle")
]


def _split(name: str, value: Any, hint: Any, numbers: Numbers) -> Any:
    if value is None or hint is Constexpr or typing.get_origin(hint) is Constexpr:
        if not isinstance(value, typing.Hashable):
            raise TypeError(f"{name} is a compile-time {type(value).__name__}; pass something hashable, like a tuple")
        return Constant(value, type(value))
    if isinstance(value, int | float | Numeric):
        return _split_scalar(name, value, hint, numbers)
    if isinstance(value, TensorMap):
        numbers.add_address(value)
        numbers.values += [*value.shape, *value.strides[1:]]
        return Map(tuple((key, getattr(value, key)) for key in _MAP_FIELDS), len(value.shape))
    if isinstance(value, SmallerBox):
        form = ResizedMap(_split(name, value.map, hint, numbers))
        numbers.values += value.box
        return form
    if isinstance(value, AnyWalk):
        return _split_walk(name, value.map, numbers)
    if isinstance(value, Address):
        numbers.add_address(value.view)
        return Pointer(value.view.dtype, value.alignment)
    if isinstance(value, torch.Tensor | View):
        return _split_tensor(name, View.of(value), numbers)
    if isinstance(value, tuple | list):
        return Group(type(value), tuple(_split(name, member, None, numbers) for member in value))
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        # The DSL mistakes such a field for a run-time value, and then passes the tensor maps beside it wrongly.
        if any(isinstance(member, type) and issubclass(member, Numeric) for member in vars(value).values()):
            raise TypeError(f"{name} has a field that holds a DSL type; pass the type as a Constexpr parameter instead")
        return Group(kind, tuple(_split(key, getattr(value, key), hint, numbers) for key, hint in _parameters(kind)))
    raise TypeError(
        f"{name} is a {type(value).__name__}; pass tensors, tensor maps, numbers, or tuples and dataclasses of "
        "them, or annotate the parameter as cutlass.Constexpr"
    )


def _split_walk(name: str, map: TensorMap, numbers: Numbers) -> WalkedMap:
    assert map.corners is not None
    zeros = (0,) * (map.rank - 2)
    form = _split(name, dataclasses.replace(map, corners=(zeros, zeros), steps=(1,) * map.rank), None, numbers)
    numbers.values += [*map.corners[0], *map.corners[1], *map.steps[1:-1]]
    return WalkedMap(form)


def _split_scalar(name: str, value: Any, hint: Any, numbers: Numbers) -> Scalar:
    dtype = Boolean if isinstance(value, bool) else Int32 if isinstance(value, int) else Float32
    if isinstance(value, Numeric):
        dtype, value = type(value), value.value
    if isinstance(hint, type) and issubclass(hint, Numeric):
        dtype = hint
    if dtype.is_float:
        numbers.values += struct.unpack("q", struct.pack("d", value))
        return Scalar(dtype)
    lowest = -(2 ** (dtype.width - 1)) if dtype.signed and dtype is not Boolean else 0
    if not isinstance(value, int) or not lowest <= value < lowest + 2**dtype.width:
        raise ValueError(f"{name} is {value}, which no {dtype.__name__} holds; annotate it with a type that does")
    numbers.values.append(value - 2**64 if value >= 2**63 else int(value))
    return Scalar(dtype)


def _split_tensor(name: str, view: View, numbers: Numbers) -> Tensor:
    if not view.shape:
        view = view.restride((1,), (1,))
    if max(view.shape) >= 2**31:
        raise ValueError(f"{name} has shape {view.shape}; reshape it so that each size is below 2**31")
    units = [dim for dim, stride in enumerate(view.strides) if stride == 1]
    unit = max(units, key=lambda dim: (view.shape[dim], dim), default=None)
    strides = [stride for dim, stride in enumerate(view.strides) if dim != unit]
    numbers.add_address(view)
    numbers.values += [*view.shape, *strides]
    aligned = view.address % 16 == 0 and all(stride * view.itemsize % 16 == 0 for stride in strides)
    return Tensor(view.dtype, len(view.shape), unit, aligned)
