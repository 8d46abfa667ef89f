"""float32, tf32, fp8 and 8-bit integer operands."""

import math

import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.gemm import architectures, menus
from cute_kernels.testing import (
    Layout,
    activated_reference,
    assert_close,
    assert_equal,
    float32_precision,
    matmul_reference,
    random_values,
)
from cute_kernels.testing import strategies as cks
from cute_kernels.testing.fixtures import fuzz
from tests.gemm.support import (
    BF16,
    E4M3,
    E5M2,
    FP32,
    INT8,
    UINT8,
    Product,
    epilogue_paths,
    launches,
    plain,
    products,
    views,
)

pytestmark = pytest.mark.backends("sm_90a", "sm_100a", "sm_89", sm_count=2)
INT32 = torch.int32

KINDS = {
    "float32": ("highest", {"dtype": FP32, "out_dtype": FP32, "bias": True}),
    "tf32": ("high", {"dtype": FP32, "out_dtype": FP32, "bias": False}),
    "fp8": ("highest", {"dtype": E4M3, "b_dtype": E5M2, "out_dtype": BF16, "bias": True}),
    "int8": ("highest", {"dtype": UINT8, "b_dtype": INT8, "out_dtype": INT32, "bias": False}),
}


def randoms(m, n, k, device, dtype=FP32, b_dtype=None):
    return random_values((m, k), dtype, device=device, seed=1), random_values((n, k), b_dtype or dtype, device=device).T


