"""A tensor map: the box of one copy in its tensor, and the tile that it fills."""

import itertools
from collections.abc import Sequence

import numpy as np

from primitives.drawing import Picture, tiles
from primitives.drawing.canvas import BLUE, FAINT, LIGHT_BLUE, LIGHT_ORANGE, PAPER, RULE, Canvas
from primitives.layouts import box_rows
from primitives.tensor_map import TensorMap

_WIDTH, _HEIGHT, _LEFT = 290, 216, 26
_INSIDE, _OUTSIDE = LIGHT_BLUE, LIGHT_ORANGE
_BOXES = 8
"""The most boxes that are shown along each side."""
_PLANES, _PIXELS = 4, 24
"""The most images that are shown of an im2col copy, and the most pixels along a side."""


def draw(map: TensorMap, coords: Sequence[int] | None, offsets: Sequence[int] | None) -> Picture:
    if not isinstance(map.address, int):
        raise ValueError(f"{map} is being traced, so its sizes are not known; draw one made from a torch tensor")
    first = (0,) * map.rank if map.corners is None else (0, *map.corners[0], 0)
    start, tap = tuple(first if coords is None else coords), tuple(offsets or ())
    _check(map, start, tap)
    shape, kind = "×".join(str(size) for size in map.shape[::-1]), "Tiled" if map.corners is None else "im2col"
    steps = f", steps {map.steps}" if max(map.steps) > 1 else ""
    canvas = Canvas(
        f"{kind} map of {shape} {map.dtype.__name__}: box {map.box}{steps}, {tiles.swizzle_name(map.swizzle)}",
        f"The copy at {start}{f' with offsets {tap}' * bool(tap)} moves {map.nbytes} bytes. "
        "Boxes and coordinates are innermost first.",
    )
    top, tile_left = canvas.bottom + 18, _LEFT + _WIDTH + 16
    canvas.text(0, top, "Global memory", bold=True)
    if map.corners is None:
        _paint_box(canvas, top + 22, map, start)
    else:
        _paint_pixels(canvas, top + 22, map, start, tap)
    outside = f"outside: loaded as {'NaN' if map.nan_fill else '0'}, not stored"
    canvas.legend(0, canvas.bottom + 12, [("", _INSIDE, "copied"), ("", _OUTSIDE, outside)])
    canvas.text(tile_left, top, "Shared memory", bold=True)
    tiles.paint(canvas, tile_left, top + 14, map.tile_layout)
    return canvas.picture()


def _check(map: TensorMap, start: tuple[int, ...], tap: tuple[int, ...]) -> None:
    if len(start) != map.rank:
        raise ValueError(f"coords is {start}; pass {map.rank} of them, innermost first")
    if tap and (map.corners is None or len(tap) != map.rank - 2):
        raise ValueError(f"offsets is {tap}; only an im2col map takes them, one for each of w, h and d")
    for place, size, lower, upper in zip(start[1:], map.shape[1:], *(map.corners or ((), ())), strict=False):
        if not lower <= place < size + upper:
            raise ValueError(f"coords is {start}; keep each position in the bounding box, {map.corners} from the edges")


