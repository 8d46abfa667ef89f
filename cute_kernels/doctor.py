"""The `doctor` command: versions, device and cache, and a check of each op, as text for a bug report."""

import argparse
import contextlib
import multiprocessing
import os
import platform
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import metadata
from multiprocessing.connection import Connection

import cutlass
import torch

import cute_kernels as ck
from cute_kernels.gemm import architectures
from cute_kernels.runtime import cache
from cute_kernels.runtime.device import device_of
from cute_kernels.testing import (
    Guarded,
    assert_close,
    assert_equal,
    chained_reference,
    float32_precision,
    matmul_reference,
    scaled_reference,
    small_integers,
)
from cute_kernels.testing.attention import sparse_prefill_reference

Check = Callable[[str], None]
"""Runs an op on tensors of the given device, and raises if the result is wrong."""

_PACKAGES = ("cute-kernels", "torch", "nvidia-cutlass-dsl", "apache-tvm-ffi", "numpy")
_PASSED = "ok"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=_seconds, default=60, metavar="S", help="seconds for each check (default 60)")
    parser.add_argument("--simulate", choices=("sm_80", "sm_90a", "sm_100a"), help="check in the simulator instead")


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"it is {text}; pass seconds above 0 and at most 86400")
    return float(text)


def run(options: argparse.Namespace) -> None:
    simulated = options.simulate or (None if torch.cuda.is_available() else "sm_90a")
    for name, value in _setting().items():
        print(f"{name:<20}{value}", flush=True)
    arch = simulated or device_of(probe=torch.empty(0, device="cuda")).arch
    print(f"\nChecks, {f'simulated for {arch} on the CPU, not run on hardware' if simulated else 'on the GPU'}:")
    checks, failed = _checks(arch), 0
    for name, outcome in outcomes(checks, simulated, options.timeout):
        print(f"{name:<36}{outcome}", flush=True)
        failed += outcome != _PASSED
    print(f"\n{len(checks) - failed} of {len(checks)} checks passed.")
    if failed:
        raise SystemExit(1)


def _setting() -> dict[str, str]:
    switches = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("CUTE_")]
    toolkit = cutlass.CUDA_VERSION
    return {
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{name: _version(name) for name in _PACKAGES},
        "CUDA": f"{torch.version.cuda or 'none'} in torch, {toolkit.major}.{toolkit.minor} in the DSL",
        "GPU": _gpu(),
        "cache": _cache(),
        "environment": " ".join(switches) or "no CUTE_ variables",
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed as a package"


def _gpu() -> str:
    if not torch.cuda.is_available():
        return "none that torch can use"
    from cuda.bindings import driver

    gpu, version = torch.cuda.get_device_properties(torch.cuda.current_device()), driver.cuDriverGetVersion()[1]
    return (
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, {gpu.total_memory >> 30} GiB, "
        f"driver for CUDA {version // 1000}.{version % 1000 // 10}"
    )


def _cache() -> str:
    folder = cache.directory()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [path.stat().st_size for path in folder.iterdir() if path.suffix in (".ptx", ".o")]
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror}); set CUTE_KERNELS_CACHE_DIR to keep compiled kernels"
    return f"{folder}, {len(sizes)} files, {sum(sizes) / 2**20:.1f} MiB"


def outcomes(checks: Mapping[str, Check], simulated: str | None, timeout: float) -> Iterator[tuple[str, str]]:
    """Run the checks in another process, which is replaced after a failure: a hang or a CUDA error is the end of it."""
    context, left = multiprocessing.get_context("spawn"), list(checks)
    while left:
        results, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=([checks[name] for name in left], simulated, sender))
        worker.start()
        sender.close()
        try:
            # The imports are not the first check's to pay for.
            outcome = _receive(results, max(timeout, 120))
            if outcome != _PASSED:
                yield left.pop(0), outcome
            while left and outcome == _PASSED:
                outcome = _receive(results, timeout)
                yield left.pop(0), outcome
        finally:
            worker.kill()
            worker.join(10)
            results.close()


def _receive(results: Connection, timeout: float) -> str:
    try:
        return results.recv() if results.poll(timeout) else f"FAILED: no result within {timeout:g} s"
    except EOFError:
        return "FAILED: the process crashed"


def _work(checks: list[Check], simulated: str | None, results: Connection) -> None:
    results.send(_PASSED)
    with ck.simulate(simulated, sm_count=2) if simulated else contextlib.nullcontext():
        for check in checks:
            try:
                check("cpu" if simulated else "cuda")
            except Exception as error:
                results.send(f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:400]}")
                return
            results.send(_PASSED)


