"""Each C++ operation that the library replaces compiles, without a GPU, to the instruction that it stands for."""

import cutlass.cute as cute
import pytest
import torch
from cutlass import Float32, Int32

from primitives import (
    atomic,
    bulk,
    cache,
    cluster,
    cp_async,
    matrix,
    packed,
    tcgen05,
    tensor_map,
    threads,
    tma,
    tmem,
    wgmma,
)
from primitives.view import element_type
from tests.primitives.support import Tile, barrier, data, fetch, opcodes, piece, ptx_of, put, signs, typed

CREDIT = ".mbarrier::complete_tx::bytes"
POWERS = [1, 2, 4, 8, 16, 32, 64, 128]
floats = torch.zeros(1024)


def assert_emits(expected, body, *args, arch="sm_90a"):
    assert set(expected) - set(opcodes(ptx_of(body, *args, arch=arch))) == set()


def test_sm_80():
    def body(x):
        for count in (1, 2, 4):
            for transpose in (False, True):
                matrix.load(cute.make_rmem_tensor(count, Int32), data(), transpose=transpose)
        cp_async.copy(data(), x)
        cp_async.copy(data(), x, policy=cache.policy())

    loads = [f"ldmatrix.sync.aligned.m8n8.x{n}{trans}.shared.b16" for n in (1, 2, 4) for trans in ("", ".trans")]
    others = ["cp.async.cg.shared.global.L2::256B", "createpolicy.fractional.L2::evict_last.b64"]
    assert_emits(loads + others, body, floats, arch="sm_80")


@pytest.mark.parametrize(
    ("rank", "im2col"), [(rank, mode) for mode in (False, True) for rank in range(1 + 2 * mode, 6)]
)
def test_tensor_copies(rank, im2col):
    def body(map):
        coords = (0,) * rank
        tma.load(data(), map, coords, barrier())
        tma.load(data(), map, coords, barrier(), multicast=0xFFFF)
        tma.prefetch(map, coords)
        tma.store(map, coords, data())
        tma.reduce_add(map, coords, data())

    tensor = torch.zeros((4,) * rank)
    load, store = (".im2col", ".im2col_no_offs") if im2col else ("", "")
    expected = [
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{load}{CREDIT}",
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{load}{CREDIT}.multicast::cluster",
        f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global{load}",
        f"cp.async.bulk.tensor.{rank}d.global.shared::cta{store}.bulk_group",
        f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.add{store}.bulk_group",
    ]
    assert_emits(expected, body, tensor_map.im2col(tensor, 4, 8) if im2col else tensor_map.tiled(tensor, tensor.shape))


def test_the_rest_of_sm_90():
    def body(x, map):
        tile = typed(data(), Float32, 64)
        bulk.copy(tile, x, barrier=barrier())
        bulk.prefetch(x, 64)
        tma.store_fence()
        bulk.copy(x, tile)
        bulk.reduce_add(x, tile)
        tma.store_commit()
        tma.store_wait(2)
        tma.store_wait(written=True)
        tma.copy(map, cute.local_tile(map.coordinates((1024,)), (64,), (1,)), tile, barrier())
        cluster.store_async(cluster.peer(data()), fetch(x, 0, 4), cluster.peer(barrier()))
        cluster.signal(cluster.peer(barrier()))
        atomic.add(x, fetch(x, 1, 4), policy=cache.EVICT_LAST)
        tma.release_maps()
        tma.acquire_map(piece(x, 0, 32).iterator.align(64))
        threads.shrink_registers(24)
        threads.grow_registers(240)

    expected = [
        f"cp.async.bulk.shared::cluster.global{CREDIT}",
        "cp.async.bulk.prefetch.L2.global",
        "fence.release.sync_restrict::shared::cta.cluster",
        "mbarrier.arrive.relaxed.cluster.shared::cluster.b64",
        "fence.proxy.async.shared::cta",
        "cp.async.bulk.global.shared::cta.bulk_group",
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32",
        "cp.async.bulk.commit_group",
        "cp.async.bulk.wait_group.read",
        "cp.async.bulk.wait_group",
        f"cp.async.bulk.tensor.1d.shared::cluster.global{CREDIT}.L2::cache_hint",
        "mapa.shared::cluster.u32",
        f"st.async.weak.shared::cluster{CREDIT}.v2.s64",
        "red.relaxed.gpu.global.add.L2::cache_hint.v4.f32",
        "fence.proxy.tensormap::generic.release.gpu",
        "fence.proxy.tensormap::generic.acquire.gpu",
        "setmaxnreg.dec.sync.aligned.u32",
        "setmaxnreg.inc.sync.aligned.u32",
    ]
    assert_emits(expected, body, floats, tensor_map.tiled(floats, (32,), atom_for="load"))


