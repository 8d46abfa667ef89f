"""`ck.Launch`: how arguments reach a kernel, and what it refuses."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.indexing import Divisor
from cute_kernels.runtime import compiler
from cute_kernels.testing import strategies as cks
from cute_kernels.testing.fixtures import fuzz
from tests.gemm.support import filled
from tests.runtime.kernels import adder, expected, run


@dataclass(frozen=True)
class Numbers:
    wide: cutlass.Int64
    rest: tuple
    fixed: cutlass.Constexpr[int]


@cute.kernel
def report(unused: cute.Tensor, out: cute.Tensor, numbers: Numbers, half: cutlass.Float16, absent):
    values = (numbers.wide, *numbers.rest, numbers.fixed, half)
    for i in cutlass.range_constexpr(len(values)):
        out[i] = cutlass.Float64(values[i])


def test_numbers_arrive_with_their_types(backend):
    for wide, narrow in [(2**40 + 1, -7), (-(2**50), 2**31 - 1)]:
        out = torch.zeros(5, dtype=torch.float64, device=backend.device)
        ck.Launch(report, out[:2].clone(), out, Numbers(wide, (narrow, 0.25), 9), 1.5, None, grid=1, block=1).run()
        assert out.tolist() == [wide, narrow, 0.25, 9, 1.5]


@cute.kernel
def copy(source: cute.Tensor, target: cute.Tensor):
    i, j, _ = cute.arch.block_idx()
    target[i, j] = source[i, j]


@fuzz(simulated=10, gpu=20, layout=cks.shapes(2, minimum=0, maximum=9).flatmap(cks.layouts))
def test_views_arrive_as_tensors(backend, layout):
    source = filled(layout, torch.float32, backend.device, 0).tensor
    target = torch.full(layout.shape, 9.0, device=backend.device)
    ck.Launch(copy, source, target, grid=layout.shape, block=1).run()
    assert torch.equal(target, source)


@cute.kernel
def divide(x: cute.Tensor, divisor: Divisor):
    i = cute.arch.thread_idx()[0]
    x[i, 0], x[i, 1] = divisor.divmod(x[i, 0])


@fuzz(simulated=40, gpu=100, divisor=st.integers(1, 2**31 - 1) | st.integers(1, 300), free=st.integers(0, 2**31 - 1))
def test_a_divisor_is_exact(backend, divisor, free):
    last = (2**31 - 1) // divisor * divisor
    dividends = [0, divisor - 1, divisor, last - 1, last, 2**31 - 1, free]
    x = torch.tensor([[value, 0] for value in dividends], dtype=torch.int32, device=backend.device)
    ck.Launch(divide, x, Divisor.of(divisor), grid=1, block=len(dividends)).run()
    assert x.tolist() == [list(divmod(value, divisor)) for value in dividends]


def test_a_redefined_kernel_is_the_one_that_runs(backend):
    for constant in (1.0, 2.0, 1.0):
        assert torch.equal(run(adder(constant), backend.device), expected(constant))


CONSTANT = 1.0


def helper(value):
    return value + CONSTANT


@cute.kernel
def uses_helper(x: cute.Tensor, scale: cutlass.Float32):
    i = cute.arch.thread_idx()[0]
    if i < x.shape[0]:
        x[i] = helper(x[i] * scale)


def test_a_changed_global_or_helper_takes_effect(backend, monkeypatch):
    assert torch.equal(run(uses_helper, backend.device), expected(1.0))
    monkeypatch.setitem(globals(), "CONSTANT", 5.0)
    assert torch.equal(run(uses_helper, backend.device), expected(5.0))
    monkeypatch.setitem(globals(), "helper", lambda value: value + 7.0)
    assert torch.equal(run(uses_helper, backend.device), expected(7.0))
    monkeypatch.setattr(compiler, "_compile", None)
    assert torch.equal(run(uses_helper, backend.device), expected(7.0))


def test_a_kernel_without_source_gets_an_explanation():
    namespace = {"cute": cute}
    exec("@cute.kernel\ndef typed_at_the_prompt(x, scale): pass", namespace)
    with ck.simulate("sm_90a"):
        with pytest.raises(ValueError, match="define it in a file or a notebook cell"):
            run(namespace["typed_at_the_prompt"])
        assert torch.equal(run(adder(1.0)), expected(1.0))


X = torch.zeros(4)


@pytest.mark.parametrize(
    ("args", "shape", "message"),
    [
        ((X,), {}, "takes 2 arguments and got 1"),
        ((X, "two"), {}, "scale is a str"),
        ((2**31, 1.0), {}, "x is 2147483648, which no Int32 holds"),
        ((X.to(torch.complex64), 1.0), {}, "complex64 has no DSL type"),
        ((1, 1.0), {}, "no tensor to tell its device"),
        ((X, 1.0), {"block": 2048}, r"block is \(2048, 1, 1\)"),
        ((X, 1.0), {"grid": (1, 70000)}, r"grid is \(1, 70000, 1\)"),
        ((X, 1.0), {"grid": 1.5}, "grid is 1.5"),
        ((X, 1.0), {"grid": 3, "cluster": 2}, r"cluster is \(2, 1, 1\)"),
        ((X, 1.0), {"shared_bytes": 300_000}, "shared_bytes is 300000; use at most 232448"),
    ],
)
def test_a_bad_launch_is_refused(args, shape, message):
    with ck.simulate("sm_90a"), pytest.raises((TypeError, ValueError), match=message):
        ck.Launch(adder(1.0), *args, **{"grid": 1, "block": 4, **shape}).run()


def test_a_plain_function_is_no_kernel():
    with pytest.raises(TypeError, match=r"decorated with @cute\.kernel"):
        ck.Launch(lambda x: None, X, grid=1, block=1)
