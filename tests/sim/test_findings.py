"""Each check is proved by breaking a kernel that works. A part marked «name: text» can be removed or replaced."""

import re

import pytest
import torch

from cute_kernels.sim import Finding, Kind
from primitives.tensor_map import tiled
from tests.sim.ptx import run, save, wait

CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
DESCRIBE = "cvt.u64.u32 x0, smem; bfe.u64 x0, x0, 4, 14; or.b64 x0, x0, {:#x};"
ALLOCATE = "@p0 tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [smem+4104], 32;"
LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"


def edited(text, changes):
    assert all(f"«{name}:" in text for name in changes)
    return re.sub(r"«(\w+):(.*?)»", lambda part: changes.get(part[1], part[2]), text)


def hopper(changes, **options):
    """Both blocks of a cluster multiply the sum of two tiles' first rows; each loads half of a tile for both."""
    body = f"""
    setp.eq.u32 p0, tid, 128; «init: @p0 mbarrier.init.shared.b64 [smem+4096], 1;»
    @p0 mbarrier.init.shared.b64 [smem+4104], «consumers: 2»;
    «start: {CLUSTER_SYNC}»
    setp.lt.u32 p1, tid, 128; mov.u32 r9, 0; @p1 bra CONSUME; @!p0 bra END;
    PRODUCE:
        xor.b32 r1, r9, 1; «empty: {wait("smem+4104", "r1")}»
        mbarrier.arrive.expect_tx.shared.b64 _, [smem+4096], «bytes: 2048»;
        mad.lo.u32 r2, rank, 1024, smem; shl.b32 r3, r9, 4; shl.b32 r4, rank, 5;
        {LOAD}.multicast::cluster [r2«offset: »], [arg0, {{r3, r4}}], [smem+4096], «mask: 3»;
        add.u32 r9, r9, 1; setp.lt.u32 p2, r9, 2; @p2 bra PRODUCE;
        bra END;
    CONSUME:
        «full: {wait("smem+4096", "r9")}»
        {DESCRIBE.format(3 << 62 | 16 << 32)} setp.ne.u32 p3, r9, 0; «wgmma_fence: wgmma.fence.sync.aligned;»
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{r10, r11, r12, r13}}, x0, x0, p3, 1, 1, 0, 0;
        «commit: wgmma.commit_group.sync.aligned;» wgmma.wait_group.sync.aligned «pending: 0»;
        setp.lt.u32 p2, tid, 2; mapa.shared::cluster.u32 r1, smem, tid;
        «release: @p2 mbarrier.arrive.shared::cluster.b64 _, [r1+4104];»
        add.u32 r9, r9, 1; setp.lt.u32 p2, r9, 2; @p2 bra CONSUME;
    «peek: » mad.lo.u32 r1, tid, 16, smem; st.shared.v4.b32 [r1+2048], {{r10, r11, r12, r13}};
    «proxy: fence.proxy.async.shared::cta;» «sync: bar.sync 1, 128;» setp.ne.u32 p2, tid, 0; @p2 bra END;
    mad.wide.u32 x1, rank, 2048, arg1; cp.async.bulk.global.shared::cta.bulk_group [x1], [smem+2048], 2048;
    cp.async.bulk.commit_group; «drain: cp.async.bulk.wait_group.read 0;» «reuse: st.shared.b32 [smem+2048], 0;»
    END: «stay: {CLUSTER_SYNC}»"""
    a, out = torch.randint(-3, 4, (64, 32), generator=torch.Generator().manual_seed(0)).half(), torch.zeros(2, 512)
    run(
        edited(body, changes), tiled(a, (16, 32), swizzle=32), out, grid=2, block=160, shared=4112, cluster=2, **options
    )
    fragments = (a.float() @ a[:8].float().T).reshape(4, 2, 8, 4, 2).permute(0, 2, 3, 1, 4).ravel()
    return torch.equal(out, fragments.expand(2, -1))


