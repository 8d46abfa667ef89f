"""What a kernel compiles to: its PTX and SASS, and the registers and memory that it takes."""

import contextlib
import functools
import html
import math
import re
import shutil
import struct
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from cute_kernels.runtime.compiler import Compiled, Program, compile_program
from cute_kernels.runtime.device import Dim3, device_of, simulator
from cute_kernels.sim.parser import parse

# The attributes in a cubin's .nv.info section.
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F
_CELL = 'style="padding: 0.2em 0.8em; text-align: left"'


@dataclass(frozen=True, repr=False)
class Listing:
    """One launch, compiled for `arch`. `dynamic_shared_bytes` is None if the DSL's allocator decides it."""

    program: Program
    arch: str
    grid: Dim3
    cluster: Dim3
    dynamic_shared_bytes: int | None
    compiled: Compiled = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "compiled", compile_program(self.program, self.arch, simulated=False))

    @property
    def name(self) -> str:
        return str(self.program.kernel.__name__)

    @property
    def ptx(self) -> str:
        return self.compiled.ptx

    @property
    def cubin(self) -> bytes:
        """The machine code's ELF file, followed by the rest of the launcher's object file."""
        assert self.compiled.binary is not None
        return self.compiled.binary[self.compiled.binary.index(b"\x7fELF", 1) :]

    @functools.cached_property
    def sass(self) -> str:
        """The machine code. It needs nvdisasm, from the `notebooks` extra or the CUDA toolkit."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            text = subprocess.run([_nvdisasm(), "-c", file.name], capture_output=True, text=True, check=True).stdout
        return "\n".join(re.findall(r"^(?:\s+/\*[0-9a-f]{4,}\*/.*|\.L_x_\d+:)$", text, re.MULTILINE))

    @property
    def opcodes(self) -> Counter[str]:
        """How often each opcode, with its modifiers, stands in the SASS."""
        return Counter(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*)", self.sass))

    @property
    def registers(self) -> int:
        """The registers with which each thread starts; `setmaxnreg` may then share them out unevenly."""
        return _attributes(self.cubin)[_REGISTER_COUNT]

    @property
    def local_bytes(self) -> int:
        """Each thread's stack: spilled registers, and arrays that are indexed at run time."""
        return _attributes(self.cubin)[_FRAME_SIZE]

    @property
    def shared_bytes(self) -> int | None:
        """A block's static and dynamic shared memory, or None if it takes some from the DSL's allocator."""
        module = parse(self.ptx)
        variables = [*module.variables, *(each for kernel in module.kernels.values() for each in kernel.variables)]
        sizes = [each.size for each in variables if each.space == "shared"]
        if self.dynamic_shared_bytes is None and 0 in sizes:
            return None
        return (self.dynamic_shared_bytes or 0) + sum(sizes)

    def _facts(self) -> dict[str, str]:
        shared, clustered = self.shared_bytes, math.prod(self.cluster) > 1
        return {
            "grid": f"{self.grid}{f' in clusters of {self.cluster}' * clustered}",
            "threads": str(math.prod(self.program.block)),
            "registers": str(self.registers),
            "spills and stack": f"{self.local_bytes} bytes",
            "shared memory": "what the kernel allocates" if shared is None else f"{shared:,} bytes",
        }

    def __repr__(self) -> str:
        return f"{self.name} for {self.arch}: " + "; ".join(f"{name} {fact}" for name, fact in self._facts().items())

    def _repr_html_(self) -> str:
        facts, code = self._facts(), {"PTX": self.ptx}
        try:
            code["SASS"] = self.sass
            code["SASS by opcode"] = "\n".join(f"{count:6} {opcode}" for opcode, count in self.opcodes.most_common())
        except FileNotFoundError as error:
            code["SASS"] = str(error)
        head = "".join(f"<th {_CELL}>{name}</th>" for name in facts)
        body = "".join(f"<td {_CELL}>{fact}</td>" for fact in facts.values())
        folds = (
            f"<details><summary>{name}, {len(text.splitlines())} lines</summary>"
            f'<pre style="max-height: 30em; overflow: auto; white-space: pre">{html.escape(text)}</pre></details>'
            for name, text in code.items()
        )
        title = f"<b>{html.escape(self.name)}</b> for {self.arch}"
        return f"<div>{title}<table><tr>{head}</tr><tr>{body}</tr></table>{''.join(folds)}</div>"


def _nvdisasm() -> str:
    with contextlib.suppress(metadata.PackageNotFoundError, StopIteration):
        return next(str(f.locate()) for f in metadata.files("nvidia-cuda-nvdisasm") or () if f.name == "nvdisasm")
    if found := shutil.which("nvdisasm"):
        return found
    raise FileNotFoundError("the SASS needs nvdisasm; install nvidia-cuda-nvdisasm, or put the CUDA toolkit on PATH")


def _attributes(cubin: bytes) -> dict[int, int]:
    """The largest value of each (function, value) attribute in the section .nv.info."""
    (table,), (size, count, names) = struct.unpack_from("Q", cubin, 0x28), struct.unpack_from("HHH", cubin, 0x3A)
    sections = [struct.unpack_from("I20xQQ", cubin, table + i * size) for i in range(count)]
    position, length = next(
        rest for name, *rest in sections if cubin.startswith(b".nv.info\0", sections[names][1] + name)
    )
    found: dict[int, int] = {}
    end = position + length
    while position < end:
        form, attribute, nbytes = struct.unpack_from("BBH", cubin, position)
        if (form, nbytes) == (4, 8):
            found[attribute] = max(found.get(attribute, 0), *struct.unpack_from("I", cubin, position + 8))
        position += 4 + nbytes * (form == 4)
    return found


@dataclass
class _Recorder:
    """Stands in for the simulator, and runs nothing."""

    arch: str
    sm_count: int
    listings: list[Listing] = field(default_factory=list)

    def launch(self, launch: Any, ptx: str, tensors: Sequence[torch.Tensor]) -> None:
        self.listings.append(launch.listing(self.arch))


def listings(
    function: Callable[..., Any], *args: Any, arch: str | None = None, sm_count: int | None = None, **kwargs: Any
) -> list[Listing]:
    """The kernels that `function(*args, **kwargs)` would launch, in order. None of them runs.

    The function gets CPU tensors with the layouts of those among its arguments, and without their values. `arch` and
    `sm_count` default to those of the tensors' GPU, or else of the active simulator, or else of an H100.
    """
    on_gpu: list[torch.Tensor] = []

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        on_gpu.extend([tensor] * tensor.is_cuda)
        memory = torch.empty(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=tensor.dtype)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    args, kwargs = tree_map_only(torch.Tensor, stand_in, (args, kwargs))
    default = simulator.get() or (device_of(tensor=on_gpu[0]) if on_gpu else _Recorder("sm_90a", 132))
    recorder = _Recorder(arch or default.arch, sm_count or default.sm_count)
    token = simulator.set(recorder)
    try:
        function(*args, **kwargs)
    finally:
        simulator.reset(token)
    return recorder.listings
