"""The fused kernel on Hopper: each of two warpgroups keeps 64 hidden rows in registers, as WGMMA's first operand."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.gemm.chained.chain import CHUNK, STORING_WARPS, Chain
from cute_kernels.gemm.epilogue import ROWS, Corner, Registers, subtiles
from cute_kernels.gemm.scheduler import Work
from cute_kernels.runtime.launch import Launch
from primitives import grid, mbarrier, threads, wgmma
from primitives.ring import Cursor, Ring

Cursors = tuple[Cursor, Cursor]


def launch(chain: Chain) -> Launch:
    blocks, shared_bytes = chain.scheduler.grid, chain.inputs.end
    return Launch(hopper_chained_gemm, chain, grid=blocks, block=384, shared_bytes=shared_bytes, dependent=True)


@cute.kernel
def hopper_chained_gemm(chain: Chain) -> None:
    warp = threads.warp_index()
    if warp == 0:
        chain.set_up(STORING_WARPS)
        mbarrier.fence_init()
    threads.sync()
    if warp >= STORING_WARPS:
        threads.shrink_registers(40)
        if warp == STORING_WARPS:
            if threads.elect():
                chain.produce()
    else:
        threads.grow_registers(232)
        _consume(chain, warp)


@cute.jit
def _consume(chain: Chain, warp: Int32) -> None:
    scheduler, inputs, weights = chain.scheduler, Ring.start(), Ring.start()
    unit = scheduler.first_unit()
    grid.wait_for_previous()
    while unit < scheduler.units:
        work = scheduler.work(unit)
        hidden = cute.make_rmem_tensor(chain.width // 2, chain.a.map.dtype)
        inputs, weights = _first_product(chain, hidden, work, (inputs, weights), warp)
        for chunk in cutlass.range(chain.chunks, unroll=1):
            _second_product(chain, hidden, weights, Corner(work.row + warp * ROWS, chunk * CHUNK, work.batch), warp)
            weights = chain.weights.ring.next(weights)
        weights = chain.rewind(weights)
        unit += scheduler.clusters
    chain.epilogue.drain()


@cute.jit
def _first_product(chain: Chain, hidden: cute.Tensor, work: Work, at: Cursors, warp: Int32) -> Cursors:
    acc = cute.make_rmem_tensor(chain.width // 2, Float32)
    # With the first step apart, the assembler sees that these registers are free during the second product.
    _multiply(chain, acc, at, warp, accumulate=False)
    for _ in cutlass.range(work.steps - 1, unroll=1):
        _multiply(chain, acc, _next(chain, at), warp, accumulate=True)
        wgmma.wait(1)
        _release(chain, at)
        at = _next(chain, at)
    wgmma.wait(0, acc)
    _release(chain, at)
    for subtile in subtiles(64, chain.width, 2):
        subtile.of(hidden).store(chain.hidden(subtile.of(acc).load(), subtile))
    return _next(chain, at)


def _next(chain: Chain, at: Cursors) -> Cursors:
    return chain.inputs.ring.next(at[0]), chain.weights.ring.next(at[1])


def _release(chain: Chain, at: Cursors) -> None:
    for stages, cursor in zip((chain.inputs, chain.weights), at, strict=True):
        stages.ring.release(cursor.stage, when=threads.lane_index() == 0)


def _multiply(chain: Chain, acc: cute.Tensor, at: Cursors, warp: Int32, *, accumulate: bool) -> None:
    a = chain.a.tile(chain.inputs.at(at[0].stage), 64, warp >> 2)
    b = chain.b.tile(chain.weights.at(at[1].stage), chain.width)
    chain.inputs.ring.wait_full(at[0])
    chain.weights.ring.wait_full(at[1])
    wgmma.fence()
    wgmma.mma(acc, a, b, accumulate=accumulate)
    wgmma.commit()


def _second_product(chain: Chain, hidden: cute.Tensor, at: Cursor, corner: Corner, warp: Int32) -> None:
    """Multiply and store one chunk of the output."""
    acc = cute.make_rmem_tensor(CHUNK // 2, Float32)
    chain.weights.ring.wait_full(at)
    wgmma.fence(hidden)
    wgmma.mma(acc, hidden, chain.c.tile(chain.weights.at(at.stage), CHUNK), accumulate=False)
    wgmma.commit()
    wgmma.wait(0, acc)
    chain.weights.ring.release(at.stage, when=threads.lane_index() == 0)
    chain.epilogue.write(Registers(acc), 64, CHUNK, corner, warp)
