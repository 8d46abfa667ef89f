"""The fused kernel on Blackwell, where the hidden rows stay in tensor memory. Simulated, not run on hardware.

Tensor memory holds the first product's sums, then the same in 16 bits as the second product's first operand, and two
chunks of output. Draining the first sums is what fills that operand, so their release tells the MMA thread of both.
The next tile's first product runs while this tile's last chunks are stored.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.gemm.chained.chain import CHUNK, TILE_ROWS, Chain, Stages
from cute_kernels.gemm.epilogue import Corner, subtiles
from cute_kernels.gemm.tensor_memory import MMA_WARP, THREADS, TMA_WARP, Accumulators, Allocation, first_row
from cute_kernels.runtime.launch import Launch
from primitives import grid, mbarrier, tcgen05, threads, tmem
from primitives.ring import Cursor, Ring


def launch(chain: Chain) -> Launch:
    blocks, shared_bytes = chain.scheduler.grid, chain.inputs.end
    return Launch(blackwell_chained_gemm, chain, grid=blocks, block=THREADS, shared_bytes=shared_bytes, dependent=True)


@cute.kernel
def blackwell_chained_gemm(chain: Chain) -> None:
    warp, first = threads.warp_index(), Accumulators(0, chain.width, 1)
    second = Accumulators(first.end, CHUNK, index=1)
    allocation = Allocation(second.end + chain.width // 2, 1)
    if warp == 0:
        chain.set_up(1)
        if threads.elect():
            first.set_up()
            second.set_up()
        mbarrier.fence_init()
    roles = Roles(chain, first, second, allocation.take(warp))
    if warp == TMA_WARP:
        if threads.elect():
            chain.produce()
    elif warp == MMA_WARP:
        if threads.elect():
            roles.multiply()
    else:
        roles.drain(warp)
    allocation.free(roles.memory, warp)


def _wait_for(stages: Stages, cursor: Cursor) -> cute.Pointer:
    stages.ring.wait_full(cursor)
    tcgen05.fence_after_sync()
    return stages.at(cursor.stage)


def _release(stages: Stages, cursor: Cursor) -> Cursor:
    tcgen05.commit(stages.ring.empty(cursor.stage))
    return stages.ring.next(cursor)


@dataclass(frozen=True)
class Roles:
    chain: Chain
    first: Accumulators
    second: Accumulators
    memory: cute.Pointer

    @cute.jit
    def multiply(self) -> None:
        """One thread."""
        chain, scheduler, first, second = self.chain, self.chain.scheduler, self.first, self.second
        hidden = tmem.operand(tmem.at(self.memory, column=second.end), (TILE_ROWS, chain.width), chain.a.map.dtype)
        unit, inputs, weights, tile, chunk = scheduler.first_unit(), *(Ring.start() for _ in range(4))
        while unit < scheduler.units:
            for step in cutlass.range(scheduler.work(unit).steps, unroll=1):
                a = chain.a.tile(_wait_for(chain.inputs, inputs), TILE_ROWS)
                b = chain.b.tile(_wait_for(chain.weights, weights), chain.width)
                tcgen05.mma(first.buffer(self.memory, tile), a, b, accumulate=step > 0)
                inputs, weights = _release(chain.inputs, inputs), _release(chain.weights, weights)
            first.publish(tile)
            tile = first.ring.next(tile)
            first.wait_empty(tile)
            for _ in cutlass.range(chain.chunks, unroll=1):
                second.wait_empty(chunk)
                c = chain.c.tile(_wait_for(chain.weights, weights), CHUNK)
                tcgen05.mma(second.buffer(self.memory, chunk), hidden, c, accumulate=False)
                weights = _release(chain.weights, weights)
                second.publish(chunk)
                chunk = second.ring.next(chunk)
            unit, weights = unit + scheduler.clusters, chain.rewind(weights)

    @cute.jit
    def drain(self, warp: Int32) -> None:
        chain, scheduler = self.chain, self.chain.scheduler
        unit, tile, chunk = scheduler.first_unit(), Ring.start(), Ring.start()
        grid.wait_for_previous()
        while unit < scheduler.units:
            work = scheduler.work(unit)
            self._activate(tile, warp)
            for i in cutlass.range(chain.chunks, unroll=1):
                corner = Corner(work.row + first_row(warp), i * CHUNK, work.batch)
                chain.epilogue.write(self.second.wait_full(self.memory, chunk, warp), 64, CHUNK, corner, warp)
                self.second.release(chunk)
                chunk = self.second.ring.next(chunk)
            unit, tile = unit + scheduler.clusters, self.first.ring.next(tile)
        chain.epilogue.drain()

    def _activate(self, tile: Cursor, warp: Int32) -> None:
        """Two neighbouring sums round into one column, which turns the 16x256b layout into 16x128b."""
        sums = self.first.wait_full(self.memory, tile, warp)
        for subtile in subtiles(64, self.chain.width, 2):
            target = tmem.at(self.memory, lane=first_row(warp), column=self.second.end + subtile.col // 2)
            tmem.store(target, self.chain.hidden(sums.read(subtile), subtile), shape="16x128b")
        tmem.wait_store()
        self.first.release(tile)
