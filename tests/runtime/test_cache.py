"""The disk cache: its key, damage, races, and directories that cannot be written."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cutlass
import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime import cache, compiler
from tests.runtime.kernels import adder, expected, finished_compiles, launch, run

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "a cache's folder"))
    return cache.directory()


def build(constant=1.0, arch="sm_90a"):
    return compiler.compile_program(launch(adder(constant))[0].program, arch, simulated=False)


def python(code, cwd=ROOT):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(cwd), os.environ.get("PYTHONPATH", "")])}
    return subprocess.Popen([sys.executable, "-c", code], cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)


def output(process):
    text = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return text


def test_an_entry_is_an_object_file_with_its_ptx_beside_it(folder):
    with finished_compiles() as compiles:
        first, second = build(), build()
    assert len(compiles) == 1
    assert first == second
    assert callable(second.function)
    assert sorted(path.suffix for path in folder.iterdir()) == [".o", ".ptx"]
    assert ".target sm_90a" in next(folder.glob("*.ptx")).read_text()
    assert folder.stat().st_mode & 0o077 == 0


def test_the_key_covers_constants_target_and_dsl_version(monkeypatch):
    with finished_compiles() as compiles:
        build(), build(constant=2.0), build(arch="sm_80")
        monkeypatch.setattr(cutlass, "__version__", "99.0")
        build()
    assert len(compiles) == 4


def test_the_key_covers_the_source_of_a_primitive(folder, tmp_path):
    for package in ("cute_kernels", "primitives"):
        shutil.copytree(Path(ck.__file__).parents[1] / package, tmp_path / package)
    code = (
        "import torch, cute_kernels as ck\n"
        "with ck.simulate('sm_90a'): print(ck.gemm(torch.ones(8, 0).half(), torch.ones(0, 8).half()).sum().item())"
    )
    assert output(python(code, tmp_path)) == "0.0\n"
    grid = tmp_path / "primitives" / "grid.py"
    grid.write_text(grid.read_text().replace('"griddepcontrol.wait;"', '"griddepcontrol.wait; /* edited */"'))
    assert output(python(code, tmp_path)) == "0.0\n"
    assert sorted("edited" in path.read_text() for path in folder.glob("*.ptx")) == [False, True]


@pytest.mark.parametrize("suffix", ["o", "ptx"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"x" + data[1:]]
)
def test_a_damaged_entry_is_repaired(folder, suffix, damage):
    whole = build()
    (path,) = folder.glob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    with finished_compiles() as compiles:
        assert build().ptx == build().ptx == whole.ptx
    assert len(compiles) == 1


def test_a_directory_that_cannot_be_made(backend, folder):
    folder.write_text("a file is in the way")
    assert torch.equal(run(adder(3.0), backend.device), expected(3.0))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_directory(backend, folder, monkeypatch, code):
    def refuse(path, data):
        path.touch()
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert torch.equal(run(adder(3.0), backend.device), expected(3.0))
    assert not list(folder.iterdir())


def test_eight_processes_share_an_empty_cache(backend, folder):
    where = "ck.simulate('sm_90a')" if backend.simulated else "torch.device('cuda')"
    # Interpreters differ in their hashes. Forks save their imports, but cannot use CUDA.
    forks = 4 if backend.simulated else 1
    code = f"""
import os, torch, cute_kernels as ck
if {forks > 1}: os.fork(), os.fork()
with {where}: os.write(1, b"%g\\n" % ck.gemm(*torch.ones(2, 8, 8).half()).sum().item())
"""
    assert [output(process) for process in [python(code) for _ in range(8 // forks)]] == ["512\n" * forks] * (
        8 // forks
    )
    assert len(list(folder.iterdir())) == (1 if backend.simulated else 2)


def test_four_threads_each_get_their_own_kernel(backend):
    def first_call(constant):
        if not backend.simulated:
            return run(adder(constant), "cuda")
        with ck.simulate(backend.arch):
            return run(adder(constant))

    constants = [1.0, 2.0, 3.0, 4.0]
    with ThreadPoolExecutor(4) as pool:
        for constant, result in zip(constants, pool.map(first_call, constants), strict=True):
            assert torch.equal(result, expected(constant))


def test_importing_is_silent_and_touches_nothing(folder):
    code = (
        "import cutlass, cutlass.cute, gc, os, sys, torch, tvm_ffi, warnings\n"
        "sys.stderr = sys.stdout\n"
        "modules = (cutlass, cutlass.cute, cutlass.cute.arch, torch)\n"
        "before = [dict(vars(module)) for module in modules], dict(os.environ)\n"
        "import cute_kernels, primitives\n"
        "assert all(getattr(m, name) is old for m, seen in zip(modules, before[0]) for name, old in seen.items())\n"
        "assert before[1] == dict(os.environ) and gc.isenabled() and not torch.cuda.is_initialized()"
    )
    assert output(python(code)) == ""
    assert not folder.exists()
