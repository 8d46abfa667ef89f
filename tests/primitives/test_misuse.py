"""Misuse that is known on the host or while tracing raises there, and the message gives the value."""

import cutlass.cute as cute
import pytest
import torch
from cutlass import BFloat16, Float16, Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from primitives import (
    atomic,
    bulk,
    cache,
    cluster,
    cp_async,
    matrix,
    mbarrier,
    packed,
    smem,
    tcgen05,
    tensor_map,
    threads,
    tma,
    tmem,
    warp_mma,
    wgmma,
)
from tests.primitives.support import Tile, barrier, data, ptx_of, typed

MATRIX, IMAGES = torch.zeros(64, 64, dtype=torch.bfloat16), torch.zeros(2, 8, 8, 16)


def registers(count, dtype=Float32):
    return cute.make_rmem_tensor(count, dtype)


def tile(rows=64, depth=64, dtype=torch.bfloat16, **options):
    return Tile(dtype, rows, depth, **options).at(data())


def bytes_tile(rows=64, **options):
    return tile(rows, 128, torch.int8, **options)


def memory():
    return tmem.allocated(data())


def sums(rows=128, columns=64, **options):
    return tmem.accumulator(memory(), (rows, columns), **options)


def descriptors():
    majors = (OperandMajorMode.K,) * 2
    op = warpgroup.MmaF16BF16Op(BFloat16, Float32, (64, 64, 16), warpgroup.OperandSource.SMEM, *majors)
    mma = cute.make_tiled_mma(op)
    return mma.make_fragment_B(mma.get_slice(0).partition_B(tile()))


class Arguments:
    """The kernel's arguments by name."""

    def __init__(self, *values):
        self.floats, self.map, self.pixels, self.bytes_map, self.atom = values


def refused(arch, misuse, message):
    maps = (
        tensor_map.tiled(MATRIX, (64, 8), swizzle=128),
        tensor_map.im2col(IMAGES, 16, 8, lower=(-1, -1)),
        tensor_map.tiled(MATRIX.view(torch.uint8), (16, 8)),
        tensor_map.tiled(MATRIX, (64, 64), swizzle=128, atom_for="load"),
    )
    with pytest.raises((ValueError, TypeError), match=message):
        ptx_of(lambda *values: misuse(Arguments(*values)), torch.zeros(64), *maps, arch=arch)


