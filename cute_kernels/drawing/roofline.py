"""Benchmark rows under the card's two limits."""

from collections.abc import Callable, Sequence
from typing import Any

from cute_kernels.bench.case import rates
from cute_kernels.bench.chart import families
from cute_kernels.bench.results import Results
from cute_kernels.bench.runner import Row
from primitives.drawing import Picture
from primitives.drawing.canvas import BLUE, FAINT, GREEN, INK, ORANGE, PURPLE, RED, RULE, new_figure

_COLORS, _SHAPES = (BLUE, ORANGE, GREEN, PURPLE, RED, "#1b9aaa", "#8c6d31"), "os^"
Place = Callable[[Row, float], tuple[float, float]]


def draw(results: Results) -> Picture:
    """Rows with arithmetic by their intensity, and beside them those that only move data by their size."""
    panels = [
        (paint, rows)
        for paint, multiplies in ((_arithmetic, True), (_movement, False))
        if (rows := [row for row in results.rows if row.nbytes and bool(row.flops) is multiplies])
    ]
    if not panels:
        raise ValueError("no row has its operations and bytes; run `bench --json` again")
    widths = [430 if paint is _arithmetic else 260 for paint, _ in panels]
    figure = new_figure(max(sum(widths), 430), 350)
    figure.set_layout_engine("constrained")
    figure.suptitle(results.setting, x=0.01, ha="left", size=11, weight="bold", color=INK)
    styles = {name: (_COLORS[i % 7], _SHAPES[i // 7 % 3]) for i, name in enumerate(families(results.rows))}
    (sheets,) = figure.subplots(1, len(panels), width_ratios=widths, squeeze=False)
    for axes, (paint, rows) in zip(sheets, panels, strict=True):
        _points(axes, rows, paint(axes, rows, rates(results.gpu)), styles)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_formatter("")
        axes.tick_params(which="both", labelsize=8, colors=FAINT)
        axes.set_facecolor("white")
        axes.grid(color=RULE, linewidth=0.4)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(RULE)
        for label in (axes.xaxis.label, axes.yaxis.label):
            label.set(size=8.5, color=INK)
    return Picture(figure)


def _arithmetic(axes: Any, rows: Sequence[Row], limits: tuple[float, float] | None) -> Place:
    axes.set(xscale="log", yscale="log", xlabel="Operations per byte", ylabel="TFLOP/s, in 16-bit tensor-core time")
    if limits:
        (flops, nbytes), intensities = limits, [row.flops / row.nbytes for row in rows]
        corners = [min(*intensities, flops / nbytes / 4) / 2, flops / nbytes, max(*intensities, flops / nbytes) * 2]
        label = f"{flops / 1e6:.0f} TFLOP/s, {nbytes / 1e6:.2f} TB/s"
        axes.plot(corners, [min(flops, x * nbytes) / 1e6 for x in corners], color=INK, linewidth=1, label=label)
    return lambda row, time: (row.flops / row.nbytes, row.flops / time / 1e6)


def _movement(axes: Any, rows: Sequence[Row], limits: tuple[float, float] | None) -> Place:
    axes.set(xlabel="Megabytes moved", ylabel="TB/s")
    axes.set_xscale("log", base=2)
    axes.axhline(0, color=RULE, linewidth=0.4)
    if limits:
        axes.axhline(limits[1] / 1e6, color=INK, linewidth=1)
    return lambda row, time: (row.nbytes / 1e6, row.nbytes / time / 1e6)


def _points(axes: Any, rows: Sequence[Row], place: Place, styles: dict[str, tuple[str, str]]) -> None:
    """Ours are filled, each joined to a hollow mark for eager torch."""
    for name, group in families(rows).items():
        color, shape = styles[name]
        for row in (row for row in group if "torch" in row.peers):
            (x, ours), (_, theirs) = place(row, row.ours), place(row, row.peers["torch"])
            axes.plot([x, x], [theirs, ours], color=color, linewidth=0.6, alpha=0.5)
            axes.plot(x, theirs, shape, color=color, markerfacecolor="white", markersize=3.5, markeredgewidth=0.7)
        xs, ys = zip(*(place(row, row.ours) for row in group), strict=True)
        axes.plot(xs, ys, shape, color=color, markersize=4.5, markeredgewidth=0, label=name, zorder=3)
    axes.plot([], [], "o", color=FAINT, markerfacecolor="white", markersize=3.5, label="eager torch")
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.14), "ncols": 4 if rows[0].flops else 3}
    axes.legend(fontsize=7.5, frameon=False, labelcolor=INK, handletextpad=0.3, columnspacing=1, **below)
