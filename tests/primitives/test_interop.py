"""A GEMM in ordinary CuTe style, whose steps are replaced by primitives one at a time."""

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass import BFloat16, Float32, Int64
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warp, warpgroup

from cute_kernels.testing import Guarded, assert_equal, small_integers
from primitives import matrix, mbarrier, smem, tensor_map, threads, tma, wgmma
from tests.primitives.support import barrier, data, run, set_up_barriers, thread, wait

M, N, K = 128, 64, 128
STEPS = ("barrier", "load", "multiply", "stage", "store")


def shared_tile(shape, offset):
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, BFloat16)
    layout = cute.tile_to_shape(atom, shape, (0, 1))
    start = cute.arch.get_dyn_smem(BFloat16, 1024) + offset
    return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)


def partition(atom, shared, places):
    return cpasync.tma_partition(atom, 0, cute.make_layout(1), *(cute.group_modes(x, 0, 2) for x in (shared, places)))


@cute.jit
def load(atom, places, shared, ready, ours: cutlass.Constexpr):
    if cutlass.const_expr("barrier" in ours):
        if threads.elect():
            mbarrier.arrive_expect(ready, 2 * cute.size(shared))
    else:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(ready, 2 * cute.size(shared))
    if cutlass.const_expr("load" in ours):
        if threads.elect():
            tma.copy(atom, places, shared, ready)
    else:
        cute.copy(atom, *partition(atom, shared, places)[::-1], tma_bar_ptr=ready)


def multiply(mma, acc, a, b, ours):
    part = mma.get_slice(thread() & 128)
    a, b = part.partition_A(a), part.partition_B(b)
    if "multiply" in ours:
        wgmma.fence(acc)
        wgmma.mma(acc, a, b)
        wgmma.commit()
        wgmma.wait(0, acc)
        return
    a, b, atom = mma.make_fragment_A(a), mma.make_fragment_B(b), cute.make_mma_atom(mma.op)
    atom.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.fence()
    for k in range(cute.size(a, mode=[2])):
        cute.gemm(atom, acc, a[None, None, k], b[None, None, k], acc)
    warpgroup.commit_group()
    warpgroup.wait_group(0)


