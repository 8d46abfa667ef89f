"""The three ways in which a warp of loaders puts its 16 keys of a block into a stage. A missing key becomes zeros."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float32, Int32

from cute_kernels.mla.blackwell.shared import ROPE_BYTES, ROPE_ROW_BYTES, ROPE_SPAN, Stage, rope_unit
from cute_kernels.mla.keys import NOWHERE, RUN, Entry, Indexed, Paged
from cute_kernels.mla.messages import lane_key
from cute_kernels.mla.panels import PANEL_BYTES, ROPE, ROW_BYTES, part, swizzled, vector
from cute_kernels.mla.problem import (
    BLOCK,
    QUANTISED_BYTES,
    ROPE_OFFSET,
    SCALE_GROUP,
    SCALES_OFFSET,
    VALUE_WIDTH,
    Problem,
)
from cute_kernels.mla.tiles import SPAN, Place
from primitives import bulk, cluster, mbarrier, memory, packed, smem, tensor_map, threads, tma
from primitives.tensor_map import TensorMap

Entries: TypeAlias = Sequence[Entry]
"""What the table holds for a block of keys, and for the next two."""

_PREFETCHED = 3
"""The blocks by which indices are brought into L2 before they are read."""
_STEP = 8
"""The quantised keys that a warp widens at a time."""


def rope_map(map: TensorMap) -> TensorMap:
    """The same map with a box as wide as the rope columns of one half."""
    return replace(map, box=(ROPE_SPAN, *map.box[1:]), swizzle=ROPE_ROW_BYTES)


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

    @property
    def nbytes(self) -> int:
        """What the stage holds of the warp's keys."""
        return RUN * self.panels * ROW_BYTES // self.stage.group.size

    def describe(self, position: Int32) -> None:
        """Wait for the stage, and tell the softmax the position of each lane's key."""
        self.stage.wait_empty()
        self.stage.mask.write(self.warp, position, self.visible)
        threads.sync_warp()

    def describe_slots(self, slot: Int32) -> None:
        self.describe(Int32(cutlass.select_(slot < 0, NOWHERE, self.position + lane_key())))

    def slot(self, keys: Indexed, entry: Entry, ahead: int = 0) -> Int32:
        """That of this lane's key, in this block of keys or a later one."""
        return keys.slot(entry, self.position + ahead * BLOCK + lane_key(), self.end)

    def boxes(self, map: TensorMap, rope: TensorMap) -> list[tuple[TensorMap, Int32 | int, cute.Pointer]]:
        """For each panel, and each half's rope columns, of the stage: the map, the column and the warp's first row."""
        group, rank = self.stage.group, self.stage.group.rank
        rows = smem.element(self.stage.panel(0), self.warp, RUN * ROW_BYTES)
        boxes = [(map, (i * group.size + rank) * SPAN, rows + i * PANEL_BYTES) for i in range(group.panels)]
        rows = smem.element(self.stage.rope, self.warp, RUN * ROPE_ROW_BYTES)
        halves = range((self.panels - ROPE) * 2 // group.size)
        return boxes + [(rope, VALUE_WIDTH + (i + rank) * ROPE_SPAN, rows + i * ROPE_BYTES) for i in halves]


class _ThroughTma:
    """Nothing passes through registers."""

    stored: ClassVar[bool] = False

    def read_first(self, load: Load, entry: Entry) -> None:
        pass


@dataclass(frozen=True)
class Pages(_ThroughTma):
    """A paged cache, through TMA's boxes."""

    keys: Paged
    rope: TensorMap

    @staticmethod
    def of(problem: Problem) -> "Pages":
        keys = Paged.of(problem)
        return Pages(keys, rope_map(keys.map))

    @property
    def maps(self) -> Sequence[TensorMap]:
        return self.keys.map, self.rope

    def fetch(self, tile: Place, position: Int32, end: Int32) -> Entry:
        return self.keys.fetch(tile, position, end)

    @cute.jit
    def load(self, load: Load, entries: Entries, ahead: cute.Tensor | None) -> None:
        run = self.keys.run(entries[0], load.tile, load.position, load.end)
        load.describe(run.position(lane_key()))
        if threads.elect():
            mbarrier.arrive_expect(load.stage.full, load.nbytes)
            for map, column, rows in load.boxes(*self.maps):
                tma.load(rows, map, (column, *run.coordinates), load.stage.full)


@dataclass(frozen=True)
class _OneByOne:
    keys: Indexed

    def fetch(self, tile: Place, position: Int32, end: Int32) -> Entry:
        """Every block's indices are a new line, which could take longer to come from DRAM than the block lasts."""
        later = cutlass.min(position + lane_key() + _PREFETCHED * BLOCK, cutlass.max(end - 1, 0))
        memory.prefetch(self.keys.table.address(tile, Int32(later)))
        return self.keys.fetch(tile, position + lane_key(), end)


@dataclass(frozen=True)
class Gathered(_OneByOne, _ThroughTma):
    """16-bit keys, which are all in one page, through TMA's gather4. Slot -1 lies outside the maps."""

    map: TensorMap
    rope: TensorMap

    @staticmethod
    def of(problem: Problem) -> "Gathered":
        cache = problem.cache
        map = tensor_map.tiled(cache.restride(cache.shape[1::2], cache.strides[1::2]), (SPAN, 1), swizzle=ROW_BYTES)
        return Gathered(Indexed.of(problem), map, rope_map(map))

    @property
    def maps(self) -> Sequence[TensorMap]:
        return self.map, self.rope

    @cute.jit
    def load(self, load: Load, entries: Entries, ahead: cute.Tensor | None) -> None:
        slot = load.slot(self.keys, entries[0])
        slots = [threads.shuffle(slot, key) for key in range(RUN)]
        load.describe_slots(slot)
        if threads.elect():
            mbarrier.arrive_expect(load.stage.full, load.nbytes)
            for key in cutlass.range_constexpr(0, RUN, 4):
                for map, column, rows in load.boxes(*self.maps):
                    tma.gather4(rows + key * map.nbytes, map, column, slots[key : key + 4], load.stage.full)


@dataclass(frozen=True)
class Quantised(_OneByOne):
    """fp8 keys, through registers, with four lanes to a key. The bytes of each step are read during the one before.

    In a pair, each block widens half of the keys, and sends the other block its half of each through `st.async`.
    """

    stored: ClassVar[bool] = True
    maps: ClassVar[Sequence[TensorMap]] = ()

    @staticmethod
    def of(problem: Problem) -> "Quantised":
        return Quantised(Indexed.of(problem))

    def read_first(self, load: Load, entry: Entry) -> cute.Tensor:
        """Registers for the bytes on their way, with those of a piece's first step."""
        ahead = cute.make_rmem_tensor(4 * (ROPE + 3), Int32)
        self._read(ahead, load, load.slot(self.keys, entry), 0)
        return ahead

    def load(self, load: Load, entries: Entries, ahead: cute.Tensor) -> None:
        slots = [load.slot(self.keys, entry, i) for i, entry in enumerate(entries)]
        steps = RUN // _STEP // load.stage.group.size
        self._prefetch(load, slots[2])
        load.describe_slots(slots[0])
        for step in range(steps):
            words = cute.make_fragment_like(ahead)
            words.store(ahead.load())
            self._read(ahead, load, slots[(step + 1) // steps], (step + 1) % steps)
            _widen(words, load, step)
        _announce(load)

    def _read(self, words: cute.Tensor, load: Load, slots: Int32, step: int) -> None:
        """Start reading 16 bytes of each panel and of each half's rope columns, this block's first, and the scales."""
        slot, quarter = threads.shuffle(slots, _key(load, step)), threads.lane_index() & 3
        place = self.keys.offset(slot)
        halves = [self.keys.address(place, SPAN * (side ^ load.stage.group.rank) + 16 * quarter) for side in range(2)]
        sources = [half + first for first in (*range(0, VALUE_WIDTH, SCALE_GROUP), ROPE_OFFSET) for half in halves]
        for i, source in enumerate([*sources, self.keys.address(place, SCALES_OFFSET)]):
            part(words, 4 * i, 4).store(memory.load_if(slot >= 0, cute.recast_ptr(source, dtype=Int32), 4))

    @cute.jit
    def _prefetch(self, load: Load, slot: Int32) -> None:
        """One step hides the latency of L2, but not that of DRAM."""
        group = load.stage.group
        if (slot >= 0) & (threads.lane_index() >> (RUN // group.size).bit_length() - 1 == group.rank):
            bulk.prefetch(self.keys.address(self.keys.offset(slot)), QUANTISED_BYTES)


def _key(load: Load, step: int) -> Int32:
    """The one of its warp's keys that this lane widens in a step."""
    return _STEP * (step + load.stage.group.rank) + (threads.lane_index() >> 2)


def _widen(words: cute.Tensor, load: Load, step: int) -> None:
    stage, size = load.stage, load.stage.group.size
    row, quarter = load.warp * RUN + _key(load, step), threads.lane_index() & 3
    units = [swizzled(stage.panel(0), row, 2 * quarter + i) for i in range(2)]
    scales = cute.recast_tensor(part(words, 4 * (ROPE + 2), 4), Float32)

    def store(unit: cute.Pointer, values: cute.TensorSSA, side: int) -> None:
        if side % size:
            cluster.store_async(cluster.peer(unit), values, cluster.peer(stage.full))
        else:
            vector(unit, values.dtype).store(values)

    for panel in range(ROPE):
        scale = scales[panel * SPAN // SCALE_GROUP].to(BFloat16)
        for i, unit in enumerate(units):
            values = packed.scale_e4m3(part(words, 4 * panel + 2 * i, 2), scale)
            store(unit + panel // size * PANEL_BYTES, values, panel)
    for side in range(2):
        unit = rope_unit(stage.rope, row, quarter) + side // size * ROPE_BYTES
        store(unit, part(words, 4 * (ROPE + side), 4).load(), side)


@cute.jit
def _announce(load: Load) -> None:
    """Arrive for the warp's own stores, and expect those of the other block."""
    threads.sync_warp()
    if threads.elect():
        if cutlass.const_expr(load.stage.group.paired):
            mbarrier.arrive_expect(load.stage.full, load.nbytes // 2)
        else:
            mbarrier.arrive(load.stage.full)


Source = Pages | Gathered | Quantised
