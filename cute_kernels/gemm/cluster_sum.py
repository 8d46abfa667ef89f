"""Split-K inside a cluster: partial sums travel through distributed shared memory and are added in a fixed order."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from cute_kernels.gemm.config import MAX_STAGES
from cute_kernels.gemm.epilogue import ROWS, Subtile
from cute_kernels.indexing import Divisor, ceil_div
from primitives import cluster, mbarrier, smem, threads
from primitives.ring import Ring

_WARP_BYTES = 32 * 16


def inbox_bytes(pieces: int, width: int, splits: int) -> int:
    """The shared memory in which a block receives its share of `pieces` subtiles of up to `width` columns."""
    return ceil_div(pieces, splits) * (splits - 1) * ROWS * width * 4


@dataclass(frozen=True)
class ClusterSum:
    """Every subtile of every warp is a piece, owned by one of the blocks that share the tile; the others send theirs.

    A block's inbox, from byte `offset` of its shared memory, has a slot for each sender of each piece that it owns.
    Each warp has a barrier for what the warps of the same number send it.
    """

    splits: Divisor
    offset: Int32
    warps: Constexpr[int]
    width: Constexpr[int]

    def _barrier(self, warp: Int32) -> cute.Pointer:
        return mbarrier.at(smem.dynamic(Ring.nbytes(MAX_STAGES))) + warp

    def _slot(self, piece: Int32, sender: Int32) -> cute.Pointer:
        """This lane's first 16 bytes of a slot; the next are `_WARP_BYTES` further on."""
        slot = (piece * (self.splits.value - 1) + sender) * (ROWS * self.width * 4)
        return smem.element(smem.dynamic(), ((self.offset + slot) >> 4) + threads.lane_index(), 16)

    def _place(self, subtile: Subtile, warp: Int32) -> tuple[Int32, Int32]:
        """The piece's number in its owner's inbox, and the owner."""
        return self.splits.divmod(subtile.index * self.warps + warp)

    def owns(self, subtile: Subtile, warp: Int32) -> Boolean:
        return self._place(subtile, warp)[1] == cute.arch.block_idx()[2]

    def set_up(self, warp: Int32) -> None:
        """One thread of each warp: initialise that warp's barrier."""
        mbarrier.init(self._barrier(warp), 1)

    @cute.jit
    def exchange(self, acc: cute.Tensor, subtiles: Constexpr[list[Subtile]], warp: Int32, sharers: Int32) -> None:
        """Send the subtiles that other blocks own, and wait for the sums that they send."""
        mine, barrier, expected = cute.arch.block_idx()[2], self._barrier(warp), Int32(0)
        for subtile in subtiles:
            piece, owner = self._place(subtile, warp)
            if owner == mine:
                expected += ROWS * subtile.width * 4
            else:
                block = cluster.rank() + (owner - mine) * sharers
                slot, signal = self._slot(piece, mine - Int32(mine > owner)), cluster.peer(barrier, block)
                for i in cutlass.range_constexpr(subtile.width // 8):
                    quad = cute.make_tensor(acc.iterator + (subtile.start + 4 * i), cute.make_layout(4))
                    cluster.store_async(cluster.peer(slot + i * _WARP_BYTES, block), quad, signal)
        if threads.elect():
            mbarrier.arrive_expect(barrier, expected * (self.splits.value - 1))
        mbarrier.wait(barrier, 0)

    @cute.jit
    def total(self, sums: cute.TensorSSA, subtile: Constexpr[Subtile], warp: Int32) -> cute.TensorSSA:
        """The complete sums of a subtile that this block owns."""
        piece = self._place(subtile, warp)[0]
        layout = cute.make_layout((4, subtile.width // 8), stride=(1, _WARP_BYTES // 4))
        for sender in cutlass.range(self.splits.value - 1, unroll=1):
            slot = cute.recast_ptr(self._slot(piece, sender), dtype=sums.dtype)
            sums = sums + cute.make_tensor(slot, layout).load().reshape(sums.shape)
        return sums