def stage(mma, acc, shared, ours):
    copy = cute.make_tiled_copy_C(cute.make_copy_atom(warp.StMatrix8x8x16bOp(False, 4), BFloat16), mma)
    values = cute.make_rmem_tensor(acc.shape, BFloat16)
    values.store(acc.load().to(BFloat16))
    source, rows = copy.retile(values), copy.get_slice(thread()).partition_D(shared)
    if "stage" in ours:
        source, rows = (cute.logical_divide(cute.coalesce(x), 8) for x in (source, rows))
        for i in range(cute.size(acc) // 8):
            matrix.store(rows[None, i], source[None, i])
        tma.store_fence()
    else:
        cute.copy(copy, source, rows)
        cute.arch.fence_view_async_shared()


@cute.jit
def store(atom, shared, places, ours: cutlass.Constexpr):
    if cutlass.const_expr("store" in ours):
        if threads.elect():
            tma.copy(atom, shared, places)
            tma.store_commit()
            tma.store_wait()
    else:
        cute.copy(atom, *partition(atom, shared, places))
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.kernel
def gemm(a, b, c, m, n, k, ours: cutlass.Constexpr):
    row, col, _ = cute.arch.block_idx()
    a_smem, b_smem, c_smem = shared_tile((M, K), 0), shared_tile((N, K), M * K), shared_tile((M, N), (M + N) * K)
    ready, first_warp = cute.arch.alloc_smem(Int64, 1, 8), cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0
    a_tiles = cute.local_tile(a.coordinates((m, k)), (M, K), (row, None))
    b_tiles = cute.local_tile(b.coordinates((n, k)), (N, K), (col, None))
    majors = (OperandMajorMode.K,) * 2
    op = warpgroup.MmaF16BF16Op(BFloat16, Float32, (64, N // 2, 16), warpgroup.OperandSource.SMEM, *majors)
    mma = cute.make_tiled_mma(op, (2, 1, 1))
    acc = cute.make_rmem_tensor(mma.partition_shape_C((M, N)), Float32)
    acc.fill(0)
    if thread() == 0:
        (mbarrier.init if cutlass.const_expr("barrier" in ours) else cute.arch.mbarrier_init)(ready, 2)
        cute.arch.mbarrier_init_fence()
    for step in range(cute.size(a_tiles, mode=[2])):
        cute.arch.sync_threads()
        if first_warp:
            load(a.atom, a_tiles[None, None, step], a_smem, ready, ours)
            load(b.atom, b_tiles[None, None, step], b_smem, ready, ours)
        wait(ready, step & 1)
        multiply(mma, acc, a_smem, b_smem, ours)
    stage(mma, acc, c_smem, ours)
    cute.arch.sync_threads()
    if first_warp:
        store(c.atom, c_smem, cute.local_tile(c.coordinates((m, n)), (M, N), (row, col)), ours)


@pytest.mark.parametrize("ours", [(), *((step,) for step in STEPS), STEPS], ids=lambda steps: "+".join(steps) or "none")
def test_primitives_replace_the_steps_of_a_cute_kernel(backend, ours):
    m, n, k = 200, 72, 264
    a, b = (small_integers((rows, k), torch.bfloat16, device=backend.device, seed=rows) for rows in (m, n))
    c = Guarded((m, n), torch.bfloat16, device=backend.device)
    uses = ((a, M, "load"), (b, N, "load"), (c.tensor, M, "store"))
    maps = [tensor_map.tiled(x, (64, rows), swizzle=128, atom_for=use) for x, rows, use in uses]
    run(gemm, *maps, m, n, k, ours, grid=(2, 2), block=256)
    assert_equal(c.tensor, a.double() @ b.double().T)
    c.check()


@cute.kernel
def copy_tiles(atom, places, map):
    tile, (row, col, _) = smem.tile(data(), map), cute.arch.block_idx()
    set_up_barriers(1)
    if thread() == 0:
        mbarrier.arrive_expect(barrier(), map.nbytes)
        tma.copy(atom, cute.local_tile(places, tile.shape, (row, col)), tile, barrier())
        wait(barrier())
        tma.store(map, (64 * col, 32 * row), tile)
        tma.store_commit()
        tma.store_wait()


@cute.jit
def launch_copy(source, destination, stream):
    layout = cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, cute.make_layout((32, 64), stride=(64, 1)))
    atom, places = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), source, layout, (32, 64))
    kernel = copy_tiles(atom, places, tensor_map.tiled(destination, (64, 32), swizzle=128))
    kernel.launch(grid=(*cute.ceil_div(source.shape, (32, 64)), 1), block=(32, 1, 1), smem=8192, stream=stream)


def compile_copy(arch, options=""):
    """The DSL's own launch, with an atom from the DSL and a map of a traced tensor."""
    matrices = [
        cute.runtime.make_fake_tensor(
            BFloat16, (cute.sym_int32(), cute.sym_int32()), (cute.sym_int64(divisibility=8), 1), assumed_align=16
        )
        for _ in range(2)
    ]
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return cute.compile(launch_copy, *matrices, stream, options=f"--enable-tvm-ffi --gpu-arch {arch} {options}")


def test_a_kernel_with_its_own_launch_compiles(tmp_path):
    ptx = compile_copy("sm_90a", f"--keep-ptx --dump-dir '{tmp_path}'").__ptx__
    assert ptx.count("cp.async.bulk.tensor.2d") == 2


@pytest.mark.backends(simulated=False)
def test_a_kernel_with_its_own_launch_runs(backend):
    source = small_integers((70, 136), torch.bfloat16, device=backend.device)
    destination = Guarded(source.shape, torch.bfloat16, device=backend.device)
    compile_copy(backend.arch)(source, destination.tensor)
    assert_equal(destination.tensor, source)
    destination.check()
