"""A user's function as the activation."""

import math
from types import SimpleNamespace

import cutlass
import cutlass.cute as cute
import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm import traced
from cute_kernels.runtime import compiler
from cute_kernels.testing import assert_close, assert_equal, matmul_reference, small_integers
from tests.gemm.support import ARCHS, BF16, FP32, epilogue_paths, layer, operands

SLOPE = 0.5


@cute.jit
def leaky(x):
    if x < 0:
        x = x * SLOPE
    return x


def scaled(x):
    return x * SLOPE


@pytest.mark.backends(*ARCHS)
def test_every_path_applies_the_function(backend):
    for k, config in epilogue_paths(backend)[:3]:
        a, b, bias = layer(20, 24, k, backend.device)
        result = ck.gemm(a, b, bias=bias, activation=leaky, config=config)
        assert_equal(result, torch.nn.functional.leaky_relu(a.double() @ b.double() + bias, SLOPE))


def test_the_dsls_math_and_select(backend):
    def function(x):
        return cutlass.select_(x > 0, cute.math.exp(-x), cutlass.max(abs(x), 1.0))

    a, b, _ = layer(20, 24, 64, backend.device)
    expected = matmul_reference(a, b).apply(lambda x: torch.where(x > 0, (-x).exp(), x.abs().clamp(min=1)))
    assert_close(ck.gemm(a, b, activation=function, out_dtype=FP32), expected)


def test_a_closed_over_constant_selects_the_kernel(backend):
    a, b = operands(20, 24, 64, backend.device)

    def check(shift):
        assert_equal(ck.gemm(a, b, activation=lambda x: x + shift), a.double() @ b.double() + shift)

    check(1)
    check(2)
    kernels = len(compiler._compiled)
    check(1)
    assert len(compiler._compiled) == kernels


def test_every_change_gives_another_text(monkeypatch):
    settings, weights = SimpleNamespace(slope=1.0), [1.0]
    functions = [leaky, scaled, lambda x: scaled(x) + 1, lambda x: x * settings.slope, lambda x: x - weights[0]]
    before = [ck.trace_activation(function) for function in functions]
    assert before == [ck.trace_activation(function) for function in functions]
    monkeypatch.setitem(globals(), "SLOPE", 0.25)
    settings.slope = weights[0] = 3.0
    assert len({*before, *map(ck.trace_activation, functions)}) == 2 * len(functions)


def test_a_lambda_in_a_loop_is_traced_once(monkeypatch):
    traces, trace = [], traced._trace
    monkeypatch.setattr(traced, "_trace", lambda function: traces.append(function) or trace(function))
    for _ in range(3):
        ck.trace_activation(lambda x: cute.math.exp(scaled(x)) + 17)
    assert len(traces) == 1


@pytest.mark.parametrize("function", [torch.relu, math.exp, lambda x: x if x > 0 else 0, lambda x: None, lambda: 1])
def test_other_functions_are_refused(function):
    a = torch.zeros(8, 8, dtype=BF16)
    with pytest.raises(TypeError, match=r"cannot be traced.*cute\.math.*@cute\.jit"):
        ck.gemm(a, a, activation=function)


def test_a_needed_gradient_is_refused():
    a = torch.zeros(8, 8, dtype=BF16, requires_grad=True)
    with pytest.raises(RuntimeError, match="a requires a gradient"):
        ck.gemm(a, a, activation=scaled)


@pytest.mark.backends(*ARCHS)
def test_a_chain_ignores_what_the_function_makes_of_padding(backend):
    a, b = (x.abs() + 1 for x in operands(20, 24, 16, backend.device))
    c = small_integers((24, 16), BF16, device=backend.device)
    result = ck.chained_gemm(a, b, c, lambda x: x / x + 1)
    assert_equal(result, 2 * c.double().sum(0).expand(20, 16))


def test_torch_compile(backend):
    def compiled(function, fullgraph):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=fullgraph, dynamic=True, backend="aot_eager")

    def shifted(shift):
        return lambda x: x + shift

    def call(activation):
        return ck.gemm(a, b, activation=activation)

    a, b = operands(20, 24, 64, backend.device)
    sums = a.double() @ b.double()
    assert_equal(compiled(lambda: ck.gemm(a, b, activation=lambda x: x + 1), True)(), sums + 1)
    whole, broken = compiled(call, True), compiled(lambda activation: call(activation), False)
    for shift, function in [(1, lambda x: x + 1), (2, lambda x: x + 2)]:
        assert_equal(whole(function), sums + shift)
        assert_equal(whole(ck.trace_activation(shifted(shift))), sums + shift)
    with pytest.raises(Exception, match="trace_activation"):
        whole(shifted(1))
    for shift in (1, 2):
        assert_equal(broken(shifted(shift)), sums + shift)
