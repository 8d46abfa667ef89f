"""How a warp of loaders puts its 16 keys of a block into a stage, from the fp8 cache.

Bulk copies bring the bytes of a *group* of eight keys to one of the warp's two buffers in spare memory. The warp widens
them from there, with eight lanes to a key, and then refills that buffer. Alone, a block has two groups for each block
of keys. In a cluster it has one, which it also writes to the other block through `st.async`.
"""

from dataclasses import dataclass
from typing import ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32

from cute_kernels.mla.hopper import shared
from cute_kernels.mla.hopper.shared import BODIES, WARPS, Section
from cute_kernels.mla.hopper.sources import Load, Named
from cute_kernels.mla.keys import RUN
from cute_kernels.mla.panels import ROPE, ROW_BYTES, swizzled, vector
from cute_kernels.mla.problem import QUANTISED_BYTES, ROPE_OFFSET, SCALE_GROUP, SCALES_OFFSET
from cute_kernels.mla.tiles import SPAN
from primitives import bulk, cluster, mbarrier, packed, smem, threads, tma

_GROUP = RUN // 2
_READ_AHEAD = 4
"""The panels whose bytes a lane holds before it writes the first."""


@dataclass(frozen=True)
class Group:
    """The warp's keys from `first` on, whose bytes are in this `buffer` once its barrier's phase of `parity` ends."""

    warp: Int32
    first: Int32
    buffer: Int32
    parity: Int32

    @staticmethod
    def of(load: Load, number: Int32 | int) -> "Group":
        """The `number`-th from the start of a block. The cursor of the tails counts the blocks, two to a lap."""
        count = load.stage.tail_at
        if load.sharers > 1:
            return Group(load.warp, cluster.rank() * _GROUP, count.stage ^ number, count.parity)
        return Group(load.warp, Int32(number * _GROUP), Int32(number), count.stage)

    @property
    def barrier(self) -> cute.Pointer:
        return shared.spare_barrier(2 * self.warp + self.buffer)

    def bytes(self, key: Int32) -> cute.Pointer:
        """Those of one of its eight keys."""
        return smem.element(shared.spare(), (2 * self.warp + self.buffer) * _GROUP + key, QUANTISED_BYTES)


@dataclass(frozen=True)
class Quantised(Named):
    bodies: ClassVar[int] = BODIES - 1
    fills: ClassVar[int] = WARPS
    shares: ClassVar[bool] = True

    @cute.jit
    def begin(self, load: Load) -> None:
        """Fill both buffers."""
        for number in cutlass.range(2 if load.sharers == 1 else cutlass.min(load.left, 2), unroll=1):
            slots = [load.slot(self.keys, ahead) for ahead in (0, load.sharers - 1)]
            self._fetch(Group.of(load, number), Int32(cutlass.select_(number == 0, *slots)))

    @cute.jit
    def load(self, load: Load) -> None:
        load.describe_slots(load.slot(self.keys))
        load.stage.tail.wait_empty()
        for number in cutlass.range(2 // load.sharers, unroll=1):
            group, lane = Group.of(load, number), threads.lane_index()
            mbarrier.wait(group.barrier, group.parity, name="the barrier of a group of fp8 keys")
            for half in cutlass.range(2, unroll=1):
                # Keys that are four apart lie in different banks.
                _widen(load, group, 2 * half + (lane >> 4) + (lane >> 1 & 4))
            if number == 2 // load.sharers - 1:
                _announce(load)
            threads.sync_warp()
            if load.left > load.sharers:
                self._fetch(group, load.slot(self.keys, load.sharers))

    @cute.jit
    def _fetch(self, group: Group, slot: Int32) -> None:
        """Start filling a group's buffer, from the slots of the warp's keys that the lanes have."""
        key = threads.lane_index() - group.first
        own = Boolean(cutlass.Uint32(key) < _GROUP)
        count = cute.arch.popc(cute.arch.vote_ballot_sync(own & (slot >= 0)))
        if count < _GROUP:
            if own & (slot < 0):
                for unit in cutlass.range(QUANTISED_BYTES // 16, unroll=1):
                    vector(smem.element(group.bytes(key), unit, 16)).fill(0)
            tma.store_fence()
            threads.sync_warp()
        if threads.elect():
            mbarrier.arrive_expect(group.barrier, count * QUANTISED_BYTES)
        if own & (slot >= 0):
            source = self.keys.address(self.keys.offset(slot))
            bulk.copy(group.bytes(key), source, QUANTISED_BYTES, barrier=group.barrier, policy=self.policy)
        threads.sync_warp()


def _widen(load: Load, group: Group, key: Int32) -> None:
    """This lane's unit of each panel of a key."""
    unit, start = threads.lane_index() & 7, group.bytes(key)
    scales = vector(start + SCALES_OFFSET, Float32).load().to(BFloat16)
    narrow = smem.tensor(smem.element(start, unit, 8), Int32, (2, ROPE), (1, SPAN // 4))
    words = [narrow[None, panel].load() for panel in range(_READ_AHEAD)]
    for section in load.stage.sections:
        first = swizzled(section.start, load.warp * RUN + group.first + key, unit)
        for panel, offset in section.panels(load.panels):
            if panel + _READ_AHEAD < ROPE:
                words.append(narrow[None, panel + _READ_AHEAD].load())
            if panel == ROPE:
                values = vector(smem.element(start + ROPE_OFFSET, unit, 16), BFloat16).load()
            else:
                values = packed.scale_e4m3(words[panel], scales[panel * SPAN // SCALE_GROUP])
            vector(first + offset, BFloat16).store(values)
            if load.sharers > 1:
                cluster.store_async(cluster.peer(first + offset), values, cluster.peer(section.full))


def _announce(load: Load) -> None:
    tma.store_fence()
    threads.sync_warp()
    for section in load.stage.sections:
        _arrive(load, section)


@cute.jit
def _arrive(load: Load, section: Section) -> None:
    """For the warp's own writes, expecting those of the same warp of the other block."""
    if threads.elect():
        mbarrier.arrive_expect(section.full, (load.sharers - 1) * _GROUP * len(section.panels(load.panels)) * ROW_BYTES)