def relative_error(result, a, b):
    exact = a.double() @ b.double()
    return float((result.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("kind", KINDS)
@fuzz(simulated=2, gpu=120, data=st.data())
def test_any_shape_and_layout(backend, kind, data):
    (level, types), (largest, depth) = KINDS[kind], (150, 200) if backend.simulated else (700, 1100)
    with float32_precision(level):
        data.draw(products(largest=largest, depth=depth, batches=2, **types)).check(backend.device)


@pytest.mark.parametrize(
    ("kind", "tiling", "majors"),
    [
        ("float32", ck.Tiling(128, 24, 128, swap=True), "nn"),
        ("float32", ck.Tiling(128, 128), "nt"),
        ("tf32", ck.Tiling(256, 40, 128), "tn"),
        ("tf32", ck.Tiling(128, 64, schedule="pingpong"), "nt"),
        ("fp8", ck.Tiling(256, 128), "nt"),
        ("fp8", ck.Tiling(128, 40, 128, "overlapped", swap=True), "tn"),
        ("int8", ck.Tiling(64, 48, 128), "nt"),
    ],
    ids=str,
)
@pytest.mark.backends("sm_90a", sm_count=4)
@fuzz(simulated=2, gpu=40, data=st.data())
def test_any_launch(backend, kind, tiling, majors, data):
    (level, types), (largest, depth) = KINDS[kind], (300, 400) if backend.simulated else (3000, 1500)
    m, n, k = (data.draw(cks.sizes(minimum=2, maximum=top)) for top in (largest, largest, depth))
    config = data.draw(
        launches(tiling).filter(lambda config: config.cluster_split < 3 or tiling.rows * tiling.cols < 8192)
    )
    with float32_precision(level):
        plain(m, n, k, majors, pitch=16, **types).check(backend.device, config)


@pytest.mark.parametrize(
    ("kind", "tiling", "majors"),
    [
        *(("float32", tiling, majors) for tiling in menus.SPLIT for majors in ("nt", "tn")),
        *(("tf32", tiling, "tn") for tiling in menus.TRANSPOSING),
        *(("fp8", tiling, "tn") for tiling in menus.PROMOTED),
    ],
    ids=str,
)
@pytest.mark.backends("sm_90a", simulated=False)
def test_each_tiling_is_exact(backend, kind, tiling, majors):
    with float32_precision(KINDS[kind][0]):
        product = plain(19 * 128 + 40, 17 * 128 + 8, 1000, majors, pitch=16, **KINDS[kind][1])
        product.check(backend.device, ck.GemmConfig(tiling, (2, 1)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.backends("sm_89", simulated=False)
@fuzz(gpu=30, data=st.data())
def test_with_mma_sync(backend, kind, data):
    config = ck.GemmConfig(ck.Tiling(128, 64, schedule="multistage"))
    with float32_precision(KINDS[kind][0]):
        data.draw(products(largest=400, depth=700, majors="nnn", **KINDS[kind][1])).check(backend.device, config)


@pytest.mark.backends("sm_80", sm_count=2)
@fuzz(simulated=25, gpu=200, data=st.data())
def test_float32_matrix_times_vector(backend, data):
    top = 600 if backend.simulated else 5000
    rows, k = (data.draw(cks.sizes(maximum=top) | st.integers(1, top // 4).map(lambda n: 4 * n)) for _ in range(2))
    (m, n), batch = data.draw(st.sampled_from([(rows, 1), (1, rows)])), data.draw(st.sampled_from([(), (3,)]))
    layouts = [data.draw(views(shape)) for shape in ((*batch, m, k), (*batch, k, n))]
    out = data.draw(views((*batch, m, n), writable=True))
    Product(*layouts, out, Layout.dense((n,)), FP32, FP32, FP32).check(backend.device)


@pytest.mark.parametrize("majors", ["nn", "nt"])
@pytest.mark.parametrize("sizes", [(1200, 4), (8, 1200), (132, 260)], ids=str)
@pytest.mark.backends("sm_80", sm_count=2)
def test_float32_vector_accumulates_after_its_activation(backend, sizes, majors):
    x, weight = randoms(1, *sizes, backend.device)
    weight, out = weight.contiguous() if majors == "nn" else weight, torch.ones(1, sizes[0], device=backend.device)
    expected = activated_reference(matmul_reference(x, weight), "silu").plus(out)
    assert_close(ck.gemm(x, weight, activation="silu", residual=out, out=out), expected)


def test_integer_sums_are_exact_beyond_float32(backend):
    """Every way to the output keeps all 32 bits."""
    a, b = randoms(20, 24, 1200, backend.device, INT8, UINT8)
    a, b = a | 96, b | 224
    a[::2] &= 127
    assert matmul_reference(a, b).value.max() > 2**24
    for k, config in epilogue_paths(backend):
        k = 1200 if k else 0
        assert_equal(ck.gemm(a[:, :k], b[:k], config=config), matmul_reference(a[:, :k], b[:k]))


@pytest.mark.backends("sm_103a", gpu=False)
def test_integers_use_mma_sync_where_tensor_memory_lacks_them(backend):
    a, b = randoms(20, 24, 77, "cpu", INT8)
    assert_equal(ck.gemm(a, b), matmul_reference(a, b))
    with pytest.raises(ValueError, match=r"'tmem', which sm_103a cannot run on torch\.int8"):
        ck.gemm(a, b, config=ck.GemmConfig(ck.Tiling(128, 32, schedule="tmem")))


@pytest.mark.parametrize("dtype", [FP32, E4M3, INT8], ids=str)
@pytest.mark.backends("sm_90a")
def test_epilogues(backend, dtype):
    a, b = randoms(130, 64, 72, backend.device, dtype)
    bias, residual = (random_values(shape, FP32, device=backend.device, seed=3) for shape in ((64,), (130, 32)))
    result = ck.gemm(a, b, bias=bias, activation="swiglu", residual=residual, out_dtype=FP32)
    assert_close(result, activated_reference(matmul_reference(a, b).plus(bias).times(1), "swiglu").plus(residual))


def test_float32_follows_torchs_precision(backend):
    a, b = randoms(40, 24, 512, backend.device)
    assert relative_error(ck.gemm(a, b), a, b) < 2 * relative_error(a @ b, a, b)
    with float32_precision("high"):
        assert 1e-4 < relative_error(ck.gemm(a, b), a, b) < 3.5e-4
    assert relative_error(ck.gemm(a, b), a, b) < 1e-6


@pytest.mark.parametrize(
    "shape", [(1, 4096, 4096), (64, 64, 64), (16, 512, 65536), (2048, 2048, 32), (4096,) * 3], ids=str
)
@pytest.mark.backends("sm_90a", simulated=False)
def test_float32_is_within_twice_cublas_error(backend, shape):
    a, b = randoms(*shape, backend.device)
    for left, right in ((a, b), (a.abs(), b.abs())):
        assert relative_error(ck.gemm(left, right), left, right) < 2 * relative_error(left @ right, left, right)


@pytest.mark.parametrize("transpose", [False, True])
def test_tf32_rounds_to_nearest(backend, transpose):
    """Cutting these values short would give 1, and no tie tells the kinds of rounding apart."""
    a = torch.full((64, 64), 1 + 3 * 2**-12, device=backend.device)
    a, eye = a.T if transpose else a, torch.eye(64, device=backend.device)
    with float32_precision("high"):
        assert_equal(ck.gemm(a, eye.T), torch.full_like(a, 1 + 2**-10))
        assert_equal(ck.gemm(eye, a), torch.full_like(a, 1 + 2**-10))


def test_float32_has_inf_and_nan_where_torch_has(backend):
    a, b = randoms(16, 16, 40, backend.device)
    largest = torch.finfo(FP32).max
    a[0, 0], a[1, 1], a[2, 2], a[3, 3], a[4, 4], a[4, 5] = math.inf, -math.inf, math.nan, largest, math.inf, math.inf
    b[0, :3], b[3], b[6, 7], b[1, 8] = torch.tensor([0, 1, 1e30]), b[3] / 8, math.inf, math.inf
    b[7, 9], a[:, 7] = -largest, a[:, 7] / 8
    assert_close(ck.gemm(a, b), matmul_reference(a, b))


def test_fp8_sums_are_accurate_over_a_long_k(backend):
    k = 2048 if backend.simulated else 65536
    a, b = (x.abs().to(E4M3) for x in randoms(16, 16, k, backend.device))
    config = ck.GemmConfig(ck.Tiling(128, 16, schedule=architectures.schedules(backend.arch)[0]))
    assert_close(ck.gemm(a, b, out_dtype=FP32, config=config), matmul_reference(a, b))


@pytest.mark.backends("sm_90a")
def test_float32_has_a_backward_pass(backend):
    a, b = (x.requires_grad_() for x in randoms(24, 16, 40, backend.device))
    gradient = random_values((24, 16), FP32, device=backend.device, seed=5)
    ck.gemm(a, b).backward(gradient)
    assert_close(a.grad, matmul_reference(gradient, b.detach().T))
    assert_close(b.grad, matmul_reference(a.detach().T, gradient))


@pytest.mark.backends("sm_80", gpu=False)
def test_what_a_type_cannot_do_is_refused(backend):
    floats, fp8, integers = (torch.ones(16, 16).to(dtype) for dtype in (FP32, E4M3, INT8))
    with pytest.raises(ValueError, match=r"a has dtype torch\.float8_e4m3fn, which sm_80 cannot multiply"):
        ck.gemm(fp8, fp8)
    with pytest.raises(TypeError, match=r"b has dtype torch\.int8; convert it to torch\.float8_e4m3fn or"):
        ck.gemm(fp8, integers)
    with pytest.raises(ValueError, match=r"bias is given and the result is torch\.int32"):
        ck.gemm(integers, integers, bias=floats[0])
    with pytest.raises(TypeError, match=r"out_dtype is torch\.int32"):
        ck.gemm(floats, floats, out_dtype=INT32)
    with pytest.raises(ValueError, match=f"a and b have a K of {2**30}; .* at most {2**29}"):
        ck.gemm(floats[:2, :1].expand(2, 2**30), floats[:1, :2].expand(2**30, 2))
    with pytest.raises(RuntimeError, match="no backward pass"):
        ck.gemm(integers, integers, bias=floats[0].requires_grad_(), out_dtype=FP32)
