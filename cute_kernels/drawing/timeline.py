"""A simulated block's warps, stages and barriers, event by event."""

import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cute_kernels.sim.history import Action, Event, Mark, Timeline
from primitives.drawing import Picture
from primitives.drawing.canvas import (
    BLUE,
    FAINT,
    GREEN,
    INK,
    LIGHT_BLUE,
    LIGHT_GREEN,
    LIGHT_ORANGE,
    ORANGE,
    PAPER,
    PURPLE,
    RED,
    RULE,
    Canvas,
)

_WIDTH, _ROW, _LEFT = 560, 15, 96
_WAITING, _SYNCING, _LOADING, _HOLDING = LIGHT_ORANGE, "#d5d9df", LIGHT_BLUE, LIGHT_GREEN
_MARKERS = {
    Action.COPY: (">", BLUE, "starts a copy"),
    Action.LAND: ("v", BLUE, "bytes land"),
    Action.ARRIVE: ("^", ORANGE, "arrival"),
    Action.PHASE: ("|", INK, "phase ends"),
    Action.MULTIPLY: ("s", GREEN, "multiplies"),
    Action.DRAIN: ("+", GREEN, "wgmma.wait"),
    Action.TENSOR_MEMORY: ("D", PURPLE, "tensor-memory access"),
    Action.STORE: ("<", PURPLE, "starts a store"),
    Action.EXIT: ("o", FAINT, "exits"),
}
_FILLS = {_WAITING: "waits for an mbarrier", _SYNCING: "waits at a sync", _LOADING: "loading", _HOLDING: "in use"}


class Span(NamedTuple):
    start: int
    end: int
    fill: str
    label: str = ""


@dataclass
class Row:
    """`points` are events by their number. A `mark` is where a finding stopped these warps."""

    name: str
    spans: list[Span]
    points: list[tuple[int, Action]]
    mark: Mark | None = None


class Block:
    """The events of one block, and the stages that they show.

    A barrier that copies complete on is a stage's "full" barrier, and the one that their issuer passed just before is
    its "empty" barrier. So any ring is recognised, however it is written.
    """

    def __init__(self, timeline: Timeline, number: int) -> None:
        self.number, self.marks = number, timeline.marks
        self.warps = range(number * timeline.warps_per_block, (number + 1) * timeline.warps_per_block)
        self.events = [e for e in timeline.events if self._owns(e) or any(warp in self.warps for warp in e.warps)]
        self.barriers = sorted({e.barrier for e in self.events if e.barrier and self._owns(e)})
        filled = {e.barrier for e in self.events if e.action in (Action.COPY, Action.LAND)}
        self.stages = {full: self._empty_of(full, filled) for full in self.barriers if full in filled}
        self.names = {barrier: f"{barrier[1]:#x}" for barrier in self.barriers}
        for i, (full, empty) in enumerate(self.stages.items()):
            self.names |= {full: f"full {i}"} | ({empty: f"empty {i}"} if empty else {})

    def _owns(self, event: Event) -> bool:
        return event.barrier is not None and event.barrier[0] == self.number

    def _empty_of(self, full: tuple[int, int], filled: set[tuple[int, int] | None]) -> tuple[int, int] | None:
        passed: dict[tuple[int, ...], tuple[int, int] | None] = {}
        for event in self.events:
            if event.action is Action.PASS:
                passed[event.warps] = None if event.barrier in filled else event.barrier
            elif event.action is Action.COPY and (empty := passed.pop(event.warps, None)) and event.barrier == full:
                return empty
        return None

    def warp_rows(self) -> list[Row]:
        """Neighbouring warps that did the same things share a row."""
        rows = []
        for _, group in itertools.groupby(self.warps, self._deeds):
            first, *others = (warp - self.warps.start for warp in group)
            name = f"warps {first}–{others[-1]}" if others else f"warp {first}"
            rows.append(self._warp_row(name, self.warps.start + first))
        return rows

    def _deeds(self, warp: int) -> object:
        deeds = [(e.action, e.barrier) for e in self.events if warp in e.warps]
        return warp // 4, deeds, [warp in mark.warps for mark in self.marks]

    def _warp_row(self, name: str, warp: int) -> Row:
        row = Row(name, [], [], next((mark for mark in self.marks if warp in mark.warps), None))
        open_waits: dict[tuple[int, int] | None, int] = {}
        for time, (action, warps, barrier) in enumerate(self.events):
            if warp in warps and action in (Action.WAIT, Action.SYNC):
                open_waits.setdefault(barrier, time)
            elif warp in warps and action is Action.PASS and barrier in open_waits:
                row.spans.append(self._wait(open_waits.pop(barrier), time, barrier))
            elif warp in warps and action in _MARKERS:
                row.points.append((time, action))
        row.spans += [self._wait(start, len(self.events), barrier) for barrier, start in open_waits.items()]
        row.spans.sort(key=lambda span: span.fill != _SYNCING)
        return row

    def _wait(self, start: int, end: int, barrier: tuple[int, int] | None) -> Span:
        return Span(start, end, _WAITING, self.names[barrier]) if barrier else Span(start, end, _SYNCING, "sync")

    def stage_rows(self) -> list[Row]:
        rows = []
        for i, (full, empty) in enumerate(self.stages.items()):
            changes = {(Action.COPY, full): _LOADING, (Action.PHASE, full): _HOLDING, (Action.PHASE, empty): ""}
            states = [(t, changes[key]) for t, e in enumerate(self.events) if (key := (e.action, e.barrier)) in changes]
            runs = [next(run) for _, run in itertools.groupby(states, lambda state: state[1])]
            pairs = itertools.pairwise([*runs, (len(self.events), "")])
            rows.append(Row(f"stage {i}", [Span(start, end, fill) for (start, fill), (end, _) in pairs if fill], []))
        return rows

    def barrier_rows(self) -> list[Row]:
        rows, shown = [], (Action.ARRIVE, Action.LAND, Action.PHASE)
        for barrier, name in self.names.items():
            points = [(t, e.action) for t, e in enumerate(self.events) if e.barrier == barrier and e.action in shown]
            address = f"{barrier[1]:#x}"
            rows.append(Row(f"{'barrier' if name == address else name} at {address}", [], points))
        return rows