HOPPER = {
    "needs sm_100a, sm_100f or sm_103a, but .* sm_90a": lambda _: tcgen05.fence_after_sync(),
    "cta_group needs sm_100a": lambda x: tma.load(data(), x.map, (0, 0), barrier(), cta_group=2),
    "tile is in gmem": lambda x: tma.load(x.floats, x.map, (0, 0), barrier()),
    "tile must be 1024-byte aligned but .* 16-byte": lambda x: tma.load(data(16), x.map, (0, 0), barrier()),
    "tile has a 64-byte swizzle": lambda x: tma.store(x.map, (0, 0), tile(swizzle=64)),
    "tile holds 512 bytes and the copy moves 1024": lambda x: tma.store(x.map, (0, 0), tile(4)),
    "coords has 3 entries; pass 2": lambda x: tma.prefetch(x.map, (0, 0, 0)),
    r"coords\[0\] is 4; pass a multiple of 8": lambda x: tma.prefetch(x.map, (4, 0)),
    r"coords\[1\] is -1": lambda x: tma.store(x.map, (0, -1), data()),
    "map is a _?Tensor": lambda x: tma.prefetch(x.floats, (0,)),
    "multicast is 0": lambda x: tma.load(data(), x.map, (0, 0), barrier(), multicast=0),
    "barrier is in another block": lambda x: tma.load(data(), x.map, (0, 0), cluster.peer(barrier())),
    "offsets are given for a tiled map": lambda x: tma.prefetch(x.map, (0, 0), offsets=(1,)),
    "offsets has 1 entries; pass 2": lambda x: tma.prefetch(x.pixels, (0,) * 4, offsets=(1,)),
    r"offsets\[1\] is 256": lambda x: tma.prefetch(x.pixels, (0,) * 4, offsets=(0, 256)),
    "a map without padding": lambda x: tma.store(x.pixels, (0,) * 4, data()),
    "map holds Uint8": lambda x: tma.reduce_add(x.bytes_map, (0, 0), data()),
    "pending is -1": lambda _: tma.store_wait(-1),
    "has no atom here": lambda x: x.map.atom,
    "barrier is missing": lambda x: tma.copy(x.atom, x.atom.coordinates((64, 64)), tile()),
    "pass 4096 elements of the coordinate": lambda x: tma.copy(x.atom, x.atom.coordinates((8, 64)), tile(), barrier()),
    "from gmem to gmem": lambda x: bulk.copy(x.floats, x.floats, 16),
    "barrier is None": lambda x: bulk.copy(data(), x.floats, 16),
    "multicast is given": lambda x: bulk.copy(x.floats, data(), 16, multicast=3),
    "nbytes is 24; pass a multiple of 16": lambda x: bulk.prefetch(x.floats, 24),
    "nbytes is 64; pass a value from 0 to 32": lambda x: bulk.copy(x.floats, typed(data(), Float32, 8), 64),
    "nbytes is None": lambda x: bulk.copy(x.floats, data()),
    "source holds Float16": lambda x: bulk.reduce_add(x.floats, typed(data(), Float16, 8)),
    "nbytes is 12": lambda x: cp_async.copy(data(), x.floats, 12),
    "source must be 16-byte aligned": lambda x: cp_async.copy(data(), x.floats.iterator + 1),
    "fragment holds 12 bytes": lambda _: matrix.load(registers(3), data()),
    "fragment is a TensorSSA": lambda _: matrix.load(registers(4).load(), data()),
    "value holds 8 bytes": lambda _: cluster.store_async(cluster.peer(data()), registers(2), cluster.peer(barrier())),
    "values holds Int32": lambda x: atomic.add(x.floats, registers(4, Int32)),
    "fraction is 0": lambda _: cache.policy(fraction=0),
    "a has 2, b has 4 floats": lambda _: packed.add(registers(2), registers(4)),
    "arrivals is 0": lambda _: mbarrier.init(barrier(), 0),
    "count is 100": lambda _: threads.grow_registers(100),
    "have 4, 4 and 3 registers": lambda _: warp_mma.mma(registers(4), registers(8, Float16), registers(6, Float16)),
    "acc has 16 registers and a 64×64 product needs 32": lambda _: wgmma.mma(registers(16), tile(), tile()),
    "acc is Float16; use one of": lambda _: wgmma.mma(registers(32, Float16), tile(), tile()),
    "a is Float16, b is BFloat16": lambda _: wgmma.mma(registers(32), tile(dtype=torch.float16), tile()),
    "a is 32×64": lambda _: wgmma.mma(registers(32), tile(32), tile()),
    "a is 64×128": lambda _: wgmma.mma(registers(32), tile(depth=128), tile()),
    "a has 4 registers; the K of b needs 16": lambda _: wgmma.mma(registers(32), registers(8, BFloat16), tile()),
    "N = 264": lambda _: wgmma.mma(registers(132), tile(), tile(264)),
    "N = 40.* multiple of 16": lambda _: wgmma.mma(registers(20, Int32), bytes_tile(), bytes_tile(40), signed=True),
    "signed is None": lambda _: wgmma.mma(registers(32, Int32), bytes_tile(), bytes_tile()),
    "only floats can be negated": lambda _: wgmma.mma(
        registers(32, Int32), *[bytes_tile()] * 2, signed=True, negate_a=True
    ),
    "only integer sums saturate": lambda _: wgmma.mma(registers(32), tile(), tile(), saturate=True),
    "a is not K-major": lambda _: wgmma.mma(registers(32), *[tile(dtype=torch.float32, k_major=False)] * 2),
    "cannot read with a 0-byte swizzle": lambda _: wgmma.mma(
        registers(32), tile(), smem.tensor(data(), BFloat16, (64, 64), (64, 1))
    ),
    "cannot read with a 64-byte swizzle": lambda _: wgmma.mma(
        registers(32), tile(), smem.tensor(data(), BFloat16, (64, 64), (64, 1), 64)
    ),
    "b holds descriptors": lambda _: wgmma.mma(registers(32), tile(), descriptors()),
}
BLACKWELL = {
    "wgmma.fence needs sm_90a": lambda _: wgmma.fence(),
    "columns is 96": lambda _: tmem.allocate(data(), 96),
    "already used 1": lambda _: (tmem.allocate(data(), 32), tcgen05.commit(barrier(), cta_group=2)),
    "source is in smem": lambda _: tmem.load(registers(4), data()),
    "fragment has 24 registers": lambda _: tmem.load(registers(24), memory()),
    "fragment has 2 registers; with 16x256b": lambda _: tmem.load(registers(2), memory(), shape="16x256b"),
    "fragment covers 128 columns and destination has 64": lambda _: tmem.store(sums(), registers(128)),
    "shape gives 96 rows": lambda _: sums(96),
    r"acc is \(128, 32\)": lambda _: tcgen05.mma(sums(columns=32), tile(128), tile()),
    r"a is \(64, 64\)": lambda _: tcgen05.mma(sums(), tmem.operand(memory(), (64, 64), BFloat16), tile()),
    r"\(2 M, K\)": lambda _: tcgen05.mma(
        sums(64, weight_stationary=True), tmem.operand(memory(), (64, 64), BFloat16), tile(), weight_stationary=True
    ),
    r"pass \(M, 2 N\)": lambda _: tcgen05.mma(sums(), tile(128), tile(), cta_group=2),
    "given the same cta_group": lambda _: tcgen05.mma(sums(64, 128), tile(), tile(), cta_group=2),
    "N is 32; weight_stationary": lambda _: tcgen05.mma(sums(columns=32), tile(128), tile(32), weight_stationary=True),
    r"box is \(columns, 1\)": lambda x: tma.gather4(data(), x.map, 0, (0, 1, 2, 3), barrier()),
}


