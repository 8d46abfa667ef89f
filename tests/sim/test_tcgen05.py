"""The forms of tcgen05 that neither Triton nor the DSL's atoms emit, against the layouts in the PTX manual."""

import pytest
import torch

from cute_kernels.sim import UnsupportedError
from tests.sim.ptx import run, wait

ROWS = torch.randint(-3, 4, (128, 16), generator=torch.Generator().manual_seed(0)).half()
PRODUCT = ROWS.float() @ ROWS[:64].float().T
OLD = 8.0


def tensor_memory_after(instruction, m=128, extra=0):
    """64 columns that held OLD. x0 describes ROWS in shared memory, r3 an m × 64 multiply; r8 is the address."""
    words = "{" + ", ".join(f"d{i}" for i in range(64)) + "}"
    stores = "".join(f"st.global.b32 [x1+{4 * i}], d{i};" for i in range(64))
    descriptor = 1 << 46 | (128 >> 4) << 32 | (2048 >> 4) << 16
    body = f""".reg .b32 d<64>; setp.lt.u32 p0, tid, 32; setp.eq.u32 p1, tid, 0; setp.eq.u32 p2, 0, 0;
    @p1 mbarrier.init.shared.b64 [smem+4096], 1;
    @p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem+4104], 64;
    mad.wide.u32 x1, tid, 32, arg0; mad.lo.u32 r1, tid, 16, smem;
    cp.async.cg.shared.global [r1], [x1], 16; cp.async.cg.shared.global [r1+2048], [x1+16], 16;
    cp.async.wait_all; fence.proxy.async; bar.sync 0;
    ld.shared.b32 r8, [smem+4104]; and.b32 r1, tid, 96; mad.lo.u32 r9, r1, 65536, r8; mov.f32 r2, {OLD};
    tcgen05.st.sync.aligned.32x32b.x64.b32 [r9], {{{", ".join(["r2"] * 64)}}};
    tcgen05.wait::st.sync.aligned; bar.sync 0;
    cvt.u64.u32 x0, smem; bfe.u64 x0, x0, 4, 14; or.b64 x0, x0, {descriptor};
    mov.b32 r4, 0; mov.b32 r5, 6; mov.b32 r3, {m >> 4 << 24 | 64 >> 3 << 17 | 1 << 4 | extra}; @p1 {instruction};
    @p1 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [smem+4096]; {wait("smem+4096", 0)}
    tcgen05.ld.sync.aligned.32x32b.x64.b32 {words}, [r9]; tcgen05.wait::ld.sync.aligned;
    mad.wide.u32 x1, tid, 256, arg1; {stores} bar.sync 0; @p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 r8, 64;"""
    out = torch.zeros(128, 64)
    run(body, ROWS, out, block=128, shared=4112, target="sm_100a")
    return out


@pytest.mark.parametrize("m", [32, 64, 128])
def test_a_weight_stationary_product_folds_its_columns_over_all_lanes(m):
    found = tensor_memory_after("tcgen05.mma.ws.cta_group::1.kind::f16 [r8], x0, x0, r3, p2", m)
    assert torch.equal(found[:, : m // 2], OLD + torch.cat(PRODUCT[:m].chunk(128 // m, 1)))
    assert (found[:, m // 2 :] == OLD).all()


def test_negation_a_scaled_addend_and_disabled_lanes():
    instruction = "tcgen05.mma.cta_group::1.kind::f16 [r8], x0, x0, r3, {r4, r5, r4, r4}, p2, 2"
    expected = OLD / 4 - PRODUCT
    expected[33:35] = OLD
    assert torch.equal(tensor_memory_after(instruction, extra=1 << 13), expected)


@pytest.mark.parametrize(
    ("shape", "quarters"),
    [
        ("32x128b.warpx4", [0, 0, 0, 0]),
        ("64x128b.warpx2::02_13", [0, 1, 0, 1]),
        ("64x128b.warpx2::01_23", [0, 0, 1, 1]),
    ],
)
def test_a_multicast_copy_repeats_rows_across_warps(shape, quarters):
    found = tensor_memory_after(f"tcgen05.cp.cta_group::1.{shape} [r8], x0")
    assert torch.equal(found.view(torch.float16)[:, :8], ROWS.reshape(4, 32, 16)[quarters, :, :8].reshape(128, 8))


def test_a_sparse_descriptor_is_refused():
    with pytest.raises(UnsupportedError, match="sparse"):
        tensor_memory_after("tcgen05.mma.cta_group::1.kind::f16 [r8], x0, x0, r3, p2", extra=4)