def _checks(arch: str) -> dict[str, Check]:
    checks: dict[str, Check] = {
        "gemm": partial(_gemm, (384, 256, 192), None),
        "gemm, few rows and split K": partial(_gemm, (1, 64, 4096), None),
        "gemm, odd sizes": partial(_gemm, (131, 77, 99), None),
        "gemm, float32": _float32_gemm,
        "scaled_gemm": partial(
            _scaled_gemm, torch.int8 if arch in ("sm_80", "sm_86", "sm_87") else torch.float8_e4m3fn
        ),
    }
    for schedule in architectures.schedules(arch):
        multicast = (1, 1) if schedule == "multistage" else (2, 1)
        config = ck.GemmConfig(ck.Tiling(128, 128, schedule=schedule), multicast)
        checks[f"gemm, {schedule} schedule"] = partial(_gemm, (384, 256, 192), config)
    if arch in (*architectures.HOPPER, *architectures.BLACKWELL):
        checks |= {"grouped_gemm": _grouped_gemm, "mla": _mla}
    return checks | {
        "chained_gemm": _chained_gemm,
        "conv2d": _conv2d,
        "permute": _permute,
        "gather_rows": _gather_rows,
        "scatter_add_rows": _scatter_add_rows,
    }


def _values(device: str, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [small_integers(shape, torch.bfloat16, device=device, seed=i) for i, shape in enumerate(shapes)]


def _scaled(size: int, device: str) -> int:
    """On a GPU, enough for each block to take several tiles."""
    return size if device == "cpu" else 15 * size


def _gemm(sizes: tuple[int, int, int], config: ck.GemmConfig | None, device: str) -> None:
    m, n, k = _scaled(sizes[0], device), _scaled(sizes[1], device), sizes[2]
    (a, b, bias), out = _values(device, (m, k), (n, k), (n,)), Guarded((m, n), torch.bfloat16, device=device)
    assert_equal(ck.gemm(a, b.T, bias=bias, out=out.tensor, config=config), matmul_reference(a, b.T).plus(bias))
    out.check()


def _float32_gemm(device: str) -> None:
    a, b = (values.float() / 3 for values in _values(device, (_scaled(40, device), 72), (72, _scaled(24, device))))
    with float32_precision("highest"):
        assert_close(ck.gemm(a, b), matmul_reference(a, b))


def _scaled_gemm(dtype: torch.dtype, device: str) -> None:
    m = _scaled(40, device)
    a, b, scale_a, scale_b = _values(device, (m, 256), (256, 256), (m, 2), (2, 2))
    inputs = a.to(dtype), b.to(dtype).T, scale_a.float(), scale_b.float()
    assert_equal(ck.scaled_gemm(*inputs), scaled_reference(*inputs))


def _chained_gemm(device: str) -> None:
    a, b, c = _values(device, (_scaled(_scaled(300, device), device), 128), (128, 256), (256, 128))
    assert_close(ck.chained_gemm(a, b, c, "relu"), chained_reference(a, b, c, "relu"))


def _grouped_gemm(device: str) -> None:
    a, b = _values(device, (_scaled(200, device), 128), (3, _scaled(128, device), 128))
    offsets = torch.tensor([5, 5, len(a)], dtype=torch.int32, device=device)
    expected = torch.cat([a[:5].double() @ b[0].double().T, a[5:].double() @ b[2].double().T])
    assert_equal(ck.grouped_gemm(a, b.mT, offsets), expected)


def _conv2d(device: str) -> None:
    shapes = (_scaled(2, device), _scaled(7, device), 16, 64), (64, 3, 3, 64)
    x, weight = (values.movedim(-1, 1) for values in _values(device, *shapes))
    for stride in (2,) if device == "cpu" else (1, 2, 9):
        expected = torch.conv2d(x.double(), weight.double(), None, stride, 1).round()
        assert_equal(ck.conv2d(x, weight, None, stride, 1), expected)


def _mla(device: str) -> None:
    count = _scaled(2, device)
    q, keys = _values(device, (count, 16, 576), (100, 1, 576))
    indices = torch.arange(70 * count, dtype=torch.int32, device=device).square().remainder(101).view(count, 1, 70)
    result = ck.mla.flash_mla_sparse_fwd(q, keys, indices, 0.01)[0]
    assert_close(result, sparse_prefill_reference(q, keys, indices, 0.01)[0])


def _permute(device: str) -> None:
    (x,) = _values(device, (3, _scaled(128, device), 192))
    for dims in ((0, 2, 1), (1, 0, 2)):
        assert_equal(ck.permute(x, dims), x.permute(dims))


def _rows_and_index(device: str) -> tuple[torch.Tensor, torch.Tensor]:
    (x,) = _values(device, (_scaled(100, device), 512))
    return x, torch.arange(len(x), device=device).square().remainder(len(x))


def _gather_rows(device: str) -> None:
    x, index = _rows_and_index(device)
    assert_equal(ck.gather_rows(x, index), x[index])


def _scatter_add_rows(device: str) -> None:
    x, index = _rows_and_index(device)
    assert_equal(ck.scatter_add_rows(x.clone(), index, x), x.double().index_add(0, index, x.double()))
