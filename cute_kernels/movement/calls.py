"""The checks of each op's arguments, and what its calls with the same layouts share."""

import math
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from cute_kernels.movement import copies, scatter, weighted
from cute_kernels.movement.index import Index
from cute_kernels.movement.move import MAX_UNITS
from cute_kernels.movement.rows import Rows
from cute_kernels.movement.scratch import Scratch
from cute_kernels.runtime import checks, plans
from cute_kernels.runtime.device import Device, device_of
from cute_kernels.runtime.launch import Launch, Placeholder
from cute_kernels.runtime.sequence import LaunchSequence
from primitives import View

SUMMED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_ROWS = 2**31 - 2**24
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _check_copied(x: Tensor) -> None:
    checks.check_tensor("x", x, (getattr(x, "dtype", torch.float32),))
    if x.dtype.itemsize not in _BITS or x.is_quantized:
        raise TypeError(f"x has dtype {x.dtype}; pass a plain type of 1, 2, 4 or 8 bytes")
    if x.is_conj():
        raise ValueError("x is a lazily conjugated view; pass x.resolve_conj()")


def _check_rows(name: str, rows: Tensor, index: Tensor) -> None:
    checks.check_tensor("index", index, (torch.int32, torch.int64))
    if index.ndim != 1:
        raise ValueError(f"index has shape {tuple(index.shape)}; pass a vector, such as index.flatten()")
    if rows.ndim == 0:
        raise ValueError(f"{name} has shape (), and so no rows; pass a tensor with at least one dimension")


def _check_limits(name: str, rows: Tensor, index: Tensor) -> None:
    for what, tensor in ((name, rows), ("index", index)):
        if len(tensor) > MAX_ROWS or math.prod(tensor.shape[1:]) > MAX_UNITS:
            raise ValueError(
                f"{what} has shape {tuple(tensor.shape)}; split it into at most {MAX_ROWS} rows of {MAX_UNITS} elements"
            )


def permutation(dims: Sequence[int], rank: int) -> list[int]:
    """`dims` with negative entries counted from the end."""
    try:
        order = [dim + rank if dim < 0 else dim for dim in map(operator.index, dims)]
    except TypeError:
        raise TypeError(f"dims is {dims!r}; pass a tuple or list of ints") from None
    if sorted(order) != list(range(rank)):
        raise ValueError(f"dims is {tuple(dims)}; name each of the {rank} dimensions of x once")
    return order


def check_permute(x: Tensor, dims: Sequence[int], out: Tensor | None) -> tuple[int, ...]:
    """Refuse what `permute` does not take, and return the shape of the result."""
    _check_copied(x)
    shape = tuple(x.shape[dim] for dim in permutation(dims, x.ndim))
    if out is not None:
        checks.check_tensor("out", out, (x.dtype,))
        if out.shape != shape:
            raise ValueError(f"out has shape {tuple(out.shape)}; pass a tensor of the result's shape, {shape}")
        if out.is_conj():
            raise ValueError("out is a lazily conjugated view; pass out.resolve_conj()")
    return shape


def check_gather(x: Tensor, index: Tensor) -> tuple[int, ...]:
    """Refuse what `gather_rows` does not take, and return the shape of the result."""
    _check_copied(x)
    _check_rows("x", x, index)
    return (index.shape[0], *x.shape[1:])


def check_scatter(out: Tensor, index: Tensor, src: Tensor, weights: Tensor | None) -> None:
    checks.check_tensor("out", out, SUMMED_TYPES)
    checks.check_tensor("src", src, (out.dtype,))
    _check_rows("out", out, index)
    if src.shape != (shape := (index.shape[0], *out.shape[1:])):
        raise ValueError(f"src has shape {tuple(src.shape)}; pass a row like those of out for each index, {shape}")
    if weights is not None:
        checks.check_tensor("weights", weights, tuple(dict.fromkeys((torch.float32, out.dtype))))
        if weights.shape != index.shape:
            raise ValueError(f"weights has shape {tuple(weights.shape)}; pass one for each index, {shape[:1]}")


class Call:
    """The launches for all calls with the same layouts, which run on tensors that stand for `views`."""

    def __init__(
        self,
        launches: Sequence[Launch],
        views: Sequence[View | None],
        device: Device,
        buffers: Mapping[Placeholder, int] | None = None,
    ) -> None:
        arguments = [view.source for view in views if view is not None]
        self.launches = LaunchSequence(launches, arguments, buffers or {}, device)
        self.run = self.launches.run
        self.spans = [checks.span(view) for view in views if view is not None]

    def overlaps(self, start: int, *inputs: int) -> bool:
        """Whether the memory from the first tensor's address to its end holds any of another."""
        spans = self.spans
        for i, address in enumerate(inputs, 1):
            if spans[i] and -spans[i] < address - start < spans[0]:
                return True
        return False


def _bits(tensor: Tensor) -> View:
    """A view of integers in place of a tensor's elements, whatever their type."""
    return plans.placeholder_view(tensor.detach().view(_BITS[tensor.dtype.itemsize]))


class Permute(Call):
    """Runs on `(out, x)`."""

    def __init__(self, x: Tensor, dims: Sequence[int], out: Tensor | None) -> None:
        shape, device = check_permute(x, dims, out), device_of(x=x, out=out)
        source = _bits(x).permute(*permutation(dims, x.ndim))
        target = plans.fresh_view(shape, _BITS[x.dtype.itemsize]) if out is None else _bits(out)
        checks.check_writable("out", target)
        self.allocate = plans.allocator(shape, x.dtype, x.device)
        super().__init__(copies.copy(source, target, device), (target, source), device)


class Gather(Call):
    """Runs on `(out, x, index)`."""

    def __init__(self, x: Tensor, index: Tensor) -> None:
        shape, device = check_gather(x, index), device_of(x=x, index=index)
        _check_limits("x", x, index)
        views = plans.fresh_view(shape, _BITS[x.dtype.itemsize]), _bits(x), plans.placeholder_view(index)
        self.allocate = plans.allocator(shape, x.dtype, x.device)
        super().__init__(copies.gather(views[1], views[2], views[0], device), views, device)


class Scatter(Call):
    """Runs on `(out, index, src)`, and the weights if there are any."""

    def __init__(self, out: Tensor, index: Tensor, src: Tensor, weights: Tensor | None, repeatable: bool) -> None:
        check_scatter(out, index, src, weights)
        _check_limits("out", out, index)
        device, scratch = device_of(out=out, index=index, src=src, weights=weights), Scratch()
        target, numbers, source = map(plans.placeholder_view, (out, index, src))
        factors = None if weights is None else plans.placeholder_view(weights)
        checks.check_writable("out", target)
        launches = scatter.launches(target, numbers, source, factors, repeatable, scratch, device)
        super().__init__(launches, (target, numbers, source, factors), device, scratch.buffers())


class Weigh(Call):
    """Runs `weighted` on `(gathered, index, src, weights, products)`, for an `out` of `limit` rows."""

    def __init__(self, gathered: Tensor, index: Tensor, src: Tensor, weights: Tensor, limit: int) -> None:
        device = device_of(src=src)
        target, numbers, source, factors = map(plans.placeholder_view, (gathered, index, src, weights))
        products = plans.fresh_view((len(index),), weights.dtype)
        if 0 in source.shape:
            target, source = (view.restride((len(index), 0), (0, 1)) for view in (target, source))
        launches = []
        if len(index):
            launches = [weighted.launch(Rows.of(target, source, factors), Index.of(numbers, limit), products, device)]
        super().__init__(launches, (target, numbers, source, factors, products), device)
