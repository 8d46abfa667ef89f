"""Measured ratios as one small SVG, whose colors read on both light and dark pages."""

import html
import math
from collections.abc import Callable, Sequence
from statistics import geometric_mean

from cute_kernels.bench.runner import Row

_TEXT, _FASTER, _SLOWER = "#747d88", "#2f81f7", "#d9730d"
_NAMES, _AXIS, _MEANS, _TOP, _ROW, _RADIUS = 178, 255, 70, 52, 28, 3.5
_PEERS: dict[str, Callable[[Row], float | None]] = {
    "Speed over eager torch": lambda row: row.peers.get("torch"),
    "Speed over the fastest peer": lambda row: min(row.peers.values(), default=None),
}
_FAMILIES = {
    "gemm": "bf16 GEMM",
    "typed": "fp8, int8, float32",
    "fused": "Fused GEMM",
    "grouped": "Grouped GEMM",
    "chained": "Chained GEMM",
    "scatter": "Scatter-add",
    "conv": "Convolution",
    "mla": "MLA attention",
}


def families(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows by the title that goes with the first word of their names."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        word = row.name.split()[0]
        groups.setdefault(_FAMILIES.get(word, word.capitalize()), []).append(row)
    return groups


def svg(rows: Sequence[Row], setting: str) -> str:
    """A line for each family with a dot for each row, on a log scale, beside eager torch and the fastest peer."""
    groups = families([row for row in rows if row.peers])
    if not groups:
        raise ValueError("no row was timed beside a peer; run the benchmark with --peers torch, or with its defaults")
    groups["All"] = [row for group in groups.values() for row in group]
    width, bottom = _NAMES + len(_PEERS) * (_AXIS + _MEANS), _TOP + _ROW * len(groups)
    parts = [_text(0, 14, setting, 'font-size="12"')]
    for i, (name, group) in enumerate(groups.items()):
        y = _TOP + _ROW * (i + 0.5)
        if i % 2 == 0:
            parts.append(f'<rect y="{y - _ROW / 2:g}" width="{width}" height="{_ROW}" rx="3" opacity=".08"/>')
        parts.append(_text(6, y + 4, f"{name} ({len(group)})", 'font-weight="600"'))
    for i, (title, peer) in enumerate(_PEERS.items()):
        ratios = [{row.name: time / row.ours for row in group if (time := peer(row))} for group in groups.values()]
        parts += _panel(_NAMES + i * (_AXIS + _MEANS), bottom, title, ratios)
    note = "A dot is a case, orange if over 1% slower. The bar and the figure are the geometric mean."
    if lacking := sum("torch" not in row.peers for row in groups["All"]):
        note += f" {lacking} have no torch time."
    parts.append(_text(0, bottom + 36, note, 'font-size="12"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 42}" width="{width}" role="img" '
        f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="13" fill="{_TEXT}">\n'
        "<title>Measured speed over eager torch and over the fastest peer</title>\n" + "\n".join(parts) + "\n</svg>\n"
    )


def _panel(left: float, bottom: float, title: str, groups: Sequence[dict[str, float]]) -> list[str]:
    """The last group is that of all rows, of which only the mean is drawn. The slowest dots lie on top."""
    every = [1.0, *groups[-1].values()]
    low, high = math.log2(min(every)) - 0.15, math.log2(max(every)) + 0.15

    def x(ratio: float) -> float:
        return round(left + _AXIS * (math.log2(ratio) - low) / (high - low), 1)

    parts = [_text(left, _TOP - 10, title, 'font-weight="600"')]
    ticks = [2.0**power for power in range(math.ceil(low), math.floor(high) + 1)]
    for tick in ticks + [t for t in (0.75, 1.25, 1.5) if high - low < 2.5 and low < math.log2(t) < high]:
        parts.append(f'<path d="M{x(tick)} {_TOP}V{bottom}" stroke="{_TEXT}" opacity="{0.9 if tick == 1 else 0.25}"/>')
        parts.append(_text(x(tick), bottom + 15, f"{tick:g}×", 'font-size="11" text-anchor="middle"'))
    for i, ratios in enumerate(groups):
        if not ratios:
            continue
        y, mean = _TOP + _ROW * (i + 0.5), geometric_mean(ratios.values())
        dots = sorted(ratios.items(), key=lambda item: -item[1]) if i < len(groups) - 1 else []
        for (name, ratio), shift in zip(dots, _spread([x(ratio) for _, ratio in dots]), strict=True):
            style = f'r="{_RADIUS}" fill="{_SLOWER if ratio < 0.99 else _FASTER}" opacity=".8"'
            tip = f"<title>{html.escape(name)}: {ratio:.2f}×</title>"
            parts.append(f'<circle cx="{x(ratio)}" cy="{y + shift:g}" {style}>{tip}</circle>')
        parts.append(f'<rect x="{x(mean) - 1:g}" y="{y - 11:g}" width="2" height="22"/>')
        parts.append(_text(left + _AXIS + 48, y + 4, f"{mean:.2f}×", 'font-weight="600" text-anchor="end"'))
    return parts


def _spread(places: Sequence[float]) -> list[float]:
    """How far up or down to move each dot, in order from the right, so that few of them hide one another."""
    latest, shifts = dict.fromkeys((0, -4.5, 4.5, -9, 9), math.inf), []
    for place in places:
        shifts.append(max(latest, key=lambda shift: min(latest[shift], place + 2 * _RADIUS)))
        latest[shifts[-1]] = place
    return shifts


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{html.escape(text)}</text>'
