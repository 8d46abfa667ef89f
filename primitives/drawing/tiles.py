"""A shared-memory tile in its banks."""

from primitives.drawing import Picture
from primitives.drawing.canvas import FAINT, INK, PASTELS, Canvas
from primitives.layouts import CHUNK, TileLayout

_LINE = 128
"""The bytes that cover all 32 banks."""
_LINES, _WIDTH, _HEIGHT, _LEFT = 16, 35, 13.5, 30


def draw(tile: TileLayout, column: int) -> Picture:
    if not 0 <= column < tile.columns:
        raise ValueError(f"column is {column}; pass 0 to {tile.columns - 1}")
    canvas = Canvas(f"{tile.rows}×{tile.columns} {tile.dtype.__name__} tile, {swizzle_name(tile.swizzle)}")
    paint(canvas, 0, 24, tile, column)
    return canvas.picture()


def swizzle_name(swizzle: int) -> str:
    return f"{swizzle}-byte swizzle" if swizzle else "no swizzle"


def paint(canvas: Canvas, x: float, y: float, tile: TileLayout, column: int = 0) -> None:
    """The first lines of memory, with each chunk in the color of its column."""
    run, left, top = CHUNK // tile.itemsize, x + _LEFT, y + 8
    chunks = [(row, first) for row in range(tile.rows) for first in range(0, tile.columns, run)]
    shown = [(row, first, *divmod(tile.offset(row, first), _LINE)) for row, first in chunks[: _LINES * _LINE // CHUNK]]
    lines = 1 + max(line for *_, line, _ in shown)
    canvas.text(left - 4, y, "banks", size=7, color=FAINT, align="right")
    for i in range(_LINE // CHUNK):
        canvas.text(left + (i + 0.5) * _WIDTH, y, f"{4 * i}–{4 * i + 3}", size=7, color=FAINT, align="center")
    for line in range(lines):
        canvas.text(left - 4, top + (line + 0.5) * _HEIGHT, f"+{line * _LINE}", size=6.5, color=FAINT, align="right")
    places = [(row, first, left + byte // CHUNK * _WIDTH, top + line * _HEIGHT) for row, first, line, byte in shown]
    for row, first, across, down in places:
        canvas.cell(across, down, _WIDTH, _HEIGHT, PASTELS[first // run % len(PASTELS)], f"{row}, {first}")
    for row, first, across, down in places:
        if row < 8 and first == column // run * run:
            canvas.box(across, down, _WIDTH, _HEIGHT, edge=INK, line=1.2)
    ways, hidden = tile.conflicts(column), len(chunks) - len(shown)
    notes = [
        f"A cell is 16 bytes: its row, and its first column.{f' {hidden * CHUNK} more bytes follow.' * bool(hidden)}",
        f"Outlined: one matrix of an ldmatrix, with {f'{ways}-way' if ways > 1 else 'no'} bank conflicts.",
    ]
    for i, note in enumerate(notes):
        canvas.text(x, top + lines * _HEIGHT + 11 + 11 * i, note, size=7.5, color=FAINT)
