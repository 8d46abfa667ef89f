"""Compile a kernel together with its native launcher, through the memory and disk caches."""

import contextlib
import functools
import gc
import inspect
import shlex
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64, Uint8
from cutlass._mlir import ir
from cutlass._mlir._mlir_libs._cutlass_ir import _aot_support
from cutlass._mlir.dialects import llvm, vector
from cutlass.base_dsl.export import get_export_module
from cutlass.base_dsl.tvm_ffi_builder import rename_tvm_ffi_function

from cute_kernels.runtime import cache
from cute_kernels.runtime.arguments import Group
from cute_kernels.runtime.device import Device, Dim3
from cute_kernels.runtime.fingerprint import surroundings
from cute_kernels.runtime.parameters import keep_parameters
from primitives import debug

# The DSL keeps its compile state in globals: parallel compiles raise or return each other's kernels.
dsl_lock = threading.RLock()
_compiled: dict[tuple["Program", str, bool, float | None, Hashable], "Compiled"] = {}
_loaders: list[Callable[..., Any]] = []


@dataclass(frozen=True)
class Program:
    """Everything about a launch that is fixed at compile time.

    Its numbers are the grid, the cluster shape, the shared bytes and then those of the arguments. `pointers` pairs
    the index of each number that is an address with the tensor that it is an offset into.
    """

    kernel: Any
    arguments: Group
    block: Dim3
    clustered: bool
    sized_shared: bool
    dependent: bool
    blocks_per_sm: int
    number_count: int
    tensor_count: int
    pointers: tuple[tuple[int, int], ...]

    @property
    def is_ours(self) -> bool:
        return str(self.kernel.__module__).startswith("cute_kernels.")

    def unpack(self, numbers: Iterable[Any], addresses: Sequence[Any]) -> tuple[Any, Any, Any, Iterator[Any]]:
        """The grid, cluster, shared bytes and argument numbers of one launch, traced or plain."""
        values = list(numbers)
        for index, tensor in self.pointers:
            values[index] = values[index] + addresses[tensor]
        return tuple(values[:3]), tuple(values[3:6]), values[6], iter(values[7:])


@dataclass(frozen=True)
class Compiled:
    """A compiled kernel. `binary` is the object file with its launcher; a kernel for the simulator has none.

    A user's kernel `needs_shared_bytes` if it takes dynamic shared memory whose size the DSL's allocator cannot tell.
    """

    ptx: str
    binary: bytes | None
    needs_shared_bytes: bool = False

    @functools.cached_property
    def function(self) -> Callable[..., None]:
        """The launcher: `function(anchor, table, *addresses)` runs on the anchor's device and current stream."""
        assert self.binary is not None
        with dsl_lock, tempfile.NamedTemporaryFile(suffix=".o") as file:
            file.write(self.binary)
            file.flush()
            return _load_module(file.name, enable_tvm_ffi=True).launch


def _load_module(path: str, **options: bool) -> Any:
    """The DSL's loader searches the disk for its runtime libraries, which only the first module needs."""
    if _loaders:
        return _loaders[0](path, **options)
    module = cute.runtime.load_module(path, **options)
    _loaders.append(type(module))
    return module


def compile_program(program: Program, arch: str, *, simulated: bool) -> Compiled:
    """The program compiled for `arch`. For the simulator, the PTX has source lines and there is no binary."""
    memory_key = (program, arch, simulated, debug.timeout(), program.is_ours or surroundings(program.kernel))
    if memory_key not in _compiled:
        with dsl_lock, _no_garbage_collection():
            if memory_key not in _compiled:
                _compiled[memory_key] = _load_or_compile(program, arch, simulated)
    return _compiled[memory_key]


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A trace allocates enough to set off full collections, and with torch loaded each takes a tenth of a second."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Cached(BaseException):
    """Stops a compile whose trace turned out to be on disk. The DSL would wrap an ordinary exception."""