def draw(timeline: Timeline, number: int | None, start: int | None, count: int) -> Picture:
    if number is None:
        number = timeline.marks[0].warps[0] // timeline.warps_per_block if timeline.marks else 0
    if not 0 <= number < len(timeline.blocks):
        raise ValueError(f"block is {number}; pass 0 to {len(timeline.blocks) - 1}, an index into `blocks`")
    block = Block(timeline, number)
    total = len(block.events)
    start = (max(total - count, 0) if timeline.finding else 0) if start is None else start
    if count < 1 or not 0 <= start < max(total, 1):
        raise ValueError(f"start is {start} and count {count}; the block has {total} events, so choose among those")
    window = range(start, min(start + count, total))
    earlier = f", after {timeline.skipped} of the launch that were not kept" * bool(timeline.skipped)
    canvas = Canvas(
        f"{timeline.kernel}, block {timeline.blocks[number]}{f': {timeline.finding}' * bool(timeline.finding)}",
        f"Events {window.start} to {window.stop} of {total}{earlier}. This is one legal order, not time: "
        "copies land as late as they can.",
    )
    groups = [block.warp_rows(), *map(_active, (block.stage_rows(), block.barrier_rows()), [window] * 2)]
    _paint(canvas, groups, window, ends=window.stop == total)
    for row in groups[0] if window.stop == total else ():
        if row.mark:
            canvas.text(0, canvas.bottom + 12, f"{row.name}: {row.mark.line}", color=RED, size=7.5, bold=True)
            for line in [part for text in row.mark.reason.splitlines() for part in textwrap.wrap(text, 160)][:6]:
                canvas.text(0, canvas.bottom + 7, line, color=RED, size=7.5)
    return canvas.picture()


def _active(rows: list[Row], window: range) -> list[Row]:
    """Of many rows, only those in which something changes."""
    changing = (row for row in rows if any(time in window for time, *_ in (*row.points, *row.spans)))
    return rows if len(rows) <= 12 else list(changing)


def _paint(canvas: Canvas, groups: Sequence[list[Row]], window: range, ends: bool) -> None:
    step, y, used = min(_WIDTH / (len(window) + 1), 24), canvas.bottom + 10, set[object]()
    right = _LEFT + (len(window) + 1) * step
    places: dict[Action, list[tuple[float, float]]] = {action: [] for action in _MARKERS}

    def x(time: int) -> float:
        return _LEFT if time < window.start else right if time >= window.stop else _LEFT + (time - window[0] + 1) * step

    for rows in filter(None, groups):
        for row in rows:
            canvas.text(_LEFT - 5, y + _ROW / 2, row.name, size=7.5, align="right")
            canvas.box(_LEFT, y + 1, right - _LEFT, _ROW - 2, PAPER)
            for span in row.spans:
                if (width := x(span.end) - x(span.start)) > 0:
                    crowded = any(span.start < time < span.end for time, _ in row.points)
                    canvas.cell(x(span.start), y + 1, width, _ROW - 2, span.fill, "" if crowded else span.label)
                    used.add(span.fill)
            for time, action in row.points:
                places[action] += [(x(time), y + _ROW / 2)] * (time in window)
            if row.mark and ends:
                canvas.markers([(right + 7, y + _ROW / 2)], "X", RED, 10)
            y += _ROW
        canvas.lines([[(0, y + 3), (right, y + 3)]], RULE)
        y += 6
    for action, (shape, color, _) in _MARKERS.items():
        canvas.markers(places[action], shape, color, 12 if shape == "|" else min(5, max(3.8, 1.3 * step)))
    for time in window:
        if time % (10 if step > 2.5 else 100) == 0:
            canvas.text(x(time), y + 3, str(time), size=6.5, color=FAINT, align="center")
    fills = [("", fill, meaning) for fill, meaning in _FILLS.items() if fill in used]
    canvas.legend(0, y + 19, fills + [marker for action, marker in _MARKERS.items() if places[action]])