def _window(first: int, side: int, size: int, boxes: int) -> tuple[int, int]:
    """The indices to show along one axis: the box, and as much of the tensor as fits in this many boxes."""
    low = max(min(first, 0), min(first - boxes // 2 * side, size - boxes * side))
    return low, min(max(size, first + side), low + boxes * side)


def _paint_box(canvas: Canvas, top: float, map: TensorMap, start: tuple[int, ...]) -> None:
    """The two innermost dimensions, ruled into boxes."""
    firsts, sides, sizes = ((*values, rest)[:2] for values, rest in ((start, 0), (map.box, 1), (map.shape, 1)))
    (left, right), (upper, lower) = (_window(*axis, _BOXES) for axis in zip(firsts, sides, sizes, strict=True))
    across, down = _WIDTH / (right - left), min(_HEIGHT / (lower - upper), 24)

    def area(columns: tuple[int, int], rows: tuple[int, int], fill: str, edge: str = "none", line: float = 1) -> None:
        x0, x1, y0, y1 = max(columns[0], left), min(columns[1], right), max(rows[0], upper), min(rows[1], lower)
        if x0 < x1 and y0 < y1:
            corner = _LEFT + (x0 - left) * across, top + (y0 - upper) * down
            canvas.box(*corner, (x1 - x0) * across, (y1 - y0) * down, fill, edge, line)

    area((0, sizes[0]), (0, sizes[1]), PAPER)
    columns, rows = ((first, first + side) for first, side in zip(firsts, sides, strict=True))
    present = all(0 <= place < size for place, size in zip(start[2:], map.shape[2:], strict=True))
    taken = [(row, row + 1) for row in box_rows(map, start)[0].tolist()] if map.steps[1:2] > (1,) else [rows]
    for low, high in taken:
        area(columns, (low, high), _OUTSIDE)
        if present:
            area((max(columns[0], 0), min(columns[1], sizes[0])), (max(low, 0), min(high, sizes[1])), _INSIDE)
    xs, ys = (
        [i for i in [*range(max(low, 0) // side * side, min(high + 1, size), side), size] if low <= i <= high]
        for (low, high), side, size in zip(((left, right), (upper, lower)), sides, sizes, strict=True)
    )
    for x_range, y_range in itertools.product(itertools.pairwise(xs), itertools.pairwise(ys)):
        area(x_range, y_range, "none", RULE, 0.5)
    whole = max(left, upper) <= 0 and right >= sizes[0] and lower >= sizes[1]
    area((0, sizes[0]), (0, sizes[1]), "none", FAINT if whole else RULE, 0.8)
    area(columns, rows, "none", BLUE, 1.4)
    for x in xs:
        if x == xs[-1] or (xs[-1] - x) * across > 20:
            canvas.text(_LEFT + (x - left) * across, top - 7, str(x), size=6.5, color=FAINT, align="center")
    for y in ys:
        if y == ys[-1] or (ys[-1] - y) * down > 8:
            canvas.text(_LEFT - 4, top + (y - upper) * down, str(y), size=6.5, color=FAINT, align="right")
    if not whole:
        canvas.text(0, canvas.bottom + 10, "The tensor goes on beyond this part.", size=7.5, color=FAINT)
    if map.rank > 2:
        index = ", ".join(str(place) for place in start[:1:-1])
        count = map.tile_layout.rows // map.tile_shape[1]
        note = f"This is tensor[{index}]{f', the first of {count} matrices in the box' * (count > 1)}."
        canvas.text(0, canvas.bottom + 10, note, size=7.5, color=FAINT)


def _paint_pixels(canvas: Canvas, top: float, map: TensorMap, start: tuple[int, ...], tap: tuple[int, ...]) -> None:
    """The images that an im2col copy visits, with each pixel's row in the tile."""
    places, sizes = box_rows(map, start, tap), list(map.shape[1:])
    if map.rank == 3:
        places.insert(1, np.zeros_like(places[0]))
        sizes.insert(1, 1)
    visits = list(zip(*(place.tolist() for place in places), strict=True))
    planes = list(dict.fromkeys(visit[2:] for visit in visits))
    spans = []
    for place, size in zip(places[:2], sizes, strict=False):
        low, high = min(int(place.min()), 0), max(int(place.max()) + 1, size)
        low = max(low, min(int(place[0]) - 2, high - _PIXELS))
        spans.append(range(low, min(high, low + _PIXELS, max(int(place.max()) + 3, low + 10))))
    abreast = 2 if len(planes) > 2 and map.rank > 3 else 1
    stacked = -(-min(len(planes), _PLANES) // abreast)
    cell = min(20, (_WIDTH / abreast - 10) / len(spans[0]), ((_HEIGHT + 40) / stacked - 18) / len(spans[1]))
    for i, plane in enumerate(planes[:_PLANES]):
        left, upper = 4 + i % abreast * (_WIDTH / abreast + 10), top + i // abreast * (len(spans[1]) * cell + 18)
        name = f"tensor[{', '.join(str(index) for index in plane[::-1])}]"
        ranges = [f"{axis} {span[0]} to {span[-1]}" for axis, span in zip("wh"[: map.rank - 2], spans, strict=False)]
        canvas.text(left, upper - 7, ", ".join([name, *ranges]), size=7, color=FAINT)
        order = {visit[:2]: row for row, visit in enumerate(visits) if visit[2:] == plane}
        for (x, w), (y, h) in itertools.product(*(enumerate(span) for span in spans)):
            inside = all(0 <= place < size for place, size in zip((w, h, *plane), sizes, strict=True))
            if (w, h) in order:
                fill, label = (_INSIDE if inside else _OUTSIDE), str(order[w, h])
                canvas.cell(left + x * cell, upper + y * cell, cell, cell, fill, label)
            elif inside:
                canvas.cell(left + x * cell, upper + y * cell, cell, cell, PAPER, "")
    more = f" {len(planes) - _PLANES} more images follow." * (len(planes) > _PLANES)
    canvas.text(0, canvas.bottom + 10, f"A cell is a pixel, with its row in the tile.{more}", size=7.5, color=FAINT)