@pytest.mark.parametrize("message", HOPPER)
def test_on_hopper(message):
    refused("sm_90a", HOPPER[message], message)


@pytest.mark.parametrize("message", BLACKWELL)
def test_on_blackwell(message):
    refused("sm_100a", BLACKWELL[message], message)


def test_on_other_targets():
    with pytest.raises(ValueError, match=r"tma.store_fence needs sm_90 or later, but .* sm_80"):
        ptx_of(lambda _: tma.store_fence(), MATRIX, arch="sm_80")
    refused("sm_120a", lambda _: tmem.wait_store(), "tmem.wait_store needs sm_100a")


def test_outside_a_kernel():
    with pytest.raises(RuntimeError, match="outside a kernel"):
        tma.store_commit()


MAPS = {
    "pitch of 1000 bytes": lambda: tensor_map.tiled(torch.zeros(4, 250), (4, 4)),
    "starts 2 bytes past": lambda: tensor_map.tiled(MATRIX[:, 1:], (8, 8)),
    "last stride is 64": lambda: tensor_map.tiled(MATRIX.T, (8, 8)),
    "has 6 dimensions": lambda: tensor_map.tiled(torch.zeros((4,) * 6), (4,) * 6),
    r"box is \(8, 257\)": lambda: tensor_map.tiled(MATRIX, (8, 257)),
    "one entry per dimension, 2 here": lambda: tensor_map.tiled(MATRIX, (8,)),
    "rows of 64 bytes.* exactly 128": lambda: tensor_map.tiled(MATRIX, (32, 8), swizzle=128),
    "atom_for is 'both'": lambda: tensor_map.tiled(MATRIX, (8, 8), atom_for="both"),
    "put the sides of 1 last": lambda: tensor_map.tiled(IMAGES, (16, 1, 8, 1), atom_for="load"),
    "im2col takes 3 to 5": lambda: tensor_map.im2col(MATRIX, 8, 8),
    "give each 2 entries": lambda: tensor_map.im2col(IMAGES, 16, 8, lower=(0,)),
    "from -128 to 127": lambda: tensor_map.im2col(IMAGES, 16, 8, upper=(0, 128)),
    "leave no position": lambda: tensor_map.im2col(IMAGES, 16, 8, upper=(0, -8)),
    "1 to 8": lambda: tensor_map.im2col(IMAGES, 16, 8, steps=(9, 1)),
}


@pytest.mark.parametrize("message", MAPS)
def test_tensor_maps(message):
    with pytest.raises(ValueError, match=message):
        MAPS[message]()