def blackwell(changes, **options):
    """A pair of blocks adds a product of ones to the fives that it stores in tensor memory."""
    body = f"""
    setp.lt.u32 p0, tid, 32; setp.eq.u32 p1, tid, 0; @p1 mbarrier.init.shared.b64 [smem+4096], 1; «early: »
    @p0 tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [smem+4104], «columns: 32»;
    mad.lo.u32 r1, tid, 32, smem; mov.b32 r2, 0x3C003C00;
    st.shared.v4.b32 [r1], {{r2, r2, r2, r2}}; st.shared.v4.b32 [r1+16], {{r2, r2, r2, r2}};
    «proxy: fence.proxy.async;» bar.sync 0; «base: ld.shared.b32 r8, [smem+4104];»
    «lane: and.b32 r1, tid, 96;» mad.lo.u32 r9, r1, 65536, r8; mov.b32 r2, 0f40A00000;
    tcgen05.st.sync.aligned.32x32b.x1.b32 [r9], {{r2}}; «stored: tcgen05.wait::st.sync.aligned;»
    «pair: {CLUSTER_SYNC}»
    setp.eq.and.u32 p2, rank, «leader: 0», p1; @!p2 bra READ;
    {DESCRIBE.format(6 << 61 | 16 << 32)} «version: or.b64 x0, x0, {1 << 46};» setp.eq.u32 p3, 0, 0;
    mov.b32 r3, «shape: {16 << 24 | 2 << 17 | 1 << 4}»; tcgen05.mma.cta_group::2.kind::f16 [r8], x0, x0, r3, p3;
    mov.b16 h0, «mask: 3»; «clobber: »
    tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [smem+4096], h0;
    READ: «done: {wait("smem+4096", 0)}»
    tcgen05.ld.sync.aligned.32x32b.x1.b32 {{r0}}, [r9]; «loaded: tcgen05.wait::ld.sync.aligned;» {save("r0")}
    {CLUSTER_SYNC} «free: @p0 tcgen05.dealloc.cta_group::2.sync.aligned.b32 r8, 32;»"""
    out = torch.zeros(256)
    run(edited(body, changes), out, grid=2, block=128, shared=4112, cluster=2, target="sm_100a", **options)
    return bool((out == 21).all())


def ampere(changes, **options):
    """Two warps stage a vector with cp.async and read it backwards."""
    body = f"""
    mad.lo.u32 r1, tid, 4, smem; mad.wide.u32 x0, tid, 4, arg1; cp.async.ca.shared.global [r1], [x0«source: »], 4;
    «commit: cp.async.commit_group;» «wait: cp.async.wait_group 0;» «sync: bar.sync 0;»
    mad.lo.s32 r2, tid, -4, smem; ld.shared.b32 r0, [r2+«last: 252»];
    «again: bar.sync 0;» st.shared.b32 [r1], 0; «vote: » {save("r0")}"""
    source, out = torch.arange(1.0, 65.0), torch.zeros(64)
    run(edited(body, changes), out, source, block=64, shared=256, target="sm_80", **options)
    return torch.equal(out, source.flip(0))


def exchange(changes, **options):
    """Two blocks swap a number by st.async, and then read each other's copy of it."""
    body = f"""
    mbarrier.init.shared.b64 [smem+8], 1; «start: {CLUSTER_SYNC}»
    xor.b32 r1, rank, «other: 1»; mapa.shared::cluster.u32 r2, smem, r1; add.u32 r3, rank, 10;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [r2], r3, [«barrier: r2»+8];
    mbarrier.arrive.expect_tx.shared.b64 _, [smem+8], «bytes: 4»; «wait: {wait("smem+8", 0)}»
    «middle: {CLUSTER_SYNC}» ld.shared«space:::cluster».b32 r0, [r2]; {save("r0")} «stay: {CLUSTER_SYNC}»"""
    out = torch.zeros(2, dtype=torch.int32)
    run(edited(body, changes), out, grid=2, block=1, shared=16, cluster=2, **options)
    return out.tolist() == [10, 11]


@pytest.mark.parametrize("kernel", [hopper, blackwell, ampere, exchange])
@pytest.mark.parametrize("checks", [True, False])
def test_the_unbroken_kernels_are_right(kernel, checks):
    assert all(kernel({}, seed=seed, checks=checks) for seed in range(8))


