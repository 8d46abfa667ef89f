"""A complete TMA + WGMMA GEMM for Hopper: one warp loads, and two warpgroups multiply and store."""

import cutlass.cute as cute
import torch
from cutlass import BFloat16, Float32, Int32, Uint32, range_constexpr

import cute_kernels as ck
from cute_kernels.runtime.device import device_of
from primitives import matrix, mbarrier, smem, tensor_map, threads, tma, wgmma
from primitives.ring import Ring
from primitives.tensor_map import TensorMap

M, N, K, STAGES, WARPS = 128, 256, 64, 4, 8
STAGE_BYTES, STAGES_AT = 2 * (M + N) * K, 1024 + WARPS * 2 * 2048  # Barriers, two buffers a warp, then the stages.


@cute.jit
def store(c: TensorMap, acc: cute.Tensor, row: Int32, col: Int32, warp: Int32) -> None:
    """Send a warp's 16 rows out through its two buffers, 64 columns at a time."""
    lane, pieces = threads.lane_index(), cute.logical_divide(acc, 8)
    for box in range_constexpr(N // 64):
        buffer = smem.tile(smem.element(smem.dynamic(1024), 2 * warp + box % 2, c.nbytes), c)
        tma.store_wait(1)
        threads.sync_warp()
        for i in range_constexpr(4):
            place = cute.local_tile(buffer, (1, 8), (lane & 15, 2 * i + (lane >> 4)))
            matrix.store(place, pieces[None, 4 * box + i].load().to(BFloat16))
        tma.store_fence()
        threads.sync_warp()
        if threads.elect():
            tma.store(c, (col + 64 * box, row), buffer)
            tma.store_commit()


@cute.kernel
def kernel(a: TensorMap, b: TensorMap, c: TensorMap, tile_rows: Uint32, tiles: Int32, steps: Int32) -> None:
    ring, cursor, warp = Ring.at(smem.dynamic(), STAGES), Ring.start(), threads.warp_index()
    if warp < STAGES and threads.lane_index() == 0:
        ring.init_stage(warp, releases=WARPS)
        mbarrier.fence_init()
    threads.sync()
    acc, leader = cute.make_rmem_tensor(N // 2, Float32), threads.elect()
    for tile in range(cute.arch.block_idx()[0], tiles, cute.arch.grid_dim()[0]):
        row, col, used = Uint32(tile) % tile_rows * M, tile // tile_rows * N, cursor.stage
        if warp < WARPS:
            for step in range(steps):
                stage = smem.element(smem.dynamic(STAGES_AT), cursor.stage, STAGE_BYTES)
                a_half = cute.local_tile(smem.tile(stage, a), (64, K), (warp >> 2, 0))
                ring.wait_full(cursor)
                wgmma.fence()
                wgmma.mma(acc, a_half, smem.tile(stage + a.nbytes, b), accumulate=step > 0)
                wgmma.commit()
                wgmma.wait(1)  # The step before has ended, so its stage can be refilled.
                ring.release(used, when=leader & (step > 0))
                used, cursor = cursor.stage, ring.next(cursor)
            wgmma.wait(0, acc)
            ring.release(used, when=leader)
            store(c, acc, row + 16 * warp, col, warp)
        elif leader:
            for step in range(steps):
                stage = smem.element(smem.dynamic(STAGES_AT), cursor.stage, STAGE_BYTES)
                full, cursor = ring.acquire(cursor, STAGE_BYTES), ring.next(cursor)
                tma.load(stage, a, (step * K, row), full)
                tma.load(stage + a.nbytes, b, (step * K, col), full)
    tma.store_wait()


def gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b.T` for bfloat16 `a` (m, k) and `b` (n, k), where k and n are multiples of 8."""
    c = torch.empty(len(a), len(b), dtype=torch.bfloat16, device=a.device)
    maps = [tensor_map.tiled(x, (64, rows), swizzle=128) for x, rows in ((a, M), (b, N), (c, 16))]
    rows, cols, steps = -(-len(a) // M), -(-len(b) // N), -(-a.shape[1] // K)
    grid, shared = min(rows * cols, device_of(a=a).sm_count), STAGES_AT + STAGES * STAGE_BYTES
    ck.Launch(kernel, *maps, rows, rows * cols, steps, grid=grid, block=32 * WARPS + 32, shared_bytes=shared).run()
    return c
