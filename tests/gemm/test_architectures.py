"""Which kernel each GPU gets, and every tiling that the rules for Blackwell and for mma.sync can choose."""

import math
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.gemm import architectures, rules, shapes
from cute_kernels.gemm.chained.plan import plan
from cute_kernels.gemm.plan import Planner
from cute_kernels.gemm.problem import transposed
from cute_kernels.runtime.device import Device, device_of
from cute_kernels.runtime.plans import fresh_view
from tests.gemm.support import ARCHS, BF16, FP32, needs_gpu, operands, plain

TARGETS = ("sm_80", "sm_86", "sm_89", "sm_120a", "sm_100a", "sm_103a")


def menu(*archs):
    """Every (target, tiling) that the rules can choose, apart from `swap`, which selects no code."""
    return [
        pytest.param(arch, tiling, id=f"{arch}-{tiling.rows}x{tiling.cols}x{tiling.depth}-{tiling.schedule}")
        for arch in archs
        for tiling in tilings_of(arch)
    ]


def tilings_of(arch):
    return rules.TENSOR_MEMORY if arch in architectures.BLACKWELL else rules.multistage_tilings(Device(arch, 1))


def config_of(tiling, **options):
    return ck.GemmConfig(tiling, (tiling.cta_group, 1), **options)


def problem(m, n, k, majors="nt", out_dtype=BF16):
    a, b = (
        fresh_view(shape, BF16) if major == "n" else transposed(fresh_view(shape[::-1], BF16))
        for shape, major in zip([(m, k), (k, n)], majors, strict=True)
    )
    return next(shapes.problems(a, b, fresh_view((m, n), out_dtype), None))


def launches(problem, device, config=None):
    planner = Planner(device, config, ())
    planner.add(problem)
    return planner.products


@pytest.mark.parametrize(("arch", "tiling"), menu("sm_80", "sm_100a") + menu("sm_86")[2:])
def test_each_tiling_is_exact_in_any_order_of_warps(arch, tiling):
    """More tiles than blocks, ragged in every direction, and more steps than stages."""
    product = plain(2 * tiling.rows * tiling.cta_group + 40, tiling.cols + 8, 3 * tiling.depth + 24)
    for seed, options in enumerate([{}, {"stages": 2}, {"global_split": 2}], start=1):
        with ck.simulate(arch, sm_count=2, seed=seed):
            product.check("cpu", config_of(tiling, **options))


@pytest.mark.parametrize("index", [pytest.param(i, marks=needs_gpu) for i in range(len(rules.MULTISTAGE))])
def test_each_mma_sync_tiling_is_exact_on_the_gpu(index):
    for depth, splits in [(32, 1), (64, 1), (64, 2)]:
        tiling = replace(rules.MULTISTAGE[index], depth=depth)
        if depth == 32 or tiling in rules.multistage_tilings(device_of(a=torch.empty(0, device="cuda"))):
            plain(19 * tiling.rows + 40, 8 * tiling.cols + 8, 472).check("cuda", config_of(tiling, global_split=splits))


@pytest.fixture
def opcodes():
    """The opcodes of a launch's machine code, once it is known to spill nothing."""

    def read(launch, arch):
        found = " ".join(launch.listing(arch).opcodes)
        assert not re.search(r"\b(STL|LDL)", found)
        return found

    return read


@pytest.mark.parametrize(("arch", "tiling"), menu(*TARGETS))
def test_each_tiling_assembles_to_its_mma_without_spills(opcodes, arch, tiling):
    (launch,) = launches(problem(512, 512, 512, "nn"), Device(arch, 100), config_of(tiling))
    found = opcodes(launch, arch)
    wanted = {
        "multistage": ["HMMA.16816.F32.BF16", "LDGSTS", "LDSM.16.M88", "LDSM.16.MT88"],
        "tmem": ["UTCHMMA", "UTMALDG", "LDTM", "UTMASTG"],
        "tmem_pair": ["UTCHMMA.2CTA", "UTMALDG.3D.MULTICAST.2CTA", "UTCBAR.2CTA.MULTICAST", "LDTM"],
    }
    assert [opcode for opcode in wanted[tiling.schedule] if opcode not in found] == [], found
    assert launch.shared_bytes <= Device(arch, 1).shared_bytes