BROKEN = [
    (hopper, {"init": ""}, Kind.BARRIER, "shared address 0x1400 .* is not initialised"),
    (hopper, {"start": ""}, Kind.BARRIER, "initialised"),
    (hopper, {"consumers": "3"}, Kind.DEADLOCK, "thread 128.*0x1408.*has 2 of 3 arrivals"),
    (hopper, {"consumers": "1"}, {Kind.OVERWRITE, Kind.BARRIER}, "cp.async.bulk.tensor|expect_tx"),
    (hopper, {"release": ""}, Kind.DEADLOCK, "has 0 of 2 arrivals"),
    (hopper, {"bytes": "4096"}, Kind.DEADLOCK, "expects 4096 bytes, of which copies have delivered 2048"),
    (hopper, {"bytes": "512"}, Kind.DEADLOCK, "expects 512 bytes, of which copies have delivered 2048"),
    (hopper, {"bytes": "1024"}, Kind.EARLY_READ, "the write by a copy that completes on the mbarrier"),
    (hopper, {"full": ""}, {Kind.EARLY_READ, Kind.OVERWRITE, Kind.DEADLOCK}, "mbarrier"),
    (hopper, {"empty": ""}, {Kind.OVERWRITE, Kind.BARRIER}, "mbarrier"),
    (hopper, {"pending": "1"}, Kind.OVERWRITE, "only after wgmma.wait_group"),
    (hopper, {"commit": ""}, Kind.OVERWRITE, "only after wgmma.wait_group"),
    (hopper, {"wgmma_fence": ""}, Kind.MISSING_FENCE, "wgmma.fence"),
    (
        hopper,
        {"peek": "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {r10, r11, r12, r13}, x0, x0, 1, 1, 1, 0, 0;"},
        Kind.EARLY_READ,
        "st.shared.*accumulator register",
    ),
    (hopper, {"proxy": ""}, Kind.MISSING_FENCE, "fence.proxy.async"),
    (hopper, {"sync": ""}, Kind.EARLY_READ, "cp.async.bulk.*the write by warp 1"),
    (hopper, {"sync": "bar.sync 1, 160;"}, Kind.DEADLOCK, "barrier 1, which needs 5 warps and has 4: 0, 1, 2, 3"),
    (hopper, {"drain": ""}, Kind.OVERWRITE, "the read by a bulk store"),
    (hopper, {"drain": "", "reuse": ""}, Kind.EXITED_BLOCK, "wait_group.read before exiting"),
    (hopper, {"stay": ""}, Kind.EXITED_BLOCK, "cluster barrier"),
    (hopper, {"offset": "+16"}, Kind.MISALIGNED, "multiple of 128"),
    (hopper, {"offset": "+4096"}, Kind.OUT_OF_BOUNDS, "4112 dynamic bytes"),
    (hopper, {"mask": "7"}, Kind.OUT_OF_BOUNDS, "rank 2, in a cluster of 2"),
    (blackwell, {"proxy": ""}, Kind.MISSING_FENCE, "tcgen05.mma"),
    (blackwell, {"stored": ""}, Kind.OVERWRITE, "tcgen05.wait::st"),
    (blackwell, {"pair": "bar.sync 0;"}, {Kind.EARLY_READ, Kind.TENSOR_MEMORY}, r"block \(1, 0, 0\)"),
    (blackwell, {"done": ""}, {Kind.EARLY_READ, Kind.OVERWRITE}, "tensor memory column 480"),
    (blackwell, {"clobber": "st.shared.b32 [smem], 0;"}, Kind.OVERWRITE, "the read by the tensor cores"),
    (blackwell, {"clobber": "st.shared.b32 [smem+4096], 0;"}, Kind.BARRIER, "has been overwritten"),
    (blackwell, {"mask": "1"}, Kind.DEADLOCK, r"mbarrier at shared address 0x1400 of block \(1, 0, 0\)"),
    (blackwell, {"loaded": ""}, Kind.OVERWRITE, "tcgen05.wait::ld"),
    (blackwell, {"free": ""}, Kind.TENSOR_MEMORY, "tcgen05.alloc.*exits with 32 columns allocated"),
    (blackwell, {"base": "mov.b32 r8, 0;"}, Kind.TENSOR_MEMORY, "not all allocated"),
    (blackwell, {"lane": "mov.b32 r1, 0;"}, Kind.TENSOR_MEMORY, "warp 1.*reaches lanes 32 to 63"),
    (blackwell, {"columns": "48"}, Kind.TENSOR_MEMORY, "power of two"),
    (blackwell, {"early": "tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;"}, Kind.TENSOR_MEMORY, "permit"),
    (blackwell, {"columns": "512", "early": ALLOCATE}, Kind.TENSOR_MEMORY, "already holds 32 of 512"),
    (blackwell, {"leader": "1"}, Kind.ILLEGAL_OPERAND, "odd block"),
    (blackwell, {"version": ""}, Kind.ILLEGAL_OPERAND, "bits 46 to 48"),
    (blackwell, {"shape": str(16 << 24 | 1 << 17 | 1 << 4)}, Kind.ILLEGAL_OPERAND, "N = 8"),
    (ampere, {"wait": ""}, Kind.EARLY_READ, "cp.async.wait_group"),
    (ampere, {"commit": ""}, Kind.EARLY_READ, "cp.async.wait_group"),
    (ampere, {"sync": ""}, Kind.EARLY_READ, "warp 0.*the write by warp 1"),
    (ampere, {"again": ""}, Kind.OVERWRITE, "the read by warp"),
    (
        ampere,
        {"sync": "setp.lt.u32 p0, tid, 32; selp.b32 r3, 64, 96, p0; bar.sync 1, r3;"},
        Kind.BARRIER,
        "count of 96",
    ),
    (ampere, {"source": "+4"}, Kind.OUT_OF_BOUNDS, r"thread 63.*4 bytes past the float32 tensor of shape \(64,\)"),
    (ampere, {"source": "+-4"}, Kind.OUT_OF_BOUNDS, "thread 0.*4 bytes before"),
    (ampere, {"source": "+2"}, Kind.MISALIGNED, "multiple of 4"),
    (ampere, {"last": "256"}, Kind.OUT_OF_BOUNDS, "thread 0.*shared address 0x500"),
    (ampere, {"sync": "bar.sync 0, 40;"}, Kind.BARRIER, "multiples of 32"),
    (
        ampere,
        {"vote": "setp.eq.u32 p0, tid, 3; @p0 bar.sync 2; vote.sync.all.pred p0, p0, -1;"},
        Kind.DEADLOCK,
        "lanes 0x00000008",
    ),
    (exchange, {"start": ""}, Kind.BARRIER, "initialised"),
    (exchange, {"wait": ""}, Kind.EARLY_READ, "st.async"),
    (exchange, {"stay": ""}, Kind.EXITED_BLOCK, "ld.shared::cluster"),
    (exchange, {"middle": "barrier.cluster.wait;"}, Kind.DEADLOCK, "cluster barrier for 2 threads"),
    (exchange, {"middle": "barrier.cluster.arrive; " + CLUSTER_SYNC}, Kind.BARRIER, "twice"),
    (exchange, {"wait": "ret;"}, Kind.EXITED_BLOCK, "st.async"),
    (exchange, {"other": "2"}, Kind.OUT_OF_BOUNDS, "in a cluster of 2"),
    (exchange, {"barrier": "smem"}, Kind.ILLEGAL_OPERAND, "blocks of ranks"),
    (exchange, {"space": ""}, Kind.OUT_OF_BOUNDS, "use the state space .shared::cluster"),
    (exchange, {"bytes": "2000000"}, Kind.BYTE_COUNT, "2000000 bytes"),
]