def _load_or_compile(program: Program, arch: str, simulated: bool) -> Compiled:
    name, found, unsized = "", None, False

    def look_up(*identity: object) -> None:
        nonlocal name, found
        name = f"{program.kernel.__name__[:60]}-{arch}-{cache.key(simulated, cache.library_digest(), *identity)}"
        ptx, binary = cache.read(f"{name}.ptx"), None if simulated else cache.read(f"{name}.o")
        if ptx is not None and (simulated or binary is not None):
            found = Compiled(ptx.decode(), binary)
            raise _Cached

    def look_up_trace(_: Any, module: Any, __: Any) -> None:
        nonlocal unsized
        trace = module.operation.get_asm(enable_debug_info=simulated)
        unsized = "arch.get_dyn_smem(" in trace and "smem.partition_id" not in trace
        look_up(trace, program.number_count, program.tensor_count)

    # Our own kernels are known by their source. Other code can depend on anything, so it is known by its trace.
    ours = program.is_ours
    try:
        if ours:
            program.kernel.set_name_prefix(
                f"ck_{program.kernel.__name__}", remove_cutlass_symbol=True, keep_mangled_name=False
            )
            look_up(
                program.kernel.__module__, *(value for value in vars(program).values() if value is not program.kernel)
            )
        compiled = _compile(program, arch, simulated, None if ours else look_up_trace)
    except _Cached:
        assert found is not None
        return replace(found, needs_shared_bytes=unsized)
    cache.write(f"{name}.ptx", compiled.ptx.encode())
    if compiled.binary is not None:
        cache.write(f"{name}.o", compiled.binary)
    return replace(compiled, needs_shared_bytes=unsized)


def _compile(program: Program, arch: str, simulated: bool, after_trace: Callable[..., None] | None) -> Compiled:
    try:
        inspect.getsource(program.kernel)
    except OSError:
        name = program.kernel.__name__
        raise ValueError(f"the DSL cannot read the source of {name}; define it in a file or a notebook cell") from None
    anchor = cute.runtime.make_fake_tensor(Uint8, (cute.sym_int32(),), (cute.sym_int64(),))
    args = (
        anchor,
        Int64(0),
        *(Int64(0) for _ in range(program.tensor_count)),
        cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True),
    )
    with tempfile.TemporaryDirectory() as scratch:
        options = f"--enable-tvm-ffi --gpu-arch {arch} --keep-ptx --dump-dir {shlex.quote(scratch)}"
        result = cute.compile(
            _launcher(program, arch),
            *args,
            options=options + " --generate-line-info" * simulated,
            no_jit_engine=True,
            trace_finalize_hooks=[keep_parameters] * simulated + [after_trace] * (after_trace is not None),
        )
        ptx = result.__ptx__.rstrip("\0")
        return Compiled(ptx, None if simulated else _object_file(result))


def _object_file(result: Any) -> bytes:
    """`result.export_to_c` without its optimiser, which takes a tenth of a compile and has only the launcher to see."""
    module = get_export_module(result.ir_module, "ck", preserve_symbols={f"__tvm_ffi_{result.function_name}"})
    rename_tvm_ffi_function(module, result.function_name, "launch")
    return _aot_support.export_module_to_bytes(module, format="o", opt_level=0, enable_pic=True)


def _launcher(program: Program, arch: str) -> Any:
    """The host function `(anchor, table, *addresses, stream)` that encodes the tensor maps and launches.

    `table` is the address of the numbers, as int64. As arguments, each would get its own type check, and those would
    take a third of the compile time.
    """

    def host(anchor: cute.Tensor, table: Int64, *rest: Any) -> None:
        *addresses, stream = rest
        loaded = cute.make_ptr(Int64, table, AddressSpace.generic).to_llvm_ptr()
        numbers = map(
            Int64,
            vector.ToElementsOp(
                llvm.load(ir.VectorType.get([program.number_count], Int64.mlir_type), loaded, alignment=8)
            ).results,
        )
        grid, cluster, shared_bytes, values = program.unpack(numbers, addresses)
        program.kernel(*program.arguments.traced(values)).launch(
            grid=[Int32(size) for size in grid],
            block=program.block,
            cluster=[Int32(size) for size in cluster] if program.clustered else None,
            smem=Int32(shared_bytes) if program.sized_shared else None,
            min_blocks_per_mp=program.blocks_per_sm,
            # Left open, the DSL asks the driver for the carve-out, and there may be no driver.
            preferred_smem_carveout=100 if program.blocks_per_sm > 1 else None,
            use_pdl=program.dependent and Device(arch, 0).sm >= 90,
            stream=stream,
        )

    fixed = list(inspect.signature(host).parameters.values())[:2]
    names = [*(f"address{i}" for i in range(program.tensor_count)), "stream"]
    varying = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    host.__signature__ = inspect.Signature(fixed + varying)  # type: ignore[attr-defined]
    return cute.jit(preprocess=False)(host)
