"""The debug switch: what it reports, and that it costs nothing when off."""

import os
import re
import subprocess
import sys
from pathlib import Path

import cutlass
import cutlass.cute as cute
import pytest
import torch

import cute_kernels as ck
from cute_kernels.sim import Finding
from cute_kernels.testing import assert_equal, small_integers
from examples import hopper_gemm
from primitives import bulk, debug, mbarrier, smem, tensor_map, tma, tmem
from tests.primitives.support import SHARED_BYTES, barrier, data, opcodes, ptx_of, run, set_up_barriers, thread

MATRIX = torch.zeros(8, 64, dtype=torch.bfloat16)


def load_and_wait(map, column, parity):
    tma.load(smem.tile(data(), map), map, (column, 0), barrier())
    mbarrier.wait(barrier(), parity)


def test_the_switch_selects_the_code_and_off_leaves_the_bare_instructions(monkeypatch):
    def emitted():
        return opcodes(ptx_of(load_and_wait, tensor_map.tiled(MATRIX, (64, 8), swizzle=128), 0, 0))

    bare = emitted()
    assert [opcode for opcode in bare if not opcode.startswith(("mov", "ld.param", "cvta", "add"))] == [
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
        "mbarrier.try_wait.parity.shared::cta.b64",
        "bra",
        "ret",
    ]
    with debug.checks():
        assert "trap" in emitted()
    assert emitted() == bare


def test_the_environment_turns_the_switch_on(monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_DEBUG", "1")
    command = [sys.executable, "-c", "from primitives import debug; print(debug.enabled())"]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stdout == "True\n"


def test_a_correct_kernel_passes_the_checks(backend):
    a = small_integers((136, 328), torch.bfloat16, device=backend.device)
    with debug.checks():
        assert_equal(hopper_gemm.gemm(a, a), a.double() @ a.double().T)


@cute.kernel
def misuse(map, x, number, body: cutlass.Constexpr):
    set_up_barriers(1)
    if thread() == 32:
        tma.prefetch_map(map)
        bulk.prefetch(x, 16)
        body(map, x, number)


FAULTS = {
    r"coords\[0\] is 4; pass a multiple of 8": (4, lambda map, _, n: tma.prefetch(map, (n, 0))),
    r"coords\[1\] is -3": (-3, lambda map, _, n: tma.store(map, (0, n), data())),
    "nbytes is 40; pass a multiple of 16": (40, lambda _, x, n: bulk.prefetch(x, n)),
    "multicast is 2 in a cluster of 1 ": (2, lambda map, _, n: tma.load(data(), map, (0, 0), barrier(), multicast=n)),
    r"the address of tile is \d+; pass a multiple of 1024": (
        128,
        lambda map, _, n: tma.store(map, (0, 0), data() + cute.assume(n, divby=1024)),
    ),
    f"tile ends at byte {SHARED_BYTES + 1024} of {SHARED_BYTES}": (
        SHARED_BYTES // 1024 - 1,
        lambda map, _, n: tma.store(map, (0, 0), smem.element(data(), n, 1024)),
    ),
    "source is at lane 0, column 7; stay in this warp's 32 lanes from 32": (
        7,
        lambda _, __, n: tmem.load(cute.make_rmem_tensor(1, cutlass.Int32), tmem_at(n)),
    ),
    "my rule is broken by 5": (5, lambda _, __, n: debug.require(n < 5, "my rule is broken by {}", n)),
}


def tmem_at(address):
    return cute.make_ptr(cutlass.Float32, address, cutlass.AddressSpace.tmem, assumed_align=1)


@pytest.mark.backends("sm_100a", gpu=False)
@pytest.mark.parametrize("message", FAULTS)
def test_run_time_faults_are_reported(backend, message):
    report = rf"test_debug.py:\d+: {message}.*\[block \(0, 0, 0\), warp 1\]"
    with debug.checks(), pytest.raises(Finding, match=report):
        run(misuse, tensor_map.tiled(MATRIX, (64, 8), swizzle=128), MATRIX, *FAULTS[message], cluster=1)


@cute.kernel
def expect_too_much(map):
    set_up_barriers(1)
    if thread() == 0:
        mbarrier.arrive_expect(barrier(), (1 + cute.arch.block_idx()[0]) * map.nbytes)
        tma.load(data(), map, (0, 0), barrier())
    mbarrier.wait(barrier(), 0, name="tile_ready")


@pytest.mark.backends(gpu=False)
def test_the_simulator_reports_a_barrier_that_never_completes(backend):
    with debug.checks(timeout=1e-6), pytest.raises(Finding, match=r"block \(1, 0, 0\)"):
        run(expect_too_much, tensor_map.tiled(MATRIX, (64, 8)), grid=2, block=64)


@pytest.mark.backends("sm_90", simulated=False)
def test_a_barrier_that_never_completes_is_reported(backend):
    """The trap ends the process's use of the GPU, so the kernel runs in another."""
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = subprocess.run(
        [sys.executable, __file__], capture_output=True, text=True, timeout=120, env=os.environ | {"PYTHONPATH": path}
    )
    reports = re.findall(
        r"test_debug.py:\d+: tile_ready .* parity 0 .*\[block \((\d), 0, 0\), warp (\d)\]", result.stdout
    )
    assert set(reports) == {("1", "0"), ("1", "1")}, result.stdout + result.stderr
    assert result.returncode != 0


if __name__ == "__main__":
    with debug.checks(timeout=0.5):
        matrix_map = tensor_map.tiled(MATRIX.cuda(), (64, 8))
        ck.Launch(expect_too_much, matrix_map, grid=2, block=64, shared_bytes=4096).run()
    torch.cuda.synchronize()
