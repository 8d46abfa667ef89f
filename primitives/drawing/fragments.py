"""Which thread holds each element of a matrix."""

import numpy as np

from primitives.drawing import Picture
from primitives.drawing.canvas import BLUE, FAINT, INK, LIGHT_BLUE, PAPER, PASTELS, RULE, Canvas
from primitives.layouts import FragmentLayout

_COLUMNS, _HEIGHT, _OVERVIEW = 16, 13, 76


def draw(layout: FragmentLayout, thread: int) -> Picture:
    if not 0 <= thread < layout.threads:
        raise ValueError(f"thread is {thread}; pass 0 to {layout.threads - 1}")
    rows, columns = layout.positions()
    height, width, warp = int(rows.max()) + 1, int(columns.max()) + 1, thread // 32
    shown = width if width <= 32 else _COLUMNS
    legend = f"A cell is thread:element. Each thread holds {layout.elements}; those of thread {thread} are dark."
    canvas = Canvas(f"{layout.name}: {height}×{width}", legend, *filter(None, [layout.note]))
    band, left, top = height * 32 // layout.threads, 16.0, canvas.bottom + 22
    if band < height or shown < width:
        left += _overview(canvas, top, band * _HEIGHT, height // band, warp, shown / width)
    size = min(32, 600 / shown)
    for column in range(shown):
        canvas.text(left + (column + 0.5) * size, top - 6, str(column), size=6.5, color=FAINT, align="center")
    for row in range(band):
        canvas.text(left - 3, top + (row + 0.5) * _HEIGHT, str(warp * band + row), size=6.5, color=FAINT, align="right")
    for owner, i in np.argwhere((rows // band == warp) & (columns < shown)).tolist():
        fill, color = (BLUE, "white") if owner == thread else (PASTELS[owner % len(PASTELS)], INK)
        x, y = left + columns[owner, i] * size, top + rows[owner, i] % band * _HEIGHT
        canvas.cell(x, y, size, _HEIGHT, fill, f"{owner}:{i}", color)
    for column in range(0, shown - 7, 8):
        for row in range(0, band, 8):
            canvas.box(left + column * size, top + row * _HEIGHT, 8 * size, 8 * _HEIGHT, edge=FAINT)
    return canvas.picture()


def _overview(canvas: Canvas, top: float, height: float, warps: int, chosen: int, share: float) -> float:
    """The whole matrix by warps, with the part that is enlarged outlined. Returns the width taken."""
    band = height / warps
    canvas.text(_OVERVIEW / 2, top - 6, "the whole matrix", size=6.5, color=FAINT, align="center")
    for warp in range(warps):
        canvas.box(0, top + warp * band, _OVERVIEW, band, PAPER, RULE)
        canvas.text(_OVERVIEW / 2, top + (warp + 0.5) * band, f"warp {warp}", align="center")
    canvas.box(0, top + chosen * band, share * _OVERVIEW, band, LIGHT_BLUE, BLUE, 1)
    return _OVERVIEW + 14
