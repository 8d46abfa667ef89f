"""Hypothesis draws shapes, layouts and offsets; the cost model or a drawn launch picks the rest."""

import pytest
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.testing import assert_close, matmul_reference, random_values
from cute_kernels.testing import strategies as cks
from cute_kernels.testing.fixtures import fuzz
from tests.gemm.support import ARCHS, BF16, FP16, FP32, launches, plain, products

pytestmark = pytest.mark.backends(*ARCHS, sm_count=4)


# Each case fixes most of what selects the compiled code, so that its examples share a few kernels.
KINDS = [
    {"majors": majors, "dtype": dtype, "out_dtype": out_dtype, "bias": bias}
    for majors, dtype, out_dtype, bias in [
        ("ntn", BF16, BF16, False),
        ("nnn", FP16, FP16, True),
        ("tnt", BF16, FP32, True),
        ("ttn", FP16, BF16, False),
        ("nnt", BF16, BF16, True),
        ("tnn", BF16, FP32, False),
    ]
]


def kind_name(kind):
    return "-".join(str(value).removeprefix("torch.") for value in kind.values())


@pytest.mark.parametrize("kind", KINDS, ids=kind_name)
@fuzz(simulated=5, gpu=150, data=st.data())
def test_any_shape_and_layout(backend, kind, data):
    largest, depth = (200, 300) if backend.simulated else (700, 1100)
    data.draw(products(largest=largest, depth=depth, **kind)).check(backend.device)


@pytest.mark.parametrize("kind", KINDS[:2], ids=kind_name)
@fuzz(simulated=4, gpu=60, data=st.data())
def test_many_batch_dimensions(backend, kind, data):
    data.draw(products(largest=20, depth=70, batches=5, **kind)).check(backend.device)


@fuzz(simulated=4, gpu=20, data=st.data())
def test_any_order_of_dimensions(backend, data):
    product = data.draw(products(largest=140, depth=140, dtype=BF16, out_dtype=BF16, bias=False, batches=2))
    product.check(backend.device)


@pytest.mark.parametrize("kind", KINDS[:4], ids=kind_name)
@pytest.mark.backends("sm_80", simulated=False)
@fuzz(gpu=100, data=st.data())
def test_any_shape_and_layout_with_mma_sync(backend, kind, data):
    product = data.draw(products(largest=700, depth=1100, **kind))
    product.check(backend.device, ck.GemmConfig(ck.Tiling(128, 64, schedule="multistage")))


def name_of(value):
    return f"{value.rows}x{value.cols}-{value.schedule}" if isinstance(value, ck.Tiling) else str(value)


@pytest.mark.parametrize(
    ("tiling", "majors", "out_dtype"),
    [
        (ck.Tiling(64, 8, 256, swap=True), "ntn", BF16),
        (ck.Tiling(64, 24, 128), "nnt", FP32),
        (ck.Tiling(64, 120), "ttn", BF16),
        (ck.Tiling(128, 64, 128, swap=True), "tnn", FP32),
        (ck.Tiling(128, 128), "ntn", BF16),
        (ck.Tiling(192, 136), "ntt", BF16),
        (ck.Tiling(256, 160), "tnn", FP16),
        (ck.Tiling(128, 256, schedule="overlapped"), "nnn", BF16),
        (ck.Tiling(256, 88, schedule="overlapped", swap=True), "ntn", FP16),
        (ck.Tiling(128, 160, schedule="overlapped"), "ntn", FP32),
        (ck.Tiling(128, 208, schedule="pingpong"), "ntn", BF16),
        (ck.Tiling(64, 96, schedule="pingpong", swap=True), "tnt", FP32),
    ],
    ids=name_of,
)
@pytest.mark.backends("sm_90a", sm_count=4)
@fuzz(simulated=5, gpu=80, data=st.data())
def test_any_launch_of_a_tiling(backend, tiling, majors, out_dtype, data):
    check_any_launch(backend, tiling, majors, out_dtype, data)


@pytest.mark.parametrize(
    ("tiling", "majors", "out_dtype"),
    [
        (ck.Tiling(64, 16, 32, "multistage", swap=True), "tnn", BF16),
        (ck.Tiling(128, 32, 128, "multistage"), "nnt", FP32),
        (ck.Tiling(192, 128, 32, "multistage"), "ttt", FP16),
        (ck.Tiling(128, 256, 32, "multistage"), "nnn", FP32),
        (ck.Tiling(256, 128, 32, "multistage"), "ntn", BF16),
    ],
    ids=name_of,
)
@pytest.mark.backends("sm_80", sm_count=2)
@fuzz(simulated=4, gpu=60, data=st.data())
def test_any_launch_with_mma_sync(backend, tiling, majors, out_dtype, data):
    check_any_launch(backend, tiling, majors, out_dtype, data)


@pytest.mark.parametrize(
    ("tiling", "majors", "out_dtype"),
    [
        (ck.Tiling(128, 16, 256, "tmem", swap=True), "tnn", BF16),
        (ck.Tiling(128, 80, 128, "tmem"), "nnt", FP32),
        (ck.Tiling(128, 256, 64, "tmem"), "ttn", FP16),
        (ck.Tiling(128, 32, 128, "tmem_pair", swap=True), "ntn", FP32),
        (ck.Tiling(128, 160, 64, "tmem_pair"), "tnt", BF16),
        (ck.Tiling(128, 256, 64, "tmem_pair"), "ntn", BF16),
    ],
    ids=name_of,
)
@pytest.mark.backends("sm_100a", sm_count=4)
@fuzz(simulated=5, gpu=80, data=st.data())
def test_any_launch_with_tensor_memory(backend, tiling, majors, out_dtype, data):
    check_any_launch(backend, tiling, majors, out_dtype, data)


def check_any_launch(backend, tiling, majors, out_dtype, data):
    largest, depth = (600, 400) if backend.simulated else (3000, 1500)
    m, n, k = (data.draw(cks.sizes(maximum=top)) for top in (largest, largest, depth))
    plain(m, n, k, majors, bias=True, out_dtype=out_dtype).check(backend.device, data.draw(launches(tiling)))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@fuzz(simulated=3, gpu=40, shape=cks.shapes(3, maximum=300), seed=cks.seeds())
def test_random_values_are_within_the_error_bound(backend, dtype, shape, seed):
    m, n, k = shape
    a, b, bias = (
        random_values(size, kind, device=backend.device, seed=seed + i)
        for i, (size, kind) in enumerate([((m, 4 * k), dtype), ((4 * k, n), dtype), ((n,), FP32)])
    )
    assert_close(ck.gemm(a, b, bias=bias), matmul_reference(a, b).plus(bias))
