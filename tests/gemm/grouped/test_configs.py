"""Every configuration that can be chosen, and the scales of fp8 operands."""

from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from cute_kernels import GemmConfig, Tiling
from cute_kernels.gemm.grouped import choice
from cute_kernels.gemm.grouped.groups import table_bytes
from cute_kernels.gemm.grouped.timing_model import Workload
from cute_kernels.gemm.shared_memory import SHARED_BYTES, SharedMemory
from cute_kernels.testing import Layout, assert_equal, small_integers
from tests.gemm.grouped.support import ARCHS, ends, exact, rows, sums, with_scales
from tests.gemm.support import E4M3, E5M2

pytestmark = pytest.mark.backends(sm_count=2)
SIZES = [70, 0, 1, 200]


def shuffled(product):
    """The same product through an index, a few of whose entries are invalid."""
    count = product.a.shape[0]
    return replace(product, index=tuple(i * 7 % (count + 2) - 1 for i in range(count)))


MENUS = {
    "rows": (choice.ROWS, lambda sizes: rows(sizes, 1032, 328, spare=9, bias=True)),
    "gates": (choice.ROWS, lambda sizes: shuffled(rows(sizes, 1040, 328, spare=9, activation="swiglu"))),
    "fp8": (choice.PROMOTED_ROWS, lambda sizes: with_scales(rows(sizes, 1032, 656, spare=9))),
    "sums": (choice.SUMS, lambda sizes: sums(sizes, 520, 648, spare=9)),
}


@pytest.mark.backends(simulated=False)
@pytest.mark.parametrize(("menu", "tiling"), [(name, t) for name, (menu, _) in MENUS.items() for t in menu], ids=str)
def test_each_tiling_at_every_width(backend, menu, tiling):
    product = MENUS[menu][1]([*range(0, 530, 15), 3333])
    for multicast in ((1, 1), (2, 1), (1, 2)):
        product.check(backend.device, GemmConfig(tiling, multicast, band=2))


@pytest.mark.parametrize(
    "config",
    [
        GemmConfig(Tiling(128, 48, schedule="pingpong", swap=True), (1, 2), band=1),
        GemmConfig(Tiling(128, 48, schedule="pingpong", swap=True), (2, 1), band=2),
        GemmConfig(Tiling(64, 64, schedule="overlapped"), (2, 1), stages=2),
    ],
    ids=str,
)
def test_clusters_and_bands(backend, config):
    rows(SIZES, 136, 72, spare=3).check(backend.device, config)
    rows([0, 0], 136, 72, spare=300).check(backend.device, config)


@pytest.mark.backends("sm_100a", sm_count=2)
def test_pairs_of_blocks(backend):
    config = GemmConfig(Tiling(128, 128, schedule="tmem_pair"), (2, 1))
    rows(SIZES, 136, 72, spare=3).check(backend.device, config)
    sums([70, 0], 136, 72, spare=3).check(backend.device, config)


def test_gates_along_the_rows_of_a_tile(backend):
    product = shuffled(rows([20, 0, 45], 272, 72, spare=3, bias=True, activation="swiglu"))
    product.check(backend.device, GemmConfig(Tiling(256, 32, swap=True), (1, 2)))


@pytest.mark.backends(*ARCHS, sm_count=2)
@pytest.mark.parametrize("k", [384, 528])
def test_block_scales_in_either_layout(backend, k):
    product = with_scales(rows([5, 0, 9], 136, k, spare=2))
    product.check(backend.device)
    flipped = (Layout.dense(scale.shape, range(len(scale.shape))[::-1]) for scale in product.scales)
    replace(product, scales=tuple(flipped)).check(backend.device)


@pytest.mark.parametrize(("kind", "n"), [("block", 384), ("row", 144)])
def test_scales_follow_an_index_and_a_gate(backend, kind, n):
    product = with_scales(shuffled(rows([20, 0, 45], n, 144, spare=3, activation="swiglu")), kind)
    product.check(backend.device, GemmConfig(Tiling(64, 128)))


def test_mixed_types_with_a_scale_for_each_group(backend):
    a, b = small_integers((9, 32), E4M3, device=backend.device), small_integers((2, 32, 8), E5M2, device=backend.device)
    offsets, scales = ends([4, 5], backend.device), torch.tensor([0.5, 4], device=backend.device)
    options = {"scale_a": scales[0], "scale_b": scales[:, None, None]}
    assert_equal(ck.grouped_gemm(a, b, offsets, **options), exact(a, b, offsets, **options))


@pytest.mark.backends(gpu=False)
@pytest.mark.parametrize("count", [255, 256, 1024])
def test_the_table_of_many_groups_leaves_four_stages(backend, count):
    for along_k in (False, True):
        for config in choice.menu_for(Workload(count, 1, 1, 1, along_k=along_k), 132).entries:
            assert SharedMemory.of(config.tiling, 2, 1, 0, table_bytes(count)).stages_within(SHARED_BYTES) >= 4
