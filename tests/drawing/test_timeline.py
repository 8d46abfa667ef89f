"""The timelines of simulated launches, and of their findings."""

import pickle

import cutlass
import cutlass.cute as cute
import pytest
import torch

import cute_kernels as ck
from cute_kernels.drawing.timeline import Block
from cute_kernels.sim import Finding, history
from primitives import smem, tensor_map, threads, tma
from primitives.drawing.canvas import LIGHT_BLUE, LIGHT_GREEN, RED
from primitives.ring import Ring
from tests.drawing.support import area, is_whole, pixels, words


@cute.kernel
def stream(source, out, steps, stuck_block, waits: cutlass.Constexpr):
    """Warp 4 loads rows through two stages, and warps 0 to 3 read them."""
    ring, cursor, thread = Ring.at(smem.dynamic(), 2), Ring.start(), cute.arch.thread_idx()[0]
    if thread < 2:
        ring.init_stage(thread, releases=128 + cutlass.Int32(cute.arch.block_idx()[0] == stuck_block))
    threads.sync()
    for step in range(steps):
        tile = smem.tile(smem.element(smem.dynamic(128), cursor.stage, source.nbytes), source)
        if thread == 128:
            tma.load(tile, source, (0, step), ring.acquire(cursor, source.nbytes))
        elif thread < 128:
            if cutlass.const_expr(waits):
                ring.wait_full(cursor)
            out[thread] = tile[0, thread]
            ring.release(cursor.stage)
        cursor = ring.next(cursor)


def run(steps=5, stuck_block=-1, waits=True):
    source = tensor_map.tiled(torch.ones(5, 128), (128, 1))
    with ck.simulate("sm_90a") as simulation:
        ck.Launch(
            stream, source, torch.zeros(128), steps, stuck_block, waits, grid=3, block=160, shared_bytes=2048
        ).run()
    return simulation.launches[0]


def test_the_stages_of_a_ring_are_recognised():
    launch = run()
    block = Block(launch.timeline, 0)
    assert [row.name for row in block.warp_rows()] == ["warps 0–3", "warp 4"]
    assert [row.name for row in block.barrier_rows()][:2] == ["full 0 at 0x400", "empty 0 at 0x408"]
    fills = [[span.fill for span in row.spans] for row in block.stage_rows()]
    assert fills == [[LIGHT_BLUE, LIGHT_GREEN] * 3, [LIGHT_BLUE, LIGHT_GREEN] * 2]
    assert "stream, block (0, 0, 0)" in words(launch.draw())
    assert is_whole(rendered := pixels(launch))
    assert not area(rendered, RED)


def test_a_deadlock_is_marked_in_its_own_block_with_the_kernels_lines():
    with pytest.raises(Finding, match=r"test_timeline.py:\d+: ring.wait_full") as caught:
        run(stuck_block=2)
    timeline = pickle.loads(pickle.dumps(caught.value)).timeline
    for part in ("block (2, 0, 0): deadlock", "warps 0–3: ring.wait_full(cursor)", "has 128 of 129 arrivals"):
        assert part in words(timeline.draw())
    assert len(timeline.events) < 40, "waits that time out must not crowd out what led to them"
    assert is_whole(rendered := pixels(timeline))
    assert area(rendered, RED)
    assert not area(pixels(timeline.draw(start=0, count=5)), RED)


def test_a_race_is_marked():
    with pytest.raises(Finding) as caught:
        run(waits=False)
    assert caught.value.kind in words(caught.value.timeline.draw())
    assert len(caught.value.timeline.marks) == 1


def test_a_long_launch_keeps_its_last_events(monkeypatch):
    monkeypatch.setattr(history, "KEPT_EVENTS", 100)
    timeline = run(steps=50).timeline
    assert (len(timeline.events), timeline.events[-1].action) == (100, history.Action.EXIT)
    assert f"after {timeline.skipped} of the launch" in words(timeline.draw())
    with pytest.raises(ValueError, match="the block has 100 events"):
        timeline.draw(start=100)
    with pytest.raises(ValueError, match="block is 1; pass 0 to 0"):
        timeline.draw(1)
