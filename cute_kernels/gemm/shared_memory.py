"""How a block of the TMA kernels divides its shared memory."""

import functools
from dataclasses import dataclass

from cute_kernels.gemm.cluster_sum import inbox_bytes
from cute_kernels.gemm.config import MAX_STAGES, GemmConfig, Tiling
from cute_kernels.gemm.epilogue import buffer_bytes, subtiles
from cute_kernels.indexing import round_up

SHARED_BYTES = 227 * 1024
BARRIER_BYTES = 1024


@dataclass(frozen=True)
class SharedMemory:
    """A block's shared memory: barriers, the epilogue's staging buffers, the stages, and the inbox of a split."""

    buffers: int
    stages_offset: int
    stage_bytes: int
    inbox_bytes: int

    @staticmethod
    @functools.cache
    def of(tiling: Tiling, out_itemsize: int, cluster_split: int, more: int = 0, reserved: int = 0) -> "SharedMemory":
        """A stage has `more` bytes than the tiling's own. `reserved` bytes count as part of the inbox."""
        pieces, warps = subtiles(tiling.warpgroup_rows, tiling.cols, out_itemsize), 4 * tiling.warpgroups
        stage_bytes = tiling.stage_bytes + more
        single, double = (
            BARRIER_BYTES + round_up(count * warps * buffer_bytes(tiling.cols, out_itemsize), 1024) for count in (1, 2)
        )
        # A second staging buffer is worth less than a stage.
        room = SHARED_BYTES - reserved
        free = (room - double) // stage_bytes == (room - single) // stage_bytes
        buffers = 2 if len(pieces) > 1 and (free or tiling.sums_in_cluster) else 1
        inbox = inbox_bytes(len(pieces) * warps, pieces[0].width, cluster_split)
        return SharedMemory(buffers, double if buffers == 2 else single, stage_bytes, inbox + reserved)

    def stages_within(self, nbytes: int) -> int:
        return min(MAX_STAGES, (nbytes - self.stages_offset - self.inbox_bytes) // self.stage_bytes)


def fit_stages(config: GemmConfig, room: int) -> int:
    """The stages that `config` gets where there is `room` for this many."""
    if room < 2:
        raise ValueError(f"config is {config}, whose stages do not fit in shared memory; use a smaller tile or depth")
    return min(config.stages, room)
