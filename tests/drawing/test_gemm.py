"""The picture of a GEMM configuration agrees with what is launched."""

import pytest
import torch

from cute_kernels import GemmConfig, Tiling, gemm
from cute_kernels.drawing.gemm import draw
from cute_kernels.gemm import preview
from cute_kernels.gemm.plan import Planner
from cute_kernels.listing import listings
from cute_kernels.runtime.device import Device
from tests.drawing.support import is_whole, pixels, words


@pytest.mark.parametrize(
    ("arch", "config", "expected"),
    [
        ("sm_90a", GemmConfig(Tiling(128, 256, schedule="overlapped"), (2, 4)), "load of a is multicast to 4 blocks"),
        ("sm_90a", GemmConfig(Tiling(64, 8, 256, swap=True), cluster_split=2), "partial sums"),
        ("sm_90a", GemmConfig(Tiling(128, 256, 32, "multistage"), global_split=3), "a second kernel"),
        ("sm_100a", GemmConfig(Tiling(128, 256, schedule="tmem_pair"), (2, 1), stages=3), "3 stages"),
    ],
)
def test_a_configuration_shows_the_shared_memory_of_its_launch(arch, config, expected):
    planner, picture = Planner(Device(arch, 132), config, []), draw(config, (1000, 3000, 2048), 132)
    planner.add(preview._problem(1000, 3000, 2048))
    assert f"shared memory: {planner.products[0].shared_bytes / 1024:.0f} of 227 KiB" in words(picture)
    assert expected in words(picture)
    assert is_whole(pixels(picture))


def test_tiles_go_down_each_band_and_every_other_band_runs_backwards():
    scheduler = preview.scheduler_of(GemmConfig(Tiling(64, 8), band=2), (192, 16, 64), 132)
    assert preview.unit_corners(scheduler, 6) == [[0, 0], [64, 0], [0, 8], [64, 8], [128, 8], [128, 0]]


def test_the_previewed_configuration_is_the_one_that_gemm_chooses():
    x, weight = torch.empty(16, 4096).bfloat16(), torch.empty(4096, 4096).bfloat16()
    chosen, forced = (listings(gemm, x, weight.T, config=c) for c in (None, preview.gemm_config(16, 4096, 4096)))
    assert chosen == forced != []
    with pytest.raises(ValueError, match="three positive ints"):
        preview.gemm_config(0, 8, 8)
