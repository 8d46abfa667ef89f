"""Deal the work evenly to the blocks of a persistent kernel, from lengths that only the device knows.

A *unit* is `lanes` tiles that read the same keys, and a *part* is as many thread blocks, which run side by side so that
the keys are fetched from memory once. The first `whole` units go to the parts in turn. The others are laid end to end,
each taking one place for its queries and one for each block of keys, and that line is cut into equal shares. A unit
that a cut divides leaves partial results, and an entry in `splits` tells the merge of them.

Every block works this out for itself at the start of the kernel, so nothing is left over from an earlier call.
"""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from cute_kernels.indexing import Divisor, ceil_div, pick
from cute_kernels.lanes import running
from cute_kernels.mla.keys import Lengths
from cute_kernels.mla.problem import BLOCK, Problem
from cute_kernels.mla.tiles import Place, Tiles
from cute_kernels.movement.scratch import Scratch, start
from primitives import memory, threads

# With this many sparse units for each part, taking turns is even enough, and neighbouring tokens share keys in L2.
_MANY_ROUNDS = 8
# A share shorter than this saves less time than its partial results cost.
_LEAST_SHARE = 2
# What it costs, in blocks, to cut the line inside units: the parts have more pieces, and those must be merged.
_CUT_COST = 3


@dataclass(frozen=True)
class Piece:
    """`blocks` blocks of a tile's keys, from block `first` on. A request without keys has one block all the same.

    `slot` is where its partial results go, or -1 if it is the whole of the tile's work.
    """

    tile: Place
    length: Int32
    first: Int32
    blocks: Int32
    slot: Int32


@dataclass(frozen=True)
class Walk:
    """A part's way through its units. On the line it takes those from `entry` to `stop - 1` that touch its share.

    `offset` is where the first block of its next unit on the line lies, counted from the start of the share.
    """

    unit: Int32
    entry: Int32
    stop: Int32
    offset: Int32
    share: Int32


@dataclass(frozen=True)
class Split:
    """A unit that is divided among `count` parts, from `part` on."""

    unit: Int32
    part: Int32
    count: Int32


