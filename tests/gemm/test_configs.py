"""Every tiling that the cost model can choose, and the choices that it makes."""

import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.gemm import cost, menus
from cute_kernels.gemm.plan import Planner
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.shared_memory import SHARED_BYTES
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.plans import fresh_view
from tests.gemm.support import BF16, FP32, plain

H100 = Device("sm_90a", 132)
EVERY_TILING = pytest.mark.parametrize("tiling", menus.TILINGS, ids=str)


def problem(m, n, k, out_dtype=BF16):
    return Problem(fresh_view((1, m, k), BF16), fresh_view((1, n, k), BF16), fresh_view((1, m, n), out_dtype))


def launches(problem, config=None):
    planner = Planner(H100, config, ())
    planner.add(problem)
    return planner.copies + planner.products


@EVERY_TILING
@pytest.mark.backends("sm_90a", sm_count=2)
def test_each_tiling_is_exact(backend, tiling):
    """More tiles than blocks, ragged in every direction, and more steps than stages."""
    rows, cols = (2, 1) if backend.simulated else (19, 8)
    sides = [rows * tiling.rows + 40, cols * tiling.cols + 8]
    product = plain(*(sides[::-1] if tiling.swap else sides), 3 * tiling.depth + 24)
    product.check(backend.device, ck.GemmConfig(tiling, (2, 1), stages=3))
    if not backend.simulated:
        product.check(backend.device, ck.GemmConfig(tiling, cluster_split=1 + tiling.sums_in_cluster, global_split=2))


@pytest.mark.parametrize(
    "config",
    [
        ck.GemmConfig(ck.Tiling(64, 32), global_split=3),
        ck.GemmConfig(ck.Tiling(64, 32, swap=True), cluster_split=2, global_split=2),
        ck.GemmConfig(ck.Tiling(64, 32, schedule="pingpong"), (1, 2), global_split=2),
        ck.GemmConfig(ck.Tiling(64, 32, schedule="overlapped"), global_split=5),
        ck.GemmConfig(ck.Tiling(64, 32, schedule="multistage"), global_split=3),
    ],
    ids=lambda config: config.tiling.schedule,
)
@pytest.mark.backends("sm_90a", sm_count=4)
def test_a_global_split_after_waves_of_whole_tiles(backend, config):
    plain(*((136, 88) if backend.simulated else (1096, 600)), 328).check(backend.device, config)


def test_a_global_split_keeps_parts_of_the_last_wave_alone():
    planner = Planner(H100, ck.GemmConfig(ck.Tiling(128, 128), global_split=4), ())
    planner.add(problem(128 * 27, 128 * 10, 4096))
    assert list(planner.buffers.values()) == [(27 * 10 - 2 * 132) * 4 * 128 * 128 * 4]


@EVERY_TILING
def test_each_tiling_compiles_to_tma_and_wgmma(tiling):
    (launch,) = launches(problem(512, 512, 512), ck.GemmConfig(tiling))
    ptx = launch.ptx("sm_90a")
    shapes = re.findall(r"wgmma\.mma_async\.sync\.aligned\.(\w+)\.f32\.bf16\.bf16", ptx)
    assert shapes == [f"m64n{tiling.cols}k16"] * (tiling.warpgroup_rows // 64 * tiling.depth // 16)
    for instruction in (".multicast::cluster", "tensor.3d.global.shared::cta", "stmatrix", "griddepcontrol.wait"):
        assert instruction in ptx
    assert ".local" not in ptx


@pytest.mark.parametrize(
    ("n", "k"), [(64, 16384), (512, 65536), (1000, 1000), (4096, 4096), (28672, 4096), (50257, 767)]
)
def test_one_layer_needs_at_most_twelve_kernels(n, k):
    sizes = {*range(1, 66), *(round(2 ** (i / 12)) for i in range(72, 157))}
    assert len({launch.program for m in sizes for launch in launches(problem(m, n, k))}) <= 12


@settings(deadline=None, derandomize=True, max_examples=200)
@given(sizes=st.tuples(*[st.floats(0, 18).map(lambda x: round(2**x))] * 3), out_dtype=st.sampled_from([BF16, FP32]))
def test_the_choice_fits_the_gpu_and_its_workspace_is_bounded(sizes, out_dtype):
    planner = Planner(H100, None, ())
    planner.add(problem(*sizes, out_dtype))
    assert planner.products[0].shared_bytes <= SHARED_BYTES
    assert math.prod(planner.products[0].cluster) <= 8
    padded_operands = 2 * (sizes[0] + sizes[1]) * (sizes[2] + 64) * (sizes[2] % 8 != 0)
    assert sum(planner.buffers.values()) <= padded_operands + 80 * 2**20


def test_choices_follow_the_shape():
    skinny, deep, large = (cost.choose(problem(*s), H100) for s in [(2, 5120, 5120), (96, 96, 10**6), (6144,) * 3])
    assert skinny.tiling.rows * skinny.tiling.cols <= 64 * 64
    assert deep.global_split > 1
    assert large.tiling.rows * large.tiling.cols >= 128 * 192
    assert math.prod(large.multicast) > 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ck.Tiling(100, 64), "rows is 100"),
        (lambda: ck.Tiling(64, 12), "cols is 12"),
        (lambda: ck.Tiling(64, 64, 32), "depth is 32"),
        (lambda: ck.Tiling(64, 64, schedule="fast"), "schedule is 'fast'"),
        (lambda: ck.Tiling(256, 256), "256 registers"),
        (lambda: ck.GemmConfig((128, 128)), r"tiling is \(128, 128\)"),
        (lambda: ck.GemmConfig(ck.Tiling(64, 64), (0, 1)), r"multicast is \(0, 1\)"),
        (lambda: ck.GemmConfig(ck.Tiling(64, 64), (2, 2), 4), "more than 8 blocks"),
        (lambda: ck.GemmConfig(ck.Tiling(128, 256), cluster_split=2), "cluster_split is 2"),
        (lambda: ck.GemmConfig(ck.Tiling(64, 64), stages=1), "stages is 1"),
        (lambda: launches(problem(64, 64, 512), ck.GemmConfig(ck.Tiling(128, 256, 256))), "do not fit"),
    ],
)
def test_a_bad_configuration_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_configuration_survives_its_trip_through_a_torch_operator():
    config = ck.GemmConfig(ck.Tiling(128, 64, 128, swap=True), (1, 2), 3, 4, 5, 6, 7, True)
    assert ck.GemmConfig.from_numbers(config.to_numbers()) == config
