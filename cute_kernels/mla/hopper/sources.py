"""The three ways in which a warp of loaders puts its 16 keys of a block into a stage. A missing key becomes zeros.

In a cluster, each block fetches half of the keys and writes them to both.
"""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Constexpr, Float32, Int32, Int64, Uint32

from cute_kernels.mla.hopper.shared import ROPE, ROW_BYTES, TAIL, WARPS, Section, Stage, swizzled
from cute_kernels.mla.hopper.tune import T, mark
from cute_kernels.mla.keys import MISSING, NOWHERE, RUN, Indexed, Paged, Run
from cute_kernels.mla.problem import ROPE_OFFSET, SCALE_GROUP, SCALES_OFFSET
from cute_kernels.mla.tiles import SPAN, Place
from primitives import cache, cluster, cp_async, mbarrier, memory, packed, smem, threads, tma

Entry: TypeAlias = Int32 | Int64


def _policy() -> int | None:
    return [None, cache.EVICT_FIRST, cache.EVICT_LAST][T.policy]


@dataclass(frozen=True)
class Load:
    """A warp's keys from `position` on, of which those before `end` exist. All queries see those before `visible`."""

    stage: Stage
    warp: Int32
    tile: Place
    position: Int32
    end: Int32
    visible: Int32
    panels: Constexpr[int]
    sharers: Constexpr[int]
    at: tuple[Int32, Int32]

    @property
    def own_keys(self) -> int:
        """How many of the warp's keys this block gathers."""
        return RUN // self.sharers

    @property
    def first_own(self) -> Int32 | int:
        return cluster.rank() * self.own_keys if self.sharers > 1 else 0

    def describe(self, position: Int32, visible: Int32 | int) -> None:
        """Wait for the stage's body, and tell the scorers the position of each lane's key."""
        self.stage.body.wait_empty()
        self.stage.positions[self.warp * RUN + _key()] = position
        self.stage.masked[self.warp] = Int32(cute.arch.vote_any_sync(position >= visible))

    def offsets(self, keys: Indexed, entry: Entry) -> Int64:
        """Describe keys that are named one by one, and return the offset of each lane's."""
        slot = keys.slot(entry, self.position + _key(), self.end)
        offset = keys.offset(slot)
        self.describe(Int32(cutlass.select_(slot < 0, NOWHERE, 0)), 1)
        return offset

    @cute.jit
    def finish(self, section: Section) -> None:
        """Arrive for the warp's own writes, and expect the keys that the other block gathers."""
        threads.sync_warp()
        if threads.elect():
            if cutlass.const_expr(self.sharers > 1):
                mbarrier.arrive_expect(section.full, self.own_keys * len(section.panels(self.panels)) * ROW_BYTES)
            else:
                mbarrier.arrive(section.full)


def _key() -> Int32:
    """The one of its warp's keys that a lane looks up."""
    return threads.lane_index() & (RUN - 1)


def _of_key(offsets: Int64, key: Int32) -> tuple[Int64, Int32]:
    """The offset that a lane has looked up, and how many bytes of each 16 to read there."""
    low, high = (threads.shuffle(Uint32(offsets >> shift), key) for shift in (0, 32))
    return Int64(high) << 32 | Int64(low), Int32(cutlass.select_(low & MISSING != 0, 0, 16))


@dataclass(frozen=True)
class Pages:
    """A paged cache, through TMA."""

    keys: Paged
    lag: ClassVar[int] = 0

    def fills(self, sharers: int) -> int:
        return WARPS

    def prefetch_map(self) -> None:
        tma.prefetch_map(self.keys.map)

    def fetch(self, tile: Place, position: Int32, end: Int32) -> Entry:
        return self.keys.fetch(tile, position, end)

    def load(self, load: Load, entry: Entry, following: Entry) -> None:
        run = self.keys.run(entry, load.tile, load.position, load.end)
        load.describe(run.position(_key()), load.visible)
        self._copy(load, run, load.stage.body)
        mark(11, load.at[0], load.at[1])
        if T.prefetch == 1:
            self._prefetch(load, run, TAIL)
        load.stage.tail.wait_empty()
        mark(12, load.at[0], load.at[1])
        self._copy(load, run, load.stage.tail)
        if T.prefetch == 2:
            ahead = self.keys.run(following, load.tile, load.position + 64, load.end)
            self._prefetch(load, ahead, tuple(range(load.panels)))

    @cute.jit
    def _copy(self, load: Load, run: Run, section: Section) -> None:
        panels, rows = section.panels(load.panels), smem.element(section.start, load.warp, RUN * ROW_BYTES)
        threads.sync_warp()
        if threads.elect():
            mbarrier.arrive_expect(section.full, len(panels) * self.keys.map.nbytes)
            if load.sharers == 1 or (load.warp & 1) == cluster.rank():
                for panel, offset in panels:
                    at, everyone = (panel * SPAN, *run.coordinates), 3 if load.sharers > 1 else None
                    tma.load(rows + offset, self.keys.map, at, section.full, multicast=everyone, policy=_policy())

    @cute.jit
    def _prefetch(self, load: Load, run: Run, panels: Constexpr[tuple[int, ...]]) -> None:
        """A tail is free too late to wait for memory, so it is brought into L2 with its body."""
        if load.sharers == 1 or (load.warp & 1) == cluster.rank():
            if threads.elect():
                for panel in panels:
                    tma.prefetch(self.keys.map, (panel * SPAN, *run.coordinates))


@dataclass(frozen=True)
class _OneByOne:
    keys: Indexed

    def prefetch_map(self) -> None:
        pass

    def fetch(self, tile: Place, position: Int32, end: Int32) -> Entry:
        return self.keys.fetch(tile, position + _key(), end)


