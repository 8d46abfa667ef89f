"""The three ways in which a warp of loaders puts its 16 keys of a block into a stage. A missing key becomes zeros.

In a cluster, each block fetches half of the keys and writes them to both.
"""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Constexpr, Float32, Int32, Int64, Uint32

from cute_kernels.mla.hopper import shared
from cute_kernels.mla.hopper.shared import BODIES, ROPE, ROW_BYTES, TAIL, WARPS, Section, Stage, swizzled
from cute_kernels.mla.hopper.tune import T, mark
from cute_kernels.mla.keys import MISSING, NOWHERE, RUN, Indexed, Paged, Run
from cute_kernels.mla.problem import BLOCK, QUANTISED_BYTES, ROPE_OFFSET, SCALE_GROUP, SCALES_OFFSET
from cute_kernels.mla.tiles import SPAN, Place
from primitives import bulk, cache, cluster, cp_async, mbarrier, memory, packed, smem, threads, tma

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
    bodies: ClassVar[int] = BODIES

    def fills(self, sharers: int) -> int:
        return WARPS

    def prefetch_map(self) -> None:
        tma.prefetch_map(self.keys.map)

    def fetch(self, tile: Place, position: Int32, end: Int32) -> Entry:
        return self.keys.fetch(tile, position, end)

    def begin(self, load: Load, entry: Entry) -> None:
        pass

    def load(self, load: Load, entry: Entry, following: Entry, more: Boolean) -> None:
        run = self.keys.run(entry, load.tile, load.position, load.end)
        load.describe(run.position(_key()), load.visible)
        if T.prefetch == 2:
            self._prefetch(load, run, TAIL)
        self._copy(load, run, load.stage.body)
        mark(11, load.at[0], load.at[1])
        if T.prefetch == 1:
            self._prefetch(load, run, TAIL)
        load.stage.tail.wait_empty()
        mark(12, load.at[0], load.at[1])
        self._copy(load, run, load.stage.tail)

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

    bodies: ClassVar[int] = BODIES

    def fills(self, sharers: int) -> int:
        return WARPS + 32 * WARPS

    def begin(self, load: Load, entry: Entry) -> None:
        pass

    def load(self, load: Load, entry: Entry, following: Entry, more: Boolean) -> None:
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
    """fp8 keys. Bulk copies bring each warp's bytes to spare memory, where it widens them with eight lanes to a key.

    The keys come in groups of eight, each with its own barrier. Once a group is widened, the next block's is fetched.
    """

    bodies: ClassVar[int] = BODIES - 1

    def fills(self, sharers: int) -> int:
        return WARPS

    @cute.jit
    def begin(self, load: Load, entry: Entry) -> None:
        offsets = self.keys.offset(self.keys.slot(entry, load.position + _key(), load.end))
        for group in cutlass.range(load.own_keys // _GROUP, unroll=1):
            self._fetch(load, offsets, load.first_own + group * _GROUP)

    @cute.jit
    def load(self, load: Load, entry: Entry, following: Entry, more: Boolean) -> None:
        load.offsets(self.keys, entry)
        load.stage.tail.wait_empty()
        mark(11, load.at[0], load.at[1])
        for group in cutlass.range(load.own_keys // _GROUP, unroll=1):
            first = load.first_own + group * _GROUP
            mbarrier.wait(_arrived(load, first), load.stage.tail_at.stage, name="the barrier of a group of fp8 keys")
            mark(12, load.at[0], load.at[1])
            for half in cutlass.range(2, unroll=1):
                # Keys that are four apart lie in different banks.
                lane = threads.lane_index()
                _widen(load, first + 2 * half + (lane >> 4) + (lane >> 1 & 4))
            mark(15, load.at[0], load.at[1])
            if group == load.own_keys // _GROUP - 1:
                tma.store_fence()
                load.finish(load.stage.body)
                load.finish(load.stage.tail)
            threads.sync_warp()
            if more:
                slot = self.keys.slot(following, load.position + BLOCK + _key(), load.end)
                self._fetch(load, self.keys.offset(slot), first)

    @cute.jit
    def _fetch(self, load: Load, offsets: Int64, first: Int32) -> None:
        """Start copying a group of the keys whose offsets the lanes have."""
        lane, barrier = threads.lane_index(), _arrived(load, first)
        own, missing = (lane >= first) & (lane < first + _GROUP), offsets & MISSING != 0
        count = cute.arch.popc(cute.arch.vote_ballot_sync(own & ~missing))
        if count < _GROUP:
            if own & missing:
                for unit in cutlass.range(QUANTISED_BYTES // 16, unroll=1):
                    _vector(smem.element(_bytes(load, lane), unit, 16)).fill(0)
            tma.store_fence()
            threads.sync_warp()
        if threads.elect():
            mbarrier.arrive_expect(barrier, count * QUANTISED_BYTES)
        if own & ~missing:
            bulk.copy(
                _bytes(load, lane), self.keys.address(offsets), QUANTISED_BYTES, barrier=barrier, policy=_policy()
            )
        threads.sync_warp()


_GROUP = 8


def _bytes(load: Load, key: Int32) -> cute.Pointer:
    return smem.element(shared.spare(), load.warp * RUN + key, QUANTISED_BYTES)


def _arrived(load: Load, first: Int32) -> cute.Pointer:
    """The barrier of the group from key `first` on. It has a phase for each block, so the tails' number is its parity."""
    return shared.spare_barrier(2 * load.warp + (first >> 3))


def _widen(load: Load, key: Int32) -> None:
    """This lane's unit of each panel of a key."""
    unit, start = threads.lane_index() & 7, _bytes(load, key)
    scales = _vector(start + SCALES_OFFSET, Float32).load().to(BFloat16)
    narrow = smem.tensor(smem.element(start, unit, 8), Int32, (2, ROPE), (1, SPAN // 4))
    words = [narrow[None, panel].load() for panel in range(_AHEAD)]
    for section in load.stage.sections:
        first = swizzled(section.start, load.warp * RUN + key, unit)
        for panel, offset in section.panels(load.panels):
            if panel == ROPE:
                values = _vector(smem.element(start + ROPE_OFFSET, unit, 16), BFloat16).load()
            else:
                if panel + _AHEAD < ROPE:
                    words.append(narrow[None, panel + _AHEAD].load())
                values = packed.scale_e4m3(words[panel], scales[panel * SPAN // SCALE_GROUP])
            _vector(first + offset, BFloat16).store(values)
            if load.sharers > 1:
                cluster.store_async(cluster.peer(first + offset), values, cluster.peer(section.full))


_AHEAD = 4


def _vector(unit: cute.Pointer, dtype: type[cutlass.Numeric] = Int32) -> cute.Tensor:
    return smem.tensor(unit, dtype, (128 // dtype.width,), (1,))


Source = Pages | Gathered | Quantised
