"""The warpgroup that walks through the block's work, passes each piece on, and fills the stages for it."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.mla.hopper import shared
from cute_kernels.mla.hopper.attention import Attention
from cute_kernels.mla.hopper.shared import Queued, Section, Stage
from cute_kernels.mla.hopper.sources import Load, Source
from cute_kernels.mla.hopper.tune import mark
from cute_kernels.mla.keys import RUN
from cute_kernels.mla.partition import Piece
from cute_kernels.mla.problem import BLOCK
from cute_kernels.mla.tiles import SPAN, Place
from primitives import cp_async, mbarrier, threads, tma


@cute.jit
def load(attention: Attention, source: Source, warp: Int32) -> None:
    partition, stage, queued = attention.partition, Stage.first(), Queued(Int32(0))
    walk = partition.begin()
    while partition.continues(walk):
        piece, walk = partition.take(walk)
        if piece.blocks > 0:
            stage = _load_piece(attention, source, piece, queued, stage, warp)
            queued = Queued(queued.number + 1)
    nothing = Int32(0)
    queued.put(Place(nothing, nothing, nothing, nothing), nothing, nothing, nothing)
    if cutlass.const_expr(attention.sharers > 1):
        # The block must outlive the other's last releases.
        for _ in cutlass.range(shared.TAILS, unroll=1):
            stage.tail.wait_empty()
            stage.body.wait_empty()
            stage = stage.next()
        stage.body.wait_empty()


@cute.jit
def _load_piece(attention: Attention, source: Source, piece: Piece, queued: Queued, stage: Stage, warp: Int32) -> Stage:
    """Each warp sees to `RUN` keys of every block, and reads their table entries two blocks ahead."""
    tile, first = piece.tile, piece.first * BLOCK + warp * RUN
    end = Int32(cutlass.min(piece.length, (piece.first + piece.blocks) * BLOCK))
    entry, following = source.fetch(tile, first, end), source.fetch(tile, first + BLOCK, end)
    visible = piece.length - attention.causal * (attention.partition.tiles.all_tokens - 1 - tile.token)
    queued.put(tile, piece.slot, visible, piece.blocks)
    _load_queries(attention, source, tile, stage.body, warp)
    _load_queries(attention, source, tile, stage.tail, warp)
    stage = stage.next()
    for position in cutlass.range(first, first + piece.blocks * BLOCK, BLOCK, unroll=1):
        later = source.fetch(tile, position + 2 * BLOCK, end)
        load = Load(stage, warp, tile, position, end, visible, attention.panels, attention.sharers)
        source.load(load, entry, following)
        mark(10, queued.number, (position - first) >> 6)
        entry, following, stage = following, later, stage.next()
    return stage


@cute.jit
def _load_queries(attention: Attention, source: Source, tile: Place, section: Section, warp: Int32) -> None:
    section.wait_empty()
    if cutlass.const_expr(source.fills(attention.sharers) > shared.WARPS):
        cp_async.arrive(section.full)
    if threads.elect():
        if warp == 0:
            panels = section.panels(attention.panels)
            mbarrier.arrive_expect(section.full, attention.partition.tiles.rows * (len(panels) * shared.ROW_BYTES))
            for panel, offset in panels:
                tma.load(section.start + offset, attention.queries, tile.coordinates(panel * SPAN), section.full)
        else:
            mbarrier.arrive(section.full)