@dataclass(frozen=True)
class Gathered(_OneByOne):
    """16-bit keys, through `cp.async` with eight lanes to a key."""

    lag: ClassVar[int] = 0

    def fills(self, sharers: int) -> int:
        return WARPS + 32 * WARPS

    def load(self, load: Load, entry: Entry, following: Entry) -> None:
        offsets = load.offsets(self.keys, entry)
        self._copy(load, offsets, load.stage.body)
        if T.prefetch:
            line = TAIL[0] + (threads.lane_index() >> 4)
            memory.prefetch(self.keys.address(offsets, line * ROW_BYTES))
        mark(11, load.at[0], load.at[1])
        load.stage.tail.wait_empty()
        mark(12, load.at[0], load.at[1])
        self._copy(load, offsets, load.stage.tail)

    def _copy(self, load: Load, offsets: Int64, section: Section) -> None:
        lane = threads.lane_index()
        for first in range(0, RUN, 4):
            key = first + (lane >> 3)
            place, valid = _of_key(offsets, key)
            source = self.keys.address(place, 16 * (lane & 7))
            target = swizzled(section.start, load.warp * RUN + key, lane & 7)
            for panel, offset in section.panels(load.panels):
                cp_async.copy(target + offset, source + panel * ROW_BYTES, valid=valid, policy=_policy(), l2_fetch=T.l2)
        cp_async.arrive(section.full)
        load.finish(section)


@dataclass(frozen=True)
class Quantised(_OneByOne):
    """fp8 keys, with four lanes to a key. Each lane copies 16 values to where half of them belong, and widens them.

    So the bytes on their way take neither registers nor shared memory of their own, and a block is widened while the
    next one arrives. A key's scales wait beside the lane's last values in each section.
    """

    lag: ClassVar[int] = 1

    def fills(self, sharers: int) -> int:
        return WARPS

    @cute.jit
    def overlap(self, load: Load, entry: Entry, starts: Boolean, previous: Stage, ends: Boolean, at: tuple) -> None:
        """Start copying a block if there is one, and widen the `previous` block if there is one."""
        if starts:
            self._copy(load, load.offsets(self.keys, entry), load.stage.body)
        cp_async.commit()
        mark(11, *at)
        if ends:
            cp_async.wait(2)
            mark(12, *at)
            _widen(load, previous.body)
            mark(15, *at)
            cp_async.wait(1)
            _widen(load, previous.tail)
        if starts:
            load.stage.tail.wait_empty()
            self._copy(load, self.keys.offset(self.keys.slot(entry, load.position + _key(), load.end)), load.stage.tail)
        cp_async.commit()

    @cute.jit
    def _copy(self, load: Load, offsets: Int64, section: Section) -> None:
        quarter, panels = threads.lane_index() & 3, section.panels(ROPE)
        for first in cutlass.range(0, load.own_keys, 8, unroll=1):
            key = load.first_own + first + (threads.lane_index() >> 2)
            (place, valid), units = _of_key(offsets, key), _units(load, section, key)
            values, scales = self.keys.address(place, 16 * quarter), self.keys.address(place, SCALES_OFFSET)
            for panel, offset in panels:
                cp_async.copy(units[0] + offset, values + panel * SPAN, valid=valid, l2_fetch=T.l2)
            cp_async.copy(units[1] + panels[-1][1], scales, valid=valid, l2_fetch=T.l2)
            for half, unit in enumerate(_rope_units(load, section, key)):
                rope = self.keys.address(place, 32 * quarter) + (ROPE_OFFSET + 16 * half)
                cp_async.copy(unit, rope, valid=valid, l2_fetch=T.l2)


def _units(load: Load, section: Section, key: Int32) -> list[cute.Pointer]:
    """This lane's two units of a key in the section's first panel."""
    quarter = threads.lane_index() & 3
    return [swizzled(section.start, load.warp * RUN + key, 2 * quarter + half) for half in range(2)]


def _rope_units(load: Load, section: Section, key: Int32) -> list[cute.Pointer]:
    offsets = [offset for panel, offset in section.panels(load.panels) if panel == ROPE]
    return [unit + offset for offset in offsets for unit in _units(load, section, key)]


@cute.jit
def _widen(load: Load, section: Section) -> None:
    for first in cutlass.range(0, load.own_keys, 8, unroll=1):
        _widen_key(load, section, load.first_own + first + (threads.lane_index() >> 2))
    tma.store_fence()
    load.finish(section)


def _widen_key(load: Load, section: Section, key: Int32) -> None:
    """Each panel's bytes are read before the panel before it is written, so that the two overlap."""
    units, panels = _units(load, section, key), section.panels(ROPE)
    ahead, scales = _vector(units[0]).load(), _vector(units[1] + panels[-1][1], Float32).load().to(BFloat16)
    for i, (panel, offset) in enumerate(panels):
        words, scale = ahead, scales[panel * SPAN // SCALE_GROUP]
        if i + 1 < len(panels):
            ahead = _vector(units[0] + panels[i + 1][1]).load()
        for half, unit in enumerate(units):
            values = packed.scale_e4m3([words[2 * half], words[2 * half + 1]], scale)
            _vector(unit + offset, BFloat16).store(values)
            if load.sharers > 1:
                cluster.store_async(cluster.peer(unit + offset), values, cluster.peer(section.full))
    if load.sharers > 1:
        for unit in _rope_units(load, section, key):
            cluster.store_async(cluster.peer(unit), _vector(unit).load(), cluster.peer(section.full))


def _vector(unit: cute.Pointer, dtype: type[cutlass.Numeric] = Int32) -> cute.Tensor:
    return smem.tensor(unit, dtype, (128 // dtype.width,), (1,))


Source = Pages | Gathered | Quantised
