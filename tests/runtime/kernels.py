"""A user's kernel, and a way to count the compiles that it causes."""

import contextlib
from unittest import mock

import cutlass
import cutlass.cute as cute
import torch

import cute_kernels as ck
from cute_kernels.runtime import compiler


def adder(constant):
    """A new kernel function each time, as when a notebook cell runs again."""

    @cute.kernel
    def add(x: cute.Tensor, scale: cutlass.Float32):
        i = cute.arch.thread_idx()[0]
        x[i] = x[i] * scale + constant

    return add


def launch(kernel, device="cpu"):
    x = torch.arange(32.0, device=device)
    return ck.Launch(kernel, x, 2.0, grid=1, block=32), x


def run(kernel, device="cpu"):
    described, x = launch(kernel, device)
    described.run()
    return x.cpu()


def expected(constant):
    return torch.arange(32.0) * 2 + constant


@contextlib.contextmanager
def finished_compiles():
    """A list that grows whenever a compile runs to its end, and is not cut short by the disk cache."""
    finished, original = [], compiler._compile

    def counting(*args):
        finished.append(original(*args))
        return finished[-1]

    with mock.patch.object(compiler, "_compile", counting):
        yield finished
