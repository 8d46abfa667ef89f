"""Static two-dimensional layouts, evaluated in plain Python."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute


@dataclass(frozen=True)
class Axis:
    """One mode of a layout, flattened."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(shape: Any, stride: Any) -> "Axis":
        pairs = zip(cute.flatten_to_tuple(shape), cute.flatten_to_tuple(stride), strict=True)
        return Axis(*zip(*([pair for pair in pairs if pair[0] != 1] or [(1, 0)]), strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def __call__(self, index: int) -> int:
        """The offset of `index`. The last extent is open-ended."""
        total = 0
        for size, step in zip(self.sizes[:-1], self.strides[:-1], strict=True):
            index, digit = divmod(index, size)
            total += digit * step
        return total + index * self.strides[-1]

    def repeats(self, block: "Axis", length: int) -> bool:
        """Whether every run of `length` indices is laid out like the start of `block`."""
        return all(self(i) - self(i - i % length) == block(i % length) for i in range(self.size))


@dataclass(frozen=True)
class Matrix:
    """A tile's rows and columns. `block_rows` is the rows of one instruction, if the tile's shape tells them."""

    rows: Axis
    columns: Axis
    block_rows: int | None

    @staticmethod
    def of(what: str, tile: cute.Tensor) -> "Matrix":
        """Read a (rows, columns) tile, or a tiled MMA's partition: ((rows, columns), row blocks, column blocks)."""
        if not isinstance(tile, cute.Tensor):
            raise TypeError(f"{what} is a {type(tile).__name__}; pass a cute.Tensor, whose layout gives the shape")
        shape, stride = tile.shape, tile.stride
        if isinstance(shape, tuple) and all(isinstance(n, int) for n in cute.flatten_to_tuple((shape, stride))):
            if len(shape) == 2:
                return Matrix(Axis.of(shape[0], stride[0]), Axis.of(shape[1], stride[1]), None)
            if len(shape) == 3 and isinstance(shape[0], tuple) and len(shape[0]) == 2:
                rows, columns = (Axis.of((shape[0][i], shape[i + 1]), (stride[0][i], stride[i + 1])) for i in (0, 1))
                return Matrix(rows, columns, math.prod(cute.flatten_to_tuple(shape[0][0])))
        raise ValueError(
            f"{what} has layout {tile.layout}; pass one stage with a static two-dimensional layout, "
            "or its partition by a tiled MMA"
        )
