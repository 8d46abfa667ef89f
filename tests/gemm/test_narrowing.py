"""Tiles that use fewer columns than their tiling has."""

from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.testing import assert_equal, small_integers
from cute_kernels.testing import strategies as cks
from cute_kernels.testing.fixtures import fuzz
from tests.gemm.support import BF16, FP32, launches, plain

pytestmark = pytest.mark.backends("sm_90a", sm_count=4)
NARROW = ck.GemmConfig(ck.Tiling(64, 96, swap=True), width=72)


@pytest.mark.parametrize(
    ("tiling", "majors", "out_dtype"),
    [
        (ck.Tiling(128, 256, schedule="overlapped", swap=True), "ntn", BF16),
        (ck.Tiling(128, 208, schedule="pingpong", swap=True), "nnn", BF16),
        (ck.Tiling(256, 160, swap=True), "ntn", FP32),
        (ck.Tiling(64, 96, 128), "ntt", BF16),
        (ck.Tiling(64, 96, swap=True), "ttn", BF16),
        (ck.Tiling(64, 96), "ntn", BF16),
    ],
    ids=["overlapped", "pingpong", "float32 out", "column-major out", "no K-major a", "no outer side"],
)
@fuzz(simulated=5, gpu=60, data=st.data())
def test_any_width(backend, tiling, majors, out_dtype, data):
    largest, depth = (600, 300) if backend.simulated else (3000, 1500)
    m, n, k = (data.draw(cks.sizes(maximum=top)) for top in (largest, largest // 8, depth))
    config = replace(data.draw(launches(tiling)), cluster_split=1, width=data.draw(st.sampled_from(tiling.widths)))
    sizes = (m, 8 * n) if tiling.swap else (8 * n, m)
    plain(*sizes, k, majors, bias=True, out_dtype=out_dtype).check(backend.device, config)


def operands(backend, dtype=BF16):
    a, b, c = (small_integers(shape, dtype, device=backend.device) for shape in [(2, 200, 80), (72, 80), (2, 200, 72)])
    return a, b.T, c


@pytest.mark.parametrize("parts", [1, 2])
def test_a_batch_accumulates_into_its_output(backend, parts):
    a, b, out = operands(backend)
    expected = (a.float() @ b.float() + out).to(BF16)
    assert_equal(ck.gemm(a, b, residual=out, out=out, config=replace(NARROW, global_split=parts)), expected)


def test_the_sums_kept_for_a_gradient_are_the_tile_s_own(backend):
    a, b, gradient = operands(backend)
    results = [
        torch.autograd.grad(ck.gemm(a.requires_grad_(), b, activation="silu", config=config), a, gradient)[0]
        for config in (NARROW, replace(NARROW, width=None))
    ]
    assert_equal(*results)


def test_integers(backend):
    a, b, _ = operands(backend, torch.int8)
    assert_equal(ck.gemm(a, b, config=NARROW), (a.double() @ b.double()).int())


def test_the_widths_share_a_kernel():
    a, b = torch.ones(200, 80, dtype=BF16), torch.ones(80, 72, dtype=BF16)
    configs = [replace(NARROW, width=width) for width in (64, 96, None)]
    narrow, wide, fixed = (ck.listings(ck.gemm, a, b, config=config, arch="sm_90a")[0].ptx for config in configs)
    assert narrow == wide != fixed


def test_a_width_is_checked_and_survives_a_torch_operator():
    with pytest.raises(ValueError, match=r"width is 32.*\[None, 40, 48, 56, 64, 72, 80, 88, 96\]"):
        replace(NARROW, width=32)
    assert ck.GemmConfig.from_numbers(NARROW.to_numbers()) == NARROW
