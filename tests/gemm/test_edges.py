"""Views, empty work, overlaps, huge offsets and bad arguments."""

from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm import architectures
from cute_kernels.testing import Layout, assert_equal, matmul_reference, small_integers
from tests.gemm.support import ARCHS, BF16, FP16, FP32, Product, needs_gpu, operands, plain

pytestmark = pytest.mark.backends(*ARCHS, sm_count=2)

CASES = {
    "rows that end inside 16 bytes": replace(plain(70, 470, 64), out=Layout((70, 470), (512, 1))),
    "columns that end inside 16 bytes": plain(70, 64, 64, "ntt"),
    "odd pitches": plain(131, 77, 99, "nn", pitch=1, bias=True),
    "offsets of one element": Product(
        Layout((40, 64), (64, 1), 1), Layout((64, 48), (48, 1), 1), Layout((40, 48), (48, 1), 1)
    ),
    "expanded": Product(Layout((40, 64), (0, 1)), Layout((64, 48), (0, 1)), bias=Layout((48,), (0,))),
    "every second column": Product(Layout((40, 64), (128, 2)), Layout((64, 48), (96, 2)), Layout((40, 48), (96, 2))),
    "sizes of 1 with any stride": Product(
        Layout((1, 1, 64), (7, 3, 1)), Layout((64, 1), (1, 5)), Layout((1, 1, 1), (9, 9, 9))
    ),
    "overlapping windows": Product(Layout((40, 64), (8, 1)), Layout((64, 48), (8, 1))),
    "two vectors": Product(Layout.dense((100,)), Layout.dense((100,)), bias=Layout.dense((1,))),
    "a batch folded into rows": Product(Layout.dense((3, 5, 7, 64)), Layout.dense((64, 48))),
    "five batch dimensions": Product(Layout.dense((2, 1, 2, 1, 2, 5, 8)), Layout.dense((2, 1, 2, 2, 8, 8))),
    "K of 0": plain(70, 90, 0),
    "K of 0 with a bias": plain(70, 90, 0, bias=True, out_dtype=FP32),
    "K of 8": plain(130, 264, 8),
    "K of 64": plain(130, 264, 64),
    "M of 0": plain(0, 16, 16),
    "N of 0": plain(16, 0, 16, bias=True),
    "a batch of 0": Product(Layout.dense((0, 4, 8)), Layout.dense((8, 8))),
    "a float32 bias": plain(130, 72, 64, bias=True, dtype=FP16, out_dtype=FP16, bias_dtype=FP32),
}


@pytest.mark.parametrize("name", CASES)
def test_awkward_tensors(backend, name):
    CASES[name].check(backend.device)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.backends("sm_80", simulated=False)
def test_awkward_tensors_with_mma_sync(backend, name):
    CASES[name].check(backend.device, ck.GemmConfig(ck.Tiling(128, 64, schedule="multistage")))


@pytest.mark.parametrize("k", [8, 64])
def test_fewer_steps_than_stages_or_splits(backend, k):
    for schedule in architectures.schedules(backend.arch):
        multicast = (1, 1) if schedule == "multistage" else (2, 1)
        config = ck.GemmConfig(ck.Tiling(128, 128, schedule=schedule), multicast, global_split=3, stages=4)
        plain(*((520, 136) if backend.simulated else (5200, 1360)), k).check(backend.device, config)


@pytest.mark.parametrize("victim", ["a", "b", "both"])
def test_out_may_be_an_operand(backend, victim):
    size = 192 if backend.simulated else 2048
    a, b = (small_integers((size, size), BF16, device=backend.device, seed=seed) for seed in (1, 2))
    b = a if victim == "both" else b
    expected = matmul_reference(a, b)
    assert_equal(ck.gemm(a, b, out=b if victim == "b" else a), expected)


def test_out_may_interleave_with_an_operand(backend):
    buffer, (_, b) = small_integers((100, 128), BF16, device=backend.device), operands(1, 64, 64, backend.device)
    before = buffer[:, :64].clone()
    ck.gemm(buffer[:, :64], b, out=buffer[:, 64:])
    assert_equal(buffer, torch.cat([before.double(), matmul_reference(before, b).value], 1))


def test_a_plan_made_for_one_tensor_twice_serves_two_tensors(backend):
    a, b = (small_integers((72, 72), BF16, device=backend.device, seed=seed) for seed in (1, 2))
    for left, right in [(a, a), (a, b), (b, a)]:
        assert_equal(ck.gemm(left, right), matmul_reference(left, right))


def test_nan_and_infinity_stay_in_their_rows_and_columns(backend):
    a, b = operands(70, 72, 100, backend.device)
    a[3, 99], a[69, 0], b[5, 71] = torch.nan, torch.inf, -torch.inf
    assert_equal(ck.gemm(a, b), matmul_reference(a, b))