def test_wgmma():
    inputs = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "s8": torch.int8, "u8": torch.uint8}
    types = inputs | {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "f32": torch.float32, "s32": torch.int32}
    widths = {
        "k16.f16.f16.f16": (8, 16, 32, 64, 96, 128, 192, 256),
        "k16.f32.f16.f16": (8, 16, 32, 64),
        **dict.fromkeys(["k16.f32.bf16.bf16", "k8.f32.tf32.tf32", "k32.s32.s8.s8"], (8, 16)),
        **dict.fromkeys(["k32.f16.e4m3.e4m3", "k32.f32.e4m3.e4m3", "k32.f16.e4m3.e5m2", "k32.f16.e5m2.e4m3"], (8,)),
        **dict.fromkeys(["k32.s32.s8.u8", "k32.s32.u8.s8", "k32.s32.u8.u8"], (8,)),
    }
    forms = [(n, form) for form, ns in widths.items() for n in ns]

    def body(_):
        for n, form in forms:
            sums, *kinds = (types[name] for name in form.split(".")[1:])
            a, b = (Tile(kind, rows, 32 // kind.itemsize, 32) for kind, rows in zip(kinds, (64, n), strict=True))
            wgmma.mma(cute.make_rmem_tensor(n // 2, element_type(sums)), a.at(data()), b.at(data()), signed=signs(a, b))

    assert len(forms) == 25
    assert_emits([f"wgmma.mma_async.sync.aligned.m64n{n}{form}" for n, form in forms], body, floats)


@pytest.mark.parametrize(("arch", "cta_group"), [("sm_100a", 1), ("sm_100a", 2), ("sm_100f", 1), ("sm_103a", 2)])
def test_tcgen05(arch, cta_group):
    def body(map):
        memory, tile = tmem.allocated(data()), Tile(torch.float16, 128, 64).at(data())
        acc = tmem.accumulator(memory, (128, 128 * cta_group), cta_group=cta_group)
        for a in (tile, tmem.operand(memory, (128, 64), tile.element_type)):
            tcgen05.mma(acc, a, tile, cta_group=cta_group)
        tcgen05.commit(barrier(), multicast=3, cta_group=cta_group)
        tcgen05.fence_before_sync()
        tcgen05.fence_after_sync()
        tma.gather4(data(), map, 0, (3, 1, 4, 1), barrier(), cta_group=cta_group, policy=cache.EVICT_FIRST)

    group, space = f".cta_group::{cta_group}", "cluster" if cta_group == 2 else "cta"
    expected = [
        f"tcgen05.mma{group}.kind::f16",
        f"tcgen05.commit{group}.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64",
        "tcgen05.fence::before_thread_sync",
        "tcgen05.fence::after_thread_sync",
        f"cp.async.bulk.tensor.2d.shared::{space}.global.tile::gather4{CREDIT}{group}.L2::cache_hint",
    ]
    assert_emits(expected, body, tensor_map.tiled(floats.view(32, 32), (32, 1)), arch=arch)


@pytest.mark.parametrize(("shape", "registers"), [("32x32b", 1), ("16x64b", 1), ("16x128b", 2), ("16x256b", 4)])
def test_tensor_memory(shape, registers):
    repeats = [n for n in POWERS if n * registers <= 128]

    def body(_):
        memory = tmem.allocated(data())
        for n in repeats:
            fragment = cute.make_rmem_tensor(n * registers, Int32)
            tmem.load(fragment, memory, shape=shape)
            tmem.wait_load(fragment)
            tmem.store(memory, fragment, shape=shape)

    expected = [f"tcgen05.{verb}.sync.aligned.{shape}.x{n}.b32" for verb in ("ld", "st") for n in repeats]
    assert_emits(expected, body, floats, arch="sm_100a")


@pytest.mark.parametrize(
    ("name", "count", "opcode"), [("add", 2, "add"), ("mul", 2, "mul"), ("fma", 3, "fma"), ("neg", 1, "mul")]
)
def test_packed_floats(name, count, opcode):
    def body(x):
        pair = fetch(x, 0, 2)
        pair.store(getattr(packed, name)(*[pair] * count))
        put(x, 0, pair)

    assert_emits([f"{opcode}.rn.f32x2"], body, floats, arch="sm_100a")
