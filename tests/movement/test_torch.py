"""Gradients, and torch.compile."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.testing import assert_equal, small_integers
from tests.gemm.test_compile import compiled
from tests.movement.support import BF16, FP32, gathered, indices, scattered


def ours(x, out, index, weights):
    picked = ck.gather_rows(ck.permute(x, (2, 0, 1)), index)
    return ck.scatter_add_rows(out * 2, index.flip(0), picked, weights=weights)


def reference(x, out, index, weights):
    return scattered(out * 2, index.flip(0), gathered(x.permute(2, 0, 1), index), weights)


def arguments(device, dtype, *, count=40, rows=7, weighted=True, gradients=True):
    x, out, weights = (
        small_integers(shape, dtype, device=device, seed=i, limit=2).requires_grad_(gradients)
        for i, shape in enumerate([(3, 8, rows), (rows, 3, 8), (count,)])
    )
    return x, out, indices(count, rows, device), weights if weighted else None


def check_gradients(function, inputs):
    leaves = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    result, expected = function(*inputs), reference(*inputs)
    assert_equal(result.detach(), expected.detach())
    seed = small_integers(result.shape[::-1], result.dtype, device=result.device, seed=9, limit=1).permute(2, 1, 0)
    wanted = torch.autograd.grad(expected, leaves, seed.double())
    for actual, exact in zip(torch.autograd.grad(result, leaves, seed), wanted, strict=True):
        assert_equal(actual, exact)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("weighted", [False, True])
def test_gradients(backend, dtype, weighted):
    check_gradients(ours, arguments(backend.device, dtype, weighted=weighted))


def test_gradients_of_no_rows(backend):
    check_gradients(ours, arguments(backend.device, FP32, count=0))


def test_weights_of_empty_rows_get_zero_gradients(backend):
    weights, index = torch.ones(5, device=backend.device, requires_grad=True), indices(5, 4, backend.device)
    src = torch.zeros(0, 5, 3, device=backend.device).transpose(0, 1)
    ck.scatter_add_rows(src.new_zeros(4, 0, 3), index, src, weights=weights).sum().backward()
    assert weights.grad.tolist() == [0] * 5


@pytest.mark.parametrize("compile", [False, True])
def test_gradients_when_src_and_weights_lie_in_out(backend, compile):
    def function(x, index):
        out = x.clone()
        return ck.scatter_add_rows(out, index, out, weights=out[:, 0])

    x = small_integers((9, 8), FP32, device=backend.device).requires_grad_()
    index = indices(9, 9, backend.device)
    actual = torch.autograd.grad((compiled(function, backend) if compile else function)(x, index).sum(), x)
    assert_equal(*actual, *torch.autograd.grad(scattered(x, index, x, x[:, 0]).sum(), x))


def test_second_derivatives(backend):
    results = []
    for function in (ours, reference):
        x, *rest = arguments(backend.device, FP32, weighted=False)
        (first,) = torch.autograd.grad(function(x, *rest).square().sum(), x, create_graph=True)
        results += torch.autograd.grad(first.sum(), x)
    assert_equal(*results)


def test_a_skipped_row_of_nan_gets_zero_gradients(backend):
    src = torch.full((2, 200), torch.nan, device=backend.device)
    src[0] = 1
    weights, index = src[:, 0].clone().requires_grad_(), torch.tensor([0, -1], device=backend.device)
    ck.scatter_add_rows(src.new_zeros(1, 200), index, src.requires_grad_(), weights=weights).sum().backward()
    assert weights.grad.tolist() == [200, 0]
    assert src.grad.sum(1).tolist() == [200, 0]


@pytest.mark.parametrize("compile", [False, True])
def test_a_scatter_into_a_view_reaches_its_base(backend, compile):
    def function(base, index, src):
        ck.scatter_add_rows(base[:, 4:], index, src)

    src = torch.ones(3, 4, device=backend.device, requires_grad=True)
    base = torch.zeros(2, 8, device=backend.device)
    (compiled(function, backend) if compile else function)(base, torch.tensor([1, 1, 0], device=backend.device), src)
    base.square().sum().backward()
    assert src.grad[:, 0].tolist() == [4, 4, 2]


@pytest.mark.parametrize("gradients", [False, True])
def test_one_graph_serves_every_size(backend, gradients):
    function = compiled(ours, backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count, rows in [(40, 7), (33, 10)]:
            inputs = arguments(backend.device, FP32, count=count, rows=rows, gradients=gradients)
            if gradients:
                check_gradients(function, inputs)
            else:
                assert_equal(function(*inputs), reference(*inputs))


def test_compiled_calls_change_their_arguments(backend):
    def change(x, index, buffer):
        ck.permute(x, (1, 0), out=buffer[:, 2:])
        ck.scatter_add_rows(buffer[:, 2:], index, x.T)

    x, index = small_integers((8, 12), FP32, device=backend.device), indices(12, 12, backend.device)
    buffer = x.new_zeros(12, 10)
    compiled(change, backend)(x, index, buffer)
    assert_equal(buffer, torch.nn.functional.pad(scattered(x.T, index, x.T), (2, 0)))


OPERATORS = {
    "permute": lambda x, index, weights: (x, [1, 0]),
    "permute_into": lambda x, index, weights: (x.detach(), [1, 0], x.new_zeros(8, 6)),
    "gather_rows": lambda x, index, weights: (x, index),
    "scatter_add_rows": lambda x, index, weights: (x.new_zeros(4, 8), index, x.detach(), weights.detach()),
    "summed_rows": lambda x, index, weights: (x, index, 4),
    "weighted_gradients": lambda x, index, weights: (x.new_ones(4, 8), index, x.detach(), weights.detach()),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_the_operators_pass_opcheck(backend, name):
    x, weights = (small_integers(shape, FP32, device=backend.device).requires_grad_() for shape in [(6, 8), (6,)])
    torch.library.opcheck(getattr(torch.ops.cute_kernels, name), OPERATORS[name](x, indices(6, 4, x.device), weights))