@dataclass(frozen=True)
class Partition:
    """`splits` has an entry for each unit on the line or for each part, whichever are fewer."""

    tiles: Tiles
    lengths: Lengths
    lanes: Divisor
    parts: Int32
    units: Int32
    whole: Int32
    units_per_request: Divisor
    parts_per_unit: Divisor
    splits: cute.Pointer

    @staticmethod
    def of(problem: Problem, sm_count: int, scratch: Scratch) -> "Partition":
        tiles, blocks = Tiles.of(problem), max(ceil_div(problem.capacity, BLOCK), 1)
        sharing = tiles.counts[2].value * (1 if problem.sparse else tiles.counts[1].value)
        lanes = next(n for n in (4, 3, 2, 1) if sharing % n == 0 and n <= sm_count)
        units = problem.q.shape[0] * tiles.per_request // lanes
        if units * lanes * (blocks + 1) >= 2**30:
            raise ValueError(
                f"q has {units * lanes} tiles of heads with up to {problem.capacity} keys each, and the limit is "
                "2**36 pairs of a tile and a key; split the batch"
            )
        parts = min(sm_count // lanes, units * blocks)
        whole = _whole_units(problem, units, blocks, parts)
        per_request, ways = map(Divisor.of, (tiles.per_request // lanes, max(parts // max(units - whole, 1), 1)))
        splits = start(scratch.array(Int32, 4 * parts))
        return Partition(tiles, Lengths.of(problem), Divisor.of(lanes), parts, units, whole, per_request, ways, splits)

    @property
    def grid(self) -> int:
        return self.parts * self.lanes.value

    @property
    def entries(self) -> int:
        """On the host: the entries of `splits` that the merge must look at."""
        return min(self.units - self.whole, self.parts) if self.lengths.most > BLOCK else 0

    @property
    def slots(self) -> int:
        """On the host: the tiles of partial results. A part leaves two at most, at the ends of its share."""
        return 2 * self.grid if self.entries else 1

    def slot(self, part: Int32, lane: Int32, opens: Boolean) -> Int32:
        """Where a part leaves partial results: those with which a unit `opens`, or later ones."""
        return (2 * part + Int32(opens)) * self.lanes.value + lane

    def split(self, entry: Int32) -> Split:
        numbers = cute.make_tensor(self._entry(entry), cute.make_layout(4)).load()
        return Split(numbers[0], numbers[1], numbers[2])

    @cute.jit
    def begin(self) -> Walk:
        """Whole warps, once global memory may be read. Each gets the same walk."""
        part, _ = self._seat()
        count = self.units - self.whole
        step = (count + 31) >> 5
        places, most = self._places(self.whole, step)
        total, most = cute.arch.warp_redux_sync(places, "add"), cute.arch.warp_redux_sync(most, "max")
        share = Int32(cutlass.max(_ceil_div(total, self.parts), _LEAST_SHARE))
        # Units of about one length are better divided alike, so that no part has more than one of them.
        ways = self.parts_per_unit
        even = Int32(cutlass.max(ways.divmod(most + ways.value - 2)[0], _LEAST_SHARE))
        unit, way = ways.divmod(part)
        entry, offset = self.whole + unit, -way * even
        stop = Int32(cutlass.min(entry + 1, self.units))
        if (count <= self.parts) & (even + 1 <= share + _CUT_COST):
            share = even
        else:
            entry, offset = self._find(part * share, step, places)
            stop = self.units
        self._note(part, Split(Int32(0), Int32(0), Int32(0)), count > self.parts)
        return Walk(pick(self.whole > 0, part, entry), entry, stop, offset, share)

    def continues(self, walk: Walk) -> Boolean:
        return (walk.unit < self.whole) | ((walk.unit < walk.stop) & (walk.offset < walk.share))

    def take(self, walk: Walk) -> tuple[Piece, Walk]:
        """This block's piece of the current unit, and the rest of the walk. Skip a piece with fewer than one block."""
        part, lane = self._seat()
        tile = self.tiles.corner(walk.unit * self.lanes.value + lane)
        length = threads.shuffle(self.lengths.at(tile.batch), 0)
        blocks, lined = _blocks(length), walk.unit >= self.whole
        first = pick(lined, cutlass.max(-walk.offset, 0), 0)
        end = pick(lined, cutlass.min(walk.share - walk.offset, blocks), blocks)
        slot = pick(end - first < blocks, self.slot(part, lane, first == 0), -1)

        entry = pick(self.units - self.whole > self.parts, part, walk.unit - self.whole)
        self._note(entry, Split(walk.unit, part, _ceil_div(walk.offset + blocks, walk.share)), lined & (first == 0))

        turn = walk.unit + self.parts
        unit = pick(lined, walk.unit + 1, pick(turn < self.whole, turn, walk.entry))
        rest = Walk(unit, walk.entry, walk.stop, walk.offset + pick(lined, blocks + 1, 0), walk.share)
        return Piece(tile, length, first, end - first, slot), rest

    def _seat(self) -> tuple[Int32, Int32]:
        """This block's part and lane."""
        return self.lanes.divmod(cute.arch.block_idx()[0])

    def _entry(self, entry: Int32) -> cute.Pointer:
        return self.splits + cute.assume(4 * entry, divby=4)

    def _note(self, entry: Int32, split: Split, when: Boolean) -> None:
        """The first thread of the warpgroup that walks writes, in the part's first block."""
        numbers = cute.make_rmem_tensor(4, Int32)
        for i, number in enumerate((split.unit, split.part, split.count, Int32(0))):
            numbers[i] = number
        writes = when & (self._seat()[1] == 0) & (cute.arch.thread_idx()[0] & 127 == 0)
        memory.store_if(writes, self._entry(entry), numbers.load())

    @cute.jit
    def _places(self, first: Int32, step: Int32) -> tuple[Int32, Int32]:
        """Each lane takes `step` units from `first` on. Returns their places, and the most that one has."""
        lane, total, most = threads.lane_index(), Int32(0), Int32(0)
        for i in cutlass.range(0, step, 4, unroll=1):
            for j in cutlass.range_constexpr(4):
                unit = first + lane * step + i + j
                inside = (i + j < step) & (unit < self.units)
                length = self.lengths.at(self.units_per_request.divmod(unit)[0], inside)
                places = pick(inside, _blocks(length) + 1, 0)
                total, most = total + places, Int32(cutlass.max(most, places))
        return total, most

    @cute.jit
    def _find(self, place: Int32, step: Int32, places: Int32) -> tuple[Int32, Int32]:
        """The unit that holds a place of the line, and where its first block lies from there. Narrows 32 to 1."""
        unit, offset = self.whole, 1 - place
        while step > 0:
            sums = running(places)
            passed = Int32(cutlass.min(cute.arch.popc(cute.arch.vote_ballot_sync(offset + sums <= 1)), 31))
            offset += pick(passed > 0, threads.shuffle(sums, passed - 1), 0)
            unit += passed * step
            step = pick(step > 1, (step + 31) >> 5, 0)
            if step > 0:
                places, _ = self._places(unit, step)
        return threads.shuffle(unit, 0), threads.shuffle(offset, 0)


def _whole_units(problem: Problem, units: int, blocks: int, parts: int) -> int:
    """Without lengths, the host can see when the line would gain less than its cuts cost."""
    whole = units - units % parts if problem.sparse and units >= _MANY_ROUNDS * parts else 0
    share = max(ceil_div((units - whole) * (blocks + 1), parts), _LEAST_SHARE)
    in_turn = ceil_div(units - whole, parts) * (blocks + 1)
    return units if problem.lengths is None and in_turn <= share + _CUT_COST else whole


def _ceil_div(a: Int32, b: Int32) -> Int32:
    return Int32(Uint32(a + b - 1) // Uint32(b))


def _blocks(length: Int32) -> Int32:
    return Int32(cutlass.max((length + (BLOCK - 1)) >> int(math.log2(BLOCK)), 1))
