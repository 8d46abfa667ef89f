"""The warpgroup that walks through the block's work, passes each piece on, and fills the stages for it."""

from dataclasses import replace

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cute_kernels.mla.attention import Attention
from cute_kernels.mla.hopper import shared
from cute_kernels.mla.hopper.quantised import Quantised
from cute_kernels.mla.hopper.shared import HELD, WARPS, Section, Stage
from cute_kernels.mla.hopper.sources import Gathered, Load, Pages
from cute_kernels.mla.keys import RUN
from cute_kernels.mla.messages import Queued
from cute_kernels.mla.panels import PANEL_BYTES, ROW_BYTES
from cute_kernels.mla.partition import Piece
from cute_kernels.mla.problem import BLOCK
from cute_kernels.mla.tiles import SPAN, Place
from primitives import cache, cp_async, mbarrier, smem, threads, tma

Source = Pages | Gathered | Quantised

_QUERY_WARPS = HELD // 2
"""Each of them loads two panels of the queries that go to registers, and the next warp the others."""


@cute.jit
def load(attention: Attention, source: Source, stage: Stage, warp: Int32) -> None:
    partition, queued = attention.partition, Queued(Int32(0))
    walk = partition.begin()
    while partition.continues(walk):
        piece, walk = partition.take(walk)
        if piece.blocks > 0:
            stage = _load_piece(attention, source, piece, queued, stage, warp)
            queued = Queued(queued.number + 1)
    if warp == _QUERY_WARPS:
        queued.put_end()
    if cutlass.const_expr(attention.sharers > 1):
        # The block must outlive the other's last releases.
        for lap in cutlass.range_constexpr(source.bodies):
            for section in stage.sections[: 1 + (lap < shared.TAILS)]:
                section.wait_empty()
            stage = stage.next()


@cute.jit
def _load_piece(attention: Attention, source: Source, piece: Piece, queued: Queued, stage: Stage, warp: Int32) -> Stage:
    """Each warp sees to `RUN` keys of every block, and reads their table entries two blocks ahead."""
    tile, first, visible = (
        piece.tile,
        piece.first * BLOCK + warp * RUN,
        attention.visible(piece.length, piece.tile.token),
    )
    end = Int32(cutlass.min(piece.length, (piece.first + piece.blocks) * BLOCK))
    entries = (source.fetch(tile, first, end), source.fetch(tile, first + BLOCK, end))
    if warp == _QUERY_WARPS:
        queued.put(tile, piece.slot, visible, piece.blocks)
    body, stage = stage.body, stage.after_queries()
    opening = Load(stage, warp, tile, first, end, visible, piece.blocks, entries, attention.panels, attention.sharers)
    source.begin(opening)
    _load_queries(attention, source, tile, body, queued, warp)
    for block in cutlass.range(piece.blocks, unroll=1):
        position = first + block * BLOCK
        known = (*entries, source.fetch(tile, position + 2 * BLOCK, end))
        source.load(replace(opening, stage=stage, position=position, left=piece.blocks - block, entries=known))
        entries, stage = known[1:], stage.next()
    return stage


@cute.jit
def _load_queries(
    attention: Attention, source: Source, tile: Place, body: Section, queued: Queued, warp: Int32
) -> None:
    (ring, cursor), nbytes = shared.query_ring(queued), attention.partition.tiles.rows * ROW_BYTES
    body.wait_empty()
    if cutlass.const_expr(source.fills > WARPS):
        cp_async.arrive(body.full)
    if warp < _QUERY_WARPS:
        if threads.elect():
            mbarrier.arrive_expect(body.full, 2 * nbytes)
            for i in cutlass.range_constexpr(2):
                target = smem.element(body.start, 2 * warp + i, PANEL_BYTES)
                tma.load(
                    target,
                    attention.queries,
                    tile.coordinates((2 * warp + i) * SPAN),
                    body.full,
                    policy=cache.EVICT_FIRST,
                )
    else:
        mbarrier.arrive(body.full, when=threads.lane_index() == 0)
        ring.wait_empty(cursor)
        if threads.elect():
            mbarrier.arrive_expect(ring.full(0), nbytes * (attention.panels - HELD))
            for panel in cutlass.range_constexpr(HELD, attention.panels):
                at = tile.coordinates(panel * SPAN)
                tma.load(shared.query_panel(panel), attention.queries, at, ring.full(0), policy=cache.EVICT_FIRST)
