"""One launch: its shape, its arguments and the memory that it can reach."""

from __future__ import annotations

import math
import numbers
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from cute_kernels.indexing import round_up

from .errors import UnsupportedError
from .formats import FLOATS, TYPES, Float
from .machine import SHARED_START
from .memory import GlobalMemory, Span, span_of
from .special import unravel
from .syntax import FloatBits, Variable
from .tensor_map import MAP_BYTES, Map
from .threads import WARP, Team
from .traffic import Traffic

if TYPE_CHECKING:
    from .program import Program

Dim = tuple[int, int, int]
DEFAULT_BUDGET = 10_000_000
DEFAULT_SM_COUNT = 8
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 120: 99, 121: 99}
_MAX_BLOCK, _MAX_GRID, _MAX_CLUSTER = (1024, 1024, 64), (2**31 - 1, 65535, 65535), 16


@dataclass(frozen=True)
class Options:
    sm_count: int
    seed: int
    checks: bool
    budget: int
    global_races: bool

    def __post_init__(self) -> None:
        for name in ("sm_count", "budget"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise ValueError(f"{name} is {value!r}; pass a positive integer")


def _dim(name: str, value: int | Sequence[int], limits: Dim) -> Dim:
    sizes = [int(size) for size in value] if isinstance(value, Sequence) else [int(value)]
    if not 1 <= len(sizes) <= 3 or any(not 1 <= size <= limit for size, limit in zip(sizes, limits, strict=False)):
        raise ValueError(f"{name} is {value}; pass one to three sizes from 1 to {limits}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


class Launch:
    def __init__(
        self,
        program: Program,
        options: Options,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        cluster: int | Sequence[int],
        shared_bytes: int,
    ) -> None:
        self.program = program
        self.options: Options = options
        self.grid: Dim = _dim("grid", grid, _MAX_GRID)
        self.block: Dim = _dim("block", block, _MAX_BLOCK)
        self.cluster: Dim = _dim("cluster", cluster, (_MAX_CLUSTER,) * 3)
        self._check_shape()
        self.threads, self.cluster_size = math.prod(self.block), math.prod(self.cluster)
        self.padded_threads = round_up(self.threads, WARP)
        self.per_warpgroup = program.per_warpgroup or self.cluster_size > 1
        self.addresses: dict[str, int] = {}
        architecture = re.search(r"\d+", program.module.target)
        self.shared_limit = 1024 * _SHARED_KIB.get(int(architecture[0]) if architecture else 0, 227)
        self.dynamic_shared: int = shared_bytes
        self.shared_end = self._lay_out_shared()
        self.local_bytes = round_up(self._lay_out("local", 0), 32)

        self.parameters: dict[str, bytes] = {}
        self.constant_base = 0
        """The generic address from which the spaces .param and .const are counted."""
        self.maps: dict[int, Map] = {}
        self.memory = GlobalMemory([])
        self._storage: list[torch.Tensor] = []
        searched = options.global_races and self.grid != self.cluster and not program.can_order_blocks
        self.traffic = Traffic(self) if searched else None

        self.random = random.Random(options.seed)
        self.runnable: dict[Team, None] = {}
        self.events: list[Callable[[], None]] = []
        """Asynchronous work, one piece of which is completed whenever no thread can run."""
        self.late_writes: dict[Callable[[], None], None] = {}
        """Writes to global memory that nobody has waited for."""
        self.idle_rounds = 0
        self.nanoseconds = 0
        self.output: list[str] = []

    def block_index(self, number: int) -> Dim:
        """The place in the grid of a block, when they are numbered cluster by cluster."""
        (gx, gy, gz), (cx, cy, cz) = self.grid, self.cluster
        x, y, z = unravel(number // self.cluster_size, (gx // cx, gy // cy, gz // cz))
        dx, dy, dz = unravel(number % self.cluster_size, self.cluster)
        return x * cx + dx, y * cy + dy, z * cz + dz

    def _check_shape(self) -> None:
        directives, threads = self.program.kernel.directives, math.prod(self.block)
        if "reqnctapercluster" in directives and self.cluster == (1, 1, 1):
            self.cluster = _dim("reqnctapercluster", directives["reqnctapercluster"], _MAX_GRID)
        for name, given, directive in ("block", self.block, "reqntid"), ("cluster", self.cluster, "reqnctapercluster"):
            if directive in directives and (wanted := _dim(directive, directives[directive], _MAX_GRID)) != given:
                raise ValueError(f"{name} is {given}, but kernel {self.program.name} was compiled for {wanted}")
        if threads > (most := math.prod(directives.get("maxntid", (1024,)))):
            raise ValueError(f"block is {self.block}, or {threads} threads; use at most {most}")
        if math.prod(self.cluster) > _MAX_CLUSTER or any(g % c for g, c in zip(self.grid, self.cluster, strict=True)):
            rule = f"it must divide the grid {self.grid} and have at most {_MAX_CLUSTER} blocks"
            raise ValueError(f"cluster is {self.cluster}; {rule}")

    def _lay_out_shared(self) -> int:
        """Where a block's shared memory ends. Asking for the limit gives all that static variables leave."""
        start, most = self._lay_out("shared", SHARED_START), SHARED_START + self.shared_limit
        if not 0 <= self.dynamic_shared <= most - start and self.dynamic_shared != self.shared_limit:
            target = self.program.module.target
            raise ValueError(
                f"shared_bytes is {self.dynamic_shared}; pass 0 to {most - start} for this {target} kernel"
            )
        is_used = any(each.space == "shared" and not each.size for each in self.program.variables.values())
        return min(start + self.dynamic_shared * is_used, most)

    def _lay_out(self, space: str, start: int) -> int:
        """Place the variables of a state space, and return where its dynamic part starts."""
        variables = [each for each in self.program.variables.values() if each.space == space]
        for variable in variables:
            if variable.size:
                self.addresses[variable.name] = round_up(start, variable.alignment)
                start = self.addresses[variable.name] + variable.size
        if dynamic := [each for each in variables if not each.size]:
            start = round_up(start, max(each.alignment for each in dynamic))
            self.addresses.update({each.name: start for each in dynamic})
        return start

    def bind(self, args: Sequence[Any], memory: Sequence[torch.Tensor]) -> None:
        """Give the parameters and the module's variables their values and addresses."""
        parameters = self.program.kernel.parameters
        if len(args) != len(parameters):
            types = ", ".join(f"{each.size} bytes" if each.is_array else each.type for each in parameters)
            raise TypeError(f"kernel {self.program.name} takes {len(parameters)} arguments ({types}), not {len(args)}")
        self._storage = [*memory, *(each for each in args if isinstance(each, torch.Tensor))]
        spans = [span_of(tensor) for tensor in self._storage]
        for position, (parameter, value) in enumerate(zip(parameters, args, strict=True)):
            self.parameters[parameter.name] = _argument_bytes(position, parameter, value)
        variables = self.program.variables.values()
        spans.append(self._allocate([each for each in variables if each.space == "global"], "the module's variables"))
        constants = [each for each in variables if each.space in ("param", "const")]
        spans.append(self._allocate(constants, "the kernel's parameters and constants"))
        for parameter, value in zip(parameters, args, strict=True):
            if hasattr(value, "box"):
                self.maps[self.addresses[parameter.name]] = Map(value)
        self.constant_base = spans[-1].start - spans[-1].start % 4096
        for variable in constants:
            self.addresses[variable.name] -= self.constant_base
        self.memory = GlobalMemory(spans)

    def _allocate(self, variables: Sequence[Variable], name: str) -> Span:
        storage = torch.zeros(sum(each.size + each.alignment for each in variables), dtype=torch.uint8, device="cpu")
        self._storage.append(storage)
        data, start = storage.numpy(), storage.data_ptr()
        end = start
        for variable in variables:
            content = self.parameters.get(variable.name) or _initial_bytes(variable)
            address = self.addresses[variable.name] = round_up(end, variable.alignment)
            data[address - start :][: len(content)] = np.frombuffer(content, np.uint8)
            end = address + variable.size
        return Span(start, end, end, name)

    def unbind(self) -> None:
        """Stop keeping the caller's tensors alive."""
        self.memory, self._storage, self.traffic = GlobalMemory([]), [], None

    def tick(self) -> int:
        """Read the simulated clock, which moves when it is read and when a wait times out."""
        self.nanoseconds += 32
        return self.nanoseconds


def _initial_bytes(variable: Variable) -> bytes:
    values = [each.bits if isinstance(each, FloatBits) else each for each in variable.initial]
    numbers = [each for each in values if isinstance(each, int)]
    if len(numbers) < len(values):
        raise UnsupportedError(f"the variable {variable.name} is initialised with something other than numbers")
    size = TYPES[variable.type].size
    return b"".join((each % (1 << 8 * size)).to_bytes(size, "little") for each in numbers)


def _argument_bytes(position: int, parameter: Variable, value: Any) -> bytes:
    size = parameter.size
    if isinstance(value, torch.Tensor) and size == 8:
        return value.data_ptr().to_bytes(8, "little")
    if isinstance(value, bytes) and len(value) == size:
        return value
    if hasattr(value, "box") and size == MAP_BYTES:
        return bytes(size)
    if isinstance(value, numbers.Real) and size <= 8:
        declared = TYPES[parameter.type]
        if isinstance(value, numbers.Integral) and not isinstance(declared, Float):
            if not -(1 << 8 * size - 1) <= int(value) < 1 << 8 * size:
                raise ValueError(f"argument {position} is {value}, which does not fit its {8 * size}-bit parameter")
            return (int(value) % (1 << 8 * size)).to_bytes(size, "little")
        if size >= 4 and parameter.type[0] in "bf":
            return FLOATS[f"f{8 * size}"].encode(np.float64(value)).tobytes()
    given = f"{len(value)} bytes" if isinstance(value, bytes) else f"a {type(value).__name__}"
    wanted = f"a tensor map or {size} bytes" if size == MAP_BYTES else f"{size} bytes"
    if not parameter.is_array:
        wanted = f"a number of type {parameter.type}{', a tensor' if size == 8 else ''} or {wanted}"
    raise TypeError(f"argument {position} is {given}; its parameter takes {wanted}")