@pytest.mark.parametrize(
    ("arch", "wanted"), [("sm_90a", "HGMMA.64x64x16"), ("sm_100a", "STTM"), ("sm_103a", "UTCHMMA")]
)
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_the_widest_chain_assembles_without_spills(opcodes, arch, wanted, activation):
    views = (fresh_view(shape, BF16) for shape in [(512, 128), (128, 256), (256, 128), (512, 128)])
    (launch,) = plan(*views, activation, Device(arch, 100)).products
    assert wanted in opcodes(launch, arch)


@settings(deadline=None, derandomize=True, max_examples=200)
@given(
    arch=st.sampled_from(TARGETS),
    sizes=st.tuples(*[st.floats(0, 18).map(lambda x: round(2**x))] * 3),
    out_dtype=st.sampled_from([BF16, FP32]),
)
def test_the_choice_is_on_the_menu_and_fits_the_gpu(arch, sizes, out_dtype):
    device, product = Device(arch, 148), problem(*sizes, out_dtype=out_dtype)
    config = architectures.choose(product, device)
    assert replace(config.tiling, swap=False) in tilings_of(arch)
    launch, *summing = launches(product, device)
    assert launch.shared_bytes <= device.shared_bytes
    assert not summing or math.prod(launch.grid) <= 2 * device.sm_count


def test_choices_follow_the_shape():
    sizes = [(2, 5120, 5120), (96, 96, 10**6), (8192,) * 3]
    for arch in ("sm_80", "sm_100a"):
        skinny, deep, large = (architectures.choose(problem(*size), Device(arch, 148)) for size in sizes)
        assert (skinny.tiling.swap, skinny.tiling.cols) == (True, 16)
        assert deep.global_split > 1
        assert large.tiling == tilings_of(arch)[-1]
    assert large.multicast == (2, 2)


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [("sm_86", "mma.sync"), ("sm_89", "mma.sync"), ("sm_120a", "mma.sync"), ("sm_103a", "tcgen05.mma")],
)
def test_the_device_picks_the_kernel(arch, instruction):
    with ck.simulate(arch) as simulation:
        plain(70, 72, 64).check("cpu")
    assert instruction in simulation.launches[0].ptx


def test_an_unsupported_gpu_is_told_what_is_supported():
    a, b = operands(8, 8, 8, "cpu")
    for call in (lambda: ck.gemm(a, b), lambda: ck.chained_gemm(a, b, b)):
        with ck.simulate("sm_75"), pytest.raises(ValueError, match=r"sm_75; move it to one of sm_80, sm_86.*sm_120"):
            call()


@pytest.mark.parametrize(("arch", "schedule"), [*zip(ARCHS, ["tmem", "pingpong", "cooperative"], strict=True)])
def test_another_gpus_schedule_is_refused(arch, schedule):
    with ck.simulate(arch), pytest.raises(ValueError, match=f"'{schedule}', which {arch} cannot run.*'multistage'"):
        ck.gemm(*operands(8, 8, 8, "cpu"), config=ck.GemmConfig(ck.Tiling(128, 128, schedule=schedule)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ck.Tiling(64, 64, schedule="tmem"), r"rows is 64; in the tmem schedule use one of \(128,\)"),
        (lambda: ck.Tiling(128, 48, schedule="tmem_pair"), "cols is 48; .* a multiple of 32"),
        (lambda: ck.Tiling(128, 48, schedule="multistage"), "cols is 48"),
        (lambda: ck.Tiling(192, 256, schedule="multistage"), "192 registers"),
        (lambda: ck.GemmConfig(ck.Tiling(128, 64, schedule="tmem_pair")), r"multicast is \(1, 1\); .* whole pairs"),
        (lambda: ck.GemmConfig(ck.Tiling(128, 64, schedule="multistage"), (2, 1)), "has no clusters"),
        (lambda: ck.GemmConfig(ck.Tiling(128, 64, schedule="tmem"), cluster_split=2), "use global_split"),
        (lambda: launches(problem(64, 64, 64), Device("sm_86", 80), config_of(rules.MULTISTAGE[-1])), "do not fit"),
    ],
)
def test_a_bad_configuration_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
