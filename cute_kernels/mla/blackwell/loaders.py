"""The warpgroup that walks through the block's work, passes each piece on, and fills the stages for it."""

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from cute_kernels.mla.attention import Attention
from cute_kernels.mla.blackwell.shared import ROPE_BYTES, ROPE_SPAN, Group, Stage
from cute_kernels.mla.blackwell.sources import Load, Source
from cute_kernels.mla.keys import RUN
from cute_kernels.mla.messages import Queued
from cute_kernels.mla.panels import ROPE, ROW_BYTES
from cute_kernels.mla.partition import Piece
from cute_kernels.mla.problem import BLOCK, VALUE_WIDTH
from cute_kernels.mla.tiles import SPAN, Place
from primitives import mbarrier, threads, tma
from primitives.tensor_map import TensorMap


@dataclass(frozen=True)
class Loaders:
    """`rope_queries` is the `rope_map` of the queries."""

    attention: Attention
    rope_queries: TensorMap
    source: Source

    def prefetch_maps(self) -> None:
        for map in (self.attention.queries, self.rope_queries, *self.source.maps):
            tma.prefetch_map(map)

    @cute.jit
    def load(self, warp: Int32) -> None:
        partition, stage, queued = (
            self.attention.partition,
            Stage.first(Group(self.attention.sharers)),
            Queued(Int32(0)),
        )
        walk = partition.begin()
        while partition.continues(walk):
            piece, walk = partition.take(walk)
            if piece.blocks > 0:
                stage = self._load_piece(piece, queued, stage, warp)
                queued = Queued(queued.number + 1)
        if warp == 0:
            queued.put_end()

    @cute.jit
    def _load_piece(self, piece: Piece, queued: Queued, stage: Stage, warp: Int32) -> Stage:
        """Each warp sees to `RUN` keys of every block, and reads their table entries three blocks ahead."""
        tile, first, source = piece.tile, piece.first * BLOCK + warp * RUN, self.source
        end = Int32(cutlass.min(piece.length, (piece.first + piece.blocks) * BLOCK))
        entries = [source.fetch(tile, first + i * BLOCK, end) for i in range(3)]
        visible = self.attention.visible(piece.length, tile.token)
        if warp == 0:
            queued.put(tile, piece.slot, visible, piece.blocks)
        for part in cutlass.range_constexpr(stage.group.size):
            self._load_queries(tile, stage, part, warp)
            stage = stage.next()
        opening = Load(stage, warp, tile, first, end, visible, self.attention.panels)
        ahead = source.read_first(opening, entries[0])
        for position in cutlass.range(first, first + piece.blocks * BLOCK, BLOCK, unroll=1):
            later = source.fetch(tile, position + 3 * BLOCK, end)
            source.load(replace(opening, stage=stage, position=position), entries, ahead)
            entries, stage = [*entries[1:], later], stage.next()
        return stage

    @cute.jit
    def _load_queries(self, tile: Place, stage: Stage, part: Constexpr[int], warp: Int32) -> None:
        """Both halves of them: in a pair, the first stage takes the first four panels and the rope columns."""
        attention, count = self.attention, stage.group.panels
        ropes = attention.panels - ROPE if part == 0 else 0
        stage.wait_empty()
        if threads.elect():
            if warp == 0:
                mbarrier.arrive_expect(stage.full, attention.partition.tiles.rows * ((count + ropes) * ROW_BYTES))
                for i in cutlass.range_constexpr(count):
                    tma.load(stage.panel(i), attention.queries, tile.coordinates((part * count + i) * SPAN), stage.full)
                for half in cutlass.range_constexpr(2 * ropes):
                    at = tile.coordinates(VALUE_WIDTH + half * ROPE_SPAN)
                    tma.load(stage.rope + half * ROPE_BYTES, self.rope_queries, at, stage.full)
            else:
                mbarrier.arrive(stage.full)
