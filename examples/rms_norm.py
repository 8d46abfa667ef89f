"""A residual add fused with RMSNorm, over TMA tiles: each row is read once, and stays in shared memory."""

import cutlass.cute as cute
import torch
from cutlass import Float32, Int32

import cute_kernels as ck
from primitives import mbarrier, smem, tensor_map, threads, tma
from primitives.tensor_map import TensorMap

ROWS, WIDTH = 4, 256  # A block takes 4 rows, one for each warp, in boxes that give each lane 8 elements.


def tiles(box: Int32, x: TensorMap, weight: TensorMap) -> list[cute.Tensor]:
    """One box of x, of the residual and of the weight. They lie side by side, after the barrier."""
    start = smem.element(smem.dynamic(128), box, 2 * x.nbytes + weight.nbytes)
    return [smem.tile(start, x), smem.tile(start + x.nbytes, x), smem.tile(start + 2 * x.nbytes, weight)]


@cute.kernel
def kernel(x: TensorMap, residual: TensorMap, weight: TensorMap, y: TensorMap, h: TensorMap, n: Int32, eps: Float32):
    loaded, row, boxes = mbarrier.at(smem.dynamic()), ROWS * cute.arch.block_idx()[0], cute.ceil_div(n, WIDTH)
    warp, lane, leader = threads.warp_index(), threads.lane_index(), cute.arch.thread_idx()[0] == 0
    if leader:
        mbarrier.init(loaded, 1)
        mbarrier.fence_init()
        mbarrier.arrive_expect(loaded, boxes * (2 * x.nbytes + weight.nbytes))
        for box in range(boxes):
            for tile, map, first in zip(tiles(box, x, weight), (x, residual, weight), (row, row, 0), strict=True):
                tma.load(tile, map, (box * WIDTH, first), loaded)
    threads.sync()
    mbarrier.wait(loaded, 0)

    squares = Float32(0)
    for box in range(boxes):  # What lies outside the tensors was loaded as zeros, so the edges need no code.
        xs, hs, _ = (cute.local_tile(tile, (1, 8), (warp, lane)) for tile in tiles(box, x, weight))
        hs.store(xs.load() + hs.load())
        values = hs.load().to(Float32)
        squares += (values * values).reduce(cute.ReductionOp.ADD, 0.0, 0)
    scale = cute.rsqrt(cute.arch.warp_reduction_sum(squares) / n + eps)
    for box in range(boxes):
        x_tile, h_tile, weights = tiles(box, x, weight)
        ys, hs, ws = (cute.local_tile(t, (1, 8), (i, lane)) for t, i in ((x_tile, warp), (h_tile, warp), (weights, 0)))
        ys.store((hs.load().to(Float32) * scale * ws.load().to(Float32)).to(x.dtype))

    tma.store_fence()
    threads.sync()
    if leader:
        for box in range(boxes):
            y_tile, h_tile, _ = tiles(box, x, weight)
            tma.store(y, (box * WIDTH, row), y_tile)
            tma.store(h, (box * WIDTH, row), h_tile)
        tma.store_commit()
        tma.store_wait()


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """`rms_norm(h) * weight` and `h = x + residual`, for 16-bit (m, n) matrices; n is a multiple of 8 up to 12,800."""
    if residual.shape != x.shape or weight.shape != x.shape[1:] or not x.dtype == residual.dtype == weight.dtype:
        raise ValueError("pass x and residual of one shape, and a weight for each column, all of one type")
    (m, n), y, h = x.shape, x.new_empty(x.shape), x.new_empty(x.shape)
    xs, rs, ys, hs = (tensor_map.tiled(t, (WIDTH, ROWS)) for t in (x, residual, y, h))
    ws = tensor_map.tiled(weight[None], (WIDTH, 1))
    shared = 128 + -(-n // WIDTH) * (2 * xs.nbytes + ws.nbytes)
    ck.Launch(kernel, xs, rs, ws, ys, hs, n, eps, grid=-(-m // ROWS), block=32 * ROWS, shared_bytes=shared).run()
    return y, h
