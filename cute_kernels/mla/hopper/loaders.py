"""The warpgroup that walks through the block's work, passes each piece on, and fills the stages for it."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.mla.hopper import shared
from cute_kernels.mla.hopper.attention import Attention
from cute_kernels.mla.hopper.shared import HELD, ROW_BYTES, Queued, Section, Stage
from cute_kernels.mla.hopper.sources import Load, Source
from cute_kernels.mla.hopper.tune import mark
from cute_kernels.mla.keys import RUN
from cute_kernels.mla.partition import Piece
from cute_kernels.mla.problem import BLOCK
from cute_kernels.mla.tiles import SPAN, Place
from primitives import cp_async, mbarrier, threads, tma


@cute.jit
def load(attention: Attention, source: Source, warp: Int32) -> None:
    partition, stage, queued = attention.partition, Stage.first(attention.bodies), Queued(Int32(0))
    walk = partition.begin()
    mark(13)
    while partition.continues(walk):
        piece, walk = partition.take(walk)
        if piece.blocks > 0:
            stage = _load_piece(attention, source, piece, queued, stage, warp)
            queued = Queued(queued.number + 1)
    if warp == 0:
        nothing = Int32(0)
        queued.put(Place(nothing, nothing, nothing, nothing), nothing, nothing, nothing)
    if cutlass.const_expr(attention.sharers > 1):
        # The block must outlive the other's last releases.
        for _ in cutlass.range(shared.TAILS, unroll=1):
            stage.tail.wait_empty()
            stage.body.wait_empty()
            stage = stage.next()
        if cutlass.const_expr(attention.bodies > shared.TAILS):
            stage.body.wait_empty()


@cute.jit
def _load_piece(attention: Attention, source: Source, piece: Piece, queued: Queued, stage: Stage, warp: Int32) -> Stage:
    """Each warp sees to `RUN` keys of every block, and reads their table entries two blocks ahead."""
    tile, first = piece.tile, piece.first * BLOCK + warp * RUN
    end = Int32(cutlass.min(piece.length, (piece.first + piece.blocks) * BLOCK))
    entry, following = source.fetch(tile, first, end), source.fetch(tile, first + BLOCK, end)
    visible = piece.length - attention.causal * (attention.partition.tiles.all_tokens - 1 - tile.token)
    if warp == 1:
        queued.put(tile, piece.slot, visible, piece.blocks)
    _load_queries(attention, source, tile, stage.body, queued, warp)
    mark(14, queued.number)
    stage = stage.after_queries()
    source.begin(
        Load(stage, warp, tile, first, end, visible, attention.panels, attention.sharers, (first, first)), entry
    )
    for block in cutlass.range(piece.blocks, unroll=1):
        position = first + block * BLOCK
        later = source.fetch(tile, position + 2 * BLOCK, end)
        load = Load(
            stage, warp, tile, position, end, visible, attention.panels, attention.sharers, (queued.number, block)
        )
        source.load(load, entry, following, block + 1 < piece.blocks)
        mark(10, queued.number, block)
        entry, following, stage = following, later, stage.next()
    return stage


@cute.jit
def _load_queries(
    attention: Attention, source: Source, tile: Place, body: Section, queued: Queued, warp: Int32
) -> None:
    (ring, cursor), nbytes = queued.queries, attention.partition.tiles.rows * ROW_BYTES
    body.wait_empty()
    if cutlass.const_expr(source.fills(attention.sharers) > shared.WARPS):
        cp_async.arrive(body.full)
    if warp == 0:
        if threads.elect():
            mbarrier.arrive_expect(body.full, nbytes * HELD)
            for panel, offset in body.panels(HELD):
                tma.load(body.start + offset, attention.queries, tile.coordinates(panel * SPAN), body.full)
        ring.wait_empty(cursor)
        if threads.elect():
            mbarrier.arrive_expect(ring.full(0), nbytes * (attention.panels - HELD))
            for panel in cutlass.range_constexpr(HELD, attention.panels):
                tma.load(shared.query_panel(panel), attention.queries, tile.coordinates(panel * SPAN), ring.full(0))
    else:
        mbarrier.arrive(body.full, when=threads.lane_index() == 0)