@pytest.mark.parametrize(
    ("kernel", "changes", "kinds", "text"), BROKEN, ids=[f"{c[0].__name__}-{'-'.join(c[1])}" for c in BROKEN]
)
def test_a_broken_kernel_is_found_under_every_schedule(kernel, changes, kinds, text):
    for seed in range(4):
        with pytest.raises(Finding, match=f"(?s)kernel example.*{text}") as caught:
            kernel(changes, seed=seed)
        assert caught.value.kind in (kinds if isinstance(kinds, set) else {kinds})


def test_a_visit_that_merely_happens_to_precede_the_exit_is_found():
    body = f"""{CLUSTER_SYNC} setp.eq.u32 p0, rank, 0; @p0 bra POLL;
    mapa.shared::cluster.u32 r1, smem, 0; st.shared::cluster.b32 [r1], 1; red.global.add.u32 [arg0], 1; ret;
    POLL: atom.global.add.u32 r1, [arg0], 0; setp.eq.u32 p0, r1, 0; @p0 bra POLL;"""
    with pytest.raises(Finding, match=r"block \(0, 0, 0\) can exit before it is reached by warp 0 of block \(1"):
        run(body, torch.zeros(1, dtype=torch.int32), grid=2, block=1, shared=4, cluster=2)


@pytest.mark.parametrize(
    ("kernel", "name"), [(hopper, "drain"), (blackwell, "stored"), (ampere, "wait"), (exchange, "wait")]
)
def test_without_checks_a_missing_wait_still_spoils_the_run(kernel, name):
    changes = {"reuse": "st.shared.b32 [smem+2048], 0; cp.async.bulk.wait_group 0;"} if kernel is hopper else {}
    changes |= {"stay": wait("smem+8", 0) + CLUSTER_SYNC} if kernel is exchange else {}
    assert not kernel({name: "", **changes}, checks=False)