def test_writing_out_is_visible_to_autograd(backend):
    a, b = operands(8, 8, 8, backend.device)
    out, weight = torch.zeros_like(a), torch.ones_like(a, requires_grad=True)
    loss = (out * weight).sum()
    ck.gemm(a, b, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("pitch", [pytest.param(pitch, marks=needs_gpu) for pitch in (512, 513)])
def test_offsets_beyond_32_bits(pitch):
    """With a pitch of 513, the operand is repacked and the output is stored element by element."""
    a = torch.zeros(4194306, pitch, dtype=BF16, device="cuda")
    a[-300:] = small_integers((300, pitch), BF16, device="cuda")
    b = small_integers((pitch, pitch), BF16, device="cuda", seed=1)
    out = ck.gemm(a, b)
    assert_equal(out[-300:], matmul_reference(a[-300:], b))
    assert not out[:-300].any()


def zeros(*shape, dtype=BF16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": [[1.0]]}, TypeError, "a is a list; pass a torch.Tensor"),
        ({"a": zeros(4, 8, dtype=torch.float64)}, TypeError, "a has dtype torch.float64; convert it to"),
        ({"b": zeros(8, 6, dtype=FP16)}, TypeError, "b has dtype torch.float16; convert it to torch.bfloat16"),
        ({"b": zeros(8, 6).to_sparse()}, TypeError, "b is a nested or torch.sparse_coo tensor"),
        ({"b": zeros(8, 6)._neg_view()}, ValueError, r"pass b.resolve_neg\(\)"),
        ({"a": zeros()}, ValueError, "a has no dimensions"),
        ({"b": zeros(7, 6)}, ValueError, r"a has shape \(4, 8\) and b \(7, 6\)"),
        ({"a": zeros(2, 4, 8), "b": zeros(3, 8, 6)}, ValueError, "each batch size must be equal in both, or 1"),
        ({"a": zeros(1, 8).expand(2**31, 8)}, ValueError, "keep every size within"),
        ({"b": zeros(8, 6, device="meta")}, ValueError, "b is on meta but a is on cpu"),
        ({"bias": zeros(4)}, ValueError, r"bias has shape \(4,\); pass a vector of 6"),
        ({"bias": 1.0}, TypeError, "bias is a float"),
        ({"out": zeros(6, 4)}, ValueError, r"out has shape \(6, 4\); pass a tensor of the result's shape, \(4, 6\)"),
        ({"out": zeros(6).expand(4, 6)}, ValueError, "its elements may share memory"),
        ({"out": zeros(4, 6), "out_dtype": FP32}, TypeError, "out has dtype torch.bfloat16"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype is torch.int32"),
        ({"config": [128, 128]}, TypeError, r"config is \[128, 128\]"),
        ({"b": zeros(8, 6, requires_grad=True), "out": zeros(4, 6)}, RuntimeError, "b requires a gradient"),
        ({"out": zeros(4, 6, requires_grad=True)}, RuntimeError, "out requires a gradient"),
    ],
)
def test_bad_arguments_are_refused_before_launch(changes, error, message):
    with ck.simulate("sm_90a") as simulation, pytest.raises(error, match=message):
        ck.gemm(**{"a": zeros(4, 8), "b": zeros(8, 6), **changes})
    assert not simulation.launches


def test_a_bias_inside_out_is_refused():
    out = zeros(4, 6)
    with ck.simulate("sm_90a"), pytest.raises(ValueError, match=r"pass bias.clone\(\)"):
        ck.gemm(zeros(4, 8), zeros(8, 6), bias=out[3], out=out)


def test_a_parameter_needs_no_gradient_under_no_grad():
    a, b = operands(4, 8, 8, "cpu")
    with ck.simulate("sm_90a"), torch.no_grad():
        assert_equal(ck.gemm(a, torch.nn.Parameter(b)), matmul_reference(a, b))


def test_the_cpu_is_no_fallback_even_after_a_simulation():
    a, b = operands(4, 8, 8, "cpu")
    with ck.simulate("sm_90a"):
        ck.gemm(a, b)
    with pytest.raises(ValueError, match="a is on cpu; move it to a CUDA device"):
        ck.gemm(a, b)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_function_transforms_are_refused_by_name(transform):
    x = torch.ones(8, 8, dtype=BF16)
    with ck.simulate("sm_90a"), pytest.raises(TypeError, match=r"a comes from torch\.vmap or torch\.func"):
        transform(lambda a: ck.gemm(a, x).sum())(x)


def test_the_simulator_ignores_the_default_device():
    x = torch.ones(8, 8, dtype=BF16)
    with ck.simulate("sm_90a"), torch.device("meta"):
        result = ck.gemm(x, x)
    assert_equal(result, 8 * x)
