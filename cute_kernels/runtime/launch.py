"""One description of a launch, which runs on a GPU or in the simulator."""

import copy
import ctypes
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from cute_kernels.runtime import arguments
from cute_kernels.runtime.compiler import Compiled, Program, compile_program
from cute_kernels.runtime.device import Device, Dim3, device_of, simulator

if TYPE_CHECKING:
    from cute_kernels.listing import Listing

Dims = int | Sequence[int]


class Placeholder:
    """Stands for a tensor that is only supplied when a prepared launch runs, and has this address modulo 16."""

    def __init__(self, misalignment: int = 0) -> None:
        self._misalignment = misalignment

    def data_ptr(self) -> int:
        return self._misalignment


class Launch:
    """A `@cute.kernel` with its arguments and launch shape. Call `run` to compile it if need be and launch it.

    Arguments are torch tensors (which arrive as `cute.Tensor`), tensor maps, numbers, and tuples or frozen dataclasses
    of those. Sizes, strides, numbers, the grid, the cluster shape and the shared bytes are run-time values. The block
    shape, `Constexpr` parameters, boxes, types, and each tensor's rank and alignment select the compiled code.

    `shared_bytes` defaults to what the kernel takes from the DSL's allocator; pass it for `smem.dynamic`. A `dependent`
    kernel may start before the previous one ends and must call `primitives.grid.wait_for_previous`; before sm_90 it is
    an ordinary launch.
    `blocks_per_sm` limits the registers so that this many blocks fit an SM.
    """

    def __init__(
        self,
        kernel: Any,
        *args: Any,
        grid: Dims,
        block: Dims,
        cluster: Dims | None = None,
        shared_bytes: int | None = None,
        dependent: bool = False,
        blocks_per_sm: int = 1,
    ) -> None:
        if getattr(kernel, "_decorator_kind", None) != "kernel":
            raise TypeError(f"kernel is {kernel!r}; pass a function decorated with @cute.kernel")
        self.grid, self.block = _dim3("grid", grid), _dim3("block", block)
        self.cluster = _dim3("cluster", 1 if cluster is None else cluster)
        self.shared_bytes = shared_bytes
        self._check_shape()
        numbers = arguments.Numbers(values=[*self.grid, *self.cluster, shared_bytes or 0])
        form = arguments.split(kernel, args, numbers)
        self.tensors, self._numbers = numbers.sources, numbers.values
        self.program = Program(
            kernel,
            form,
            self.block,
            cluster is not None,
            shared_bytes is not None,
            dependent,
            blocks_per_sm,
            len(numbers.values),
            len(numbers.sources),
            tuple(numbers.pointers.items()),
        )

    @property
    def name(self) -> str:
        return str(self.program.kernel.__name__)

    def __repr__(self) -> str:
        shape = f"grid={self.grid}, block={self.block}, cluster={self.cluster}, shared_bytes={self.shared_bytes}"
        return f"Launch({self.name}, {shape})"

    def run(self) -> None:
        """Launch on the tensors' device and torch's current stream, or in the active simulator."""
        if not self.tensors:
            raise ValueError("the launch has no tensor to tell its device; pass at least one tensor or tensor map")
        device = device_of(**{f"tensor {i}": tensor for i, tensor in enumerate(self.tensors)})
        self.prepare(device).run(*self.tensors)

    def ptx(self, arch: str) -> str:
        """Compile for `arch` (such as "sm_90a"), which needs no GPU, and return the PTX with source lines."""
        return compile_program(self.program, arch, simulated=True).ptx

    def listing(self, arch: str) -> "Listing":
        """Compile for `arch`, which needs no GPU, and give the PTX, SASS, registers and shared memory."""
        from cute_kernels.listing import Listing

        return Listing(self.program, arch, self.grid, self.cluster, self.shared_bytes)

    def prepare(self, device: Device) -> "Prepared":
        """Compile for `device`. The result runs on `self.tensors`, or on others with the same layouts."""
        if (self.shared_bytes or 0) > device.shared_bytes:
            raise ValueError(f"shared_bytes is {self.shared_bytes}; use at most {device.shared_bytes} on {device.arch}")
        compiled = compile_program(self.program, device.arch, simulated=device.anchor is None)
        if compiled.needs_shared_bytes and self.shared_bytes is None:
            return self._with_all_shared_memory(device).prepare(device)
        if 0 in self.grid:
            return Prepared(compiled, lambda *_: None, None)
        if device.anchor is None:
            return Prepared(compiled, partial(self._simulate, compiled.ptx), None)
        table = (ctypes.c_int64 * len(self._numbers))(*self._numbers)
        native = partial(compiled.function, device.anchor, ctypes.addressof(table))
        vars(native)["table"] = table  # It must live as long as its address does.
        return Prepared(compiled, lambda *tensors: native(*[tensor.data_ptr() for tensor in tensors]), native)

    def _with_all_shared_memory(self, device: Device) -> "Launch":
        warnings.warn(
            f"shared_bytes is None and {self.name} uses smem.dynamic, so each block gets all {device.shared_bytes} "
            "bytes and an SM to itself; pass the bytes that it takes",
            stacklevel=4,
        )
        sized = copy.copy(self)
        sized.shared_bytes, sized.program = device.shared_bytes, replace(self.program, sized_shared=True)
        sized._numbers = [*self.grid, *self.cluster, device.shared_bytes, *self._numbers[7:]]
        return sized

    def parameters(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The kernel's PTX parameters for a run on `tensors`, as the simulator takes them."""
        *_, values = self.program.unpack(self._numbers, [tensor.data_ptr() for tensor in tensors])
        return self.program.arguments.parameters(values)

    def _simulate(self, ptx: str, *tensors: torch.Tensor) -> None:
        active = simulator.get()
        assert active is not None
        active.launch(self, ptx, tensors)

    def _check_shape(self) -> None:
        if not 1 <= math.prod(self.block) <= 1024:
            raise ValueError(f"block is {self.block}; use 1 to 1024 threads in all")
        if min(self.grid) < 0 or self.grid[0] >= 2**31 or max(self.grid[1:]) > 65535:
            raise ValueError(f"grid is {self.grid}; keep x from 0 to 2**31 - 1, and y and z from 0 to 65535")
        if not 1 <= math.prod(self.cluster) <= 16 or any(g % c for g, c in zip(self.grid, self.cluster, strict=True)):
            raise ValueError(f"cluster is {self.cluster}; use 1 to 16 blocks that divide the grid, {self.grid}")


@dataclass(frozen=True)
class Prepared:
    """A launch ready to repeat: `run(*tensors)`, or on a GPU the quicker `native(*addresses)`. Neither checks them."""

    compiled: Compiled
    run: Callable[..., None]
    native: Callable[..., None] | None


def _dim3(name: str, dims: Dims) -> Dim3:
    sizes = tuple(dims) if isinstance(dims, Sequence) else (dims,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int) for size in sizes):
        raise TypeError(f"{name} is {dims!r}; pass an int or up to three of them")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z
