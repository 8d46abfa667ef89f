"""Operators skip the dispatcher only where it would make no difference."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile

import cute_kernels as ck
from cute_kernels.runtime import torch_ops
from cute_kernels.testing import assert_equal, matmul_reference
from tests.gemm.support import operands

NAME = "cute_kernels::test_scaled"
scaled = torch_ops.register(
    "test_scaled(Tensor x, Tensor? y, int factor=2) -> Tensor",
    lambda x, y, factor=2: (x if y is None else x + y) * factor,
    lambda x, y, factor=2: torch.empty_like(x),
)
torch_ops.differentiate(
    scaled,
    lambda ctx, inputs, output: setattr(ctx, "factor", inputs[2]),
    lambda ctx, gradient: (scaled(gradient, None, ctx.factor), None, None),
)


def dispatched(function):
    """The result, and which of our operators the dispatcher saw."""
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        result = function()
    return result, {event.name for event in trace.events() if event.name.startswith("cute_kernels::")}


def test_plain_tensors_skip_the_dispatcher_both_ways():
    x = torch.nn.Parameter(torch.ones(3))
    (gradient,), seen = dispatched(lambda: torch.autograd.grad(scaled(x, x.detach(), 3).sum(), x))
    assert (gradient.tolist(), seen) == ([3, 3, 3], set())
    with torch.inference_mode():
        result, seen = dispatched(lambda: scaled(x, None, 3))
    assert (result.tolist(), result.requires_grad, seen) == ([3, 3, 3], False, set())


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: scaled(x, None), 2),
        (lambda x: scaled(x, None, factor=3), 3),
        (lambda x: scaled(x, torch._neg_view(3 * x), 1), -2),
        (lambda x: scaled(x.to_sparse(), None, 3).to_dense(), 3),
        (lambda x: torch.func.functionalize(scaled)(x, None, 3), 3),
    ],
)
def test_unusual_calls_are_dispatched(call, expected):
    result, seen = dispatched(lambda: call(torch.ones(1)))
    assert (result.item(), seen) == (expected, {NAME})


def test_a_wrong_argument_gets_the_dispatchers_error():
    with pytest.raises(RuntimeError, match="Expected a value of type 'Tensor' for argument 'x'"):
        scaled("one", None, 3)


def test_meta_tensors_get_the_fake_kernel():
    a = torch.empty(4, 8, dtype=torch.bfloat16, device="meta")
    assert torch.ops.cute_kernels.gemm.default(a, a.T, None, None, None, None, None).shape == (4, 4)


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}])
def test_tracers_record_the_operator(options):
    graph = make_fx(lambda x: scaled(x, None, 3), **options)(torch.ones(2)).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [scaled]


def test_a_function_mode_can_replace_the_operator():
    class Replacing(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return "replaced" if function is scaled else function(*args, **(kwargs or {}))

    with Replacing():
        assert scaled(torch.ones(2), None, 3) == "replaced"


class Product(torch.nn.Module):
    def forward(self, a, b):
        return ck.gemm(a, b)


@pytest.mark.parametrize("route", ["compile", "export"])
def test_compiled_and_exported_graphs_skip_the_dispatcher(backend, route):
    a, b = operands(24, 40, 64, backend.device)
    torch.compiler.reset()
    if route == "export":
        product = torch.export.export(Product(), (a, b), strict=True).module()
    else:
        product = torch.compile(Product(), fullgraph=True, backend="aot_eager" if backend.simulated else "inductor")
    product(a, b)
    result, seen = dispatched(lambda: product(a, b))
    assert_equal(result, matmul_reference(a, b))
    assert not seen


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
def test_inductors_code_calls_the_kernels_itself(backend):
    def function(a, b, out):
        ck.gemm(ck.gemm(a, b), b.T, out=out, out_dtype=torch.float32)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, options={"cpp.vec_isa_ok": False})
    for m in (24, 9):
        (a, b), out = operands(m, 40, 64, backend.device), torch.zeros(m, 64, device=backend.device)
        if m == 24:
            _, (code,) = run_and_get_code(compiled, a, b, out)
        compiled(a, b, out)
        assert_equal(out, matmul_reference(ck.gemm(a, b), b.T))
    assert "gemm.default.run(" in code
    assert "gemm_into.default.run(" in code
