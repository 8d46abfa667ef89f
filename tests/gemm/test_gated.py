"""The gated activations."""

from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm import shapes
from cute_kernels.gemm.plan import Planner
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.plans import fresh_view
from cute_kernels.testing import Guarded, Layout, activated_reference, assert_close, matmul_reference, small_integers
from tests.gemm.support import ARCHS, BF16, epilogue_paths, layer


def check(a, b, bias, name, config, *, residual=False):
    expected = activated_reference(matmul_reference(a, b).plus(bias), name)
    shape = tuple(expected.value.shape)
    added = small_integers(shape, BF16, device=a.device, seed=4) if residual else None
    out = Guarded(Layout.dense(shape, pitch=8), BF16, device=a.device)
    ck.gemm(a, b, bias=bias, activation=name, residual=added, out=out.tensor, config=config)
    assert_close(out.tensor, expected.plus(added))
    out.check()


@pytest.mark.backends(*ARCHS)
def test_every_path(backend):
    for k, config in epilogue_paths(backend):
        check(*layer(20, 70, k, backend.device), "swiglu", config, residual=True)


@pytest.mark.backends("sm_90a", sm_count=4)
@pytest.mark.parametrize(
    ("tiling", "multicast", "row_major", "name"),
    [
        (ck.Tiling(128, 160, schedule="pingpong"), (2, 1), False, "swiglu"),
        (ck.Tiling(128, 256, schedule="overlapped"), (1, 1), True, "swiglu"),
        (ck.Tiling(256, 192), (1, 2), True, "geglu"),
    ],
)
def test_the_fused_kernel_over_several_tiles(backend, tiling, multicast, row_major, name):
    m, n, k = (140, 560, 72) if backend.simulated else (2100, 4400, 328)
    a, b, bias = layer(m, n, k, backend.device)
    check(a, b.contiguous() if row_major else b, bias, name, ck.GemmConfig(tiling, multicast, prefetch=16384))


@pytest.mark.parametrize(("left", "right"), [((2, 9, 16), (2, 16, 6)), ((16,), (16, 2)), ((8, 16), (16, 0))])
def test_batches_vectors_and_halves_that_start_anywhere(backend, left, right):
    a, b = (small_integers(shape, BF16, device=backend.device, seed=i) / 4 for i, shape in enumerate((left, right)))
    check(a, b, None, "geglu", None)


def test_a_large_product_is_one_kernel():
    a, b, out = (fresh_view(shape, BF16) for shape in [(4000, 2048), (11008, 2048), (4000, 5504)])
    planner = Planner(Device("sm_90a", 132), None, ())
    planner.add(replace(next(shapes.problems(a, b.permute(1, 0), out, None)), activation="swiglu"))
    assert len(planner.products) == 1
    assert not planner.buffers


def test_what_cannot_be_gated_is_refused():
    a = torch.zeros(8, 8, dtype=BF16)
    with ck.simulate("sm_90a"):
        for b in (a[:, :7], a[0]):
            with pytest.raises(ValueError, match="an even number of columns"):
                ck.gemm(a, b, activation="swiglu")
        with pytest.raises(ValueError, match="activation is 'swiglu'"):
            ck.chained_gemm(a, a, a, "swiglu")
