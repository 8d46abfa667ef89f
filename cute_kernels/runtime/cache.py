"""The per-user disk cache. Every entry can be deleted at any time."""

import contextlib
import functools
import hashlib
import os
import platform
import tempfile
from pathlib import Path

import cutlass
import tvm_ffi

import primitives

_SEAL = b"\n// sha256 %s\n"
_SEAL_BYTES = len(_SEAL % (b"0" * 64))
_NOT_KERNEL_CODE = {"bench", "sim", "testing"}


def directory() -> Path:
    """`CUTE_KERNELS_CACHE_DIR`, or `cute_kernels` in the user's cache directory."""
    if chosen := os.environ.get("CUTE_KERNELS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cute_kernels"


def key(*parts: object) -> str:
    """A digest of `parts` and of everything about the compiler that can change its output."""
    settings = sorted((name, os.environ[name]) for name in os.environ if name.startswith("CUTE_DSL_"))
    toolchain = (cutlass.__version__, str(cutlass.CUDA_VERSION), tvm_ffi.__version__, platform.machine(), settings)
    return hashlib.sha256(repr((toolchain, primitives.debug.timeout(), parts)).encode()).hexdigest()[:32]


@functools.cache
def library_digest() -> str:
    """A digest of all the source that the library's own kernels are traced from."""
    digest = hashlib.sha256()
    for package in (Path(primitives.__file__).parent, Path(__file__).parents[1]):
        for folder, subfolders, files in os.walk(package):
            subfolders[:] = sorted(set(subfolders) - _NOT_KERNEL_CODE - {"__pycache__"})
            for name in sorted(name for name in files if name.endswith(".py")):
                digest.update(name.encode() + Path(folder, name).read_bytes())
    return digest.hexdigest()


def _seal(content: bytes) -> bytes:
    return _SEAL % hashlib.sha256(content).hexdigest().encode()


def read(name: str) -> bytes | None:
    """The entry's content, or None if it is missing or damaged."""
    try:
        stored = (directory() / name).read_bytes()
    except OSError:
        return None
    content = stored[:-_SEAL_BYTES]
    return content if stored[-_SEAL_BYTES:] == _seal(content) else None


def write(name: str, content: bytes) -> None:
    """Replace the entry atomically. A cache that is read-only or full only costs the next process a compile."""
    with contextlib.suppress(OSError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory()) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(content + _seal(content))
            draft.replace(directory() / name)
