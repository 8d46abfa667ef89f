"""A sheet of matplotlib that is measured in points from its top left, and grows to fit what is drawn."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

from primitives.drawing import Picture

try:
    from matplotlib import collections, font_manager, textpath, transforms
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("drawing needs matplotlib; install it, or the `notebooks` extra of cute-kernels") from error

INK, FAINT, RULE, PAPER = "#1f2328", "#656d76", "#c4cbd3", "#f1f3f6"
BLUE, ORANGE, GREEN, RED, PURPLE = "#2b6cb8", "#d9822b", "#2f9160", "#cf222e", "#8055c2"
LIGHT_BLUE, LIGHT_ORANGE, LIGHT_GREEN = "#a9cdf2", "#fbcf9c", "#b3e2b8"
PASTELS = (LIGHT_GREEN, "#d2c2f0", "#f3e69a", "#a5e0de", "#f6b6b6", "#e0cbbb", LIGHT_BLUE, LIGHT_ORANGE)

_FONT = font_manager.FontProperties(family="DejaVu Sans")
_MARGIN, _DPI = 10, 120
Align = Literal["left", "center", "right"]


def new_figure(width: float, height: float) -> Figure:
    """A white figure of this many points that pyplot does not know of."""
    return Figure((width / 72, height / 72), dpi=_DPI, facecolor="white", layout="none")


@functools.lru_cache(maxsize=4096)
def _outline(text: str) -> Any:
    """The glyphs of `text` at size 1, centred on the origin, with y downwards."""
    path = textpath.TextPath((0, 0), text, size=1, prop=_FONT)
    return path.transformed(transforms.Affine2D().translate(-text_width(text, 1) / 2, -0.36).scale(1, -1))


def text_width(text: str, size: float) -> float:
    return textpath.text_to_path.get_text_width_height_descent(text, _FONT, False)[0] * size / _FONT.get_size()


class Canvas:
    """Boxes lie in the order in which they are drawn; lines, markers and text lie above them."""

    def __init__(self, title: str, *notes: str) -> None:
        self._figure = new_figure(72, 72)
        self._axes = self._figure.add_axes((0, 0, 1, 1), frameon=False)
        self._axes.set_axis_off()
        self._boxes: list[tuple[list[tuple[float, float]], str, str, float]] = []
        self._labels: dict[str, list[Any]] = {}
        self.left = self.right = self.bottom = 0.0
        self.text(0, 6, title, size=11, bold=True)
        for i, note in enumerate(notes):
            self.text(0, 22 + 12 * i, note, color=FAINT)

    def _cover(self, left: float, right: float, bottom: float) -> None:
        self.left, self.right, self.bottom = min(self.left, left), max(self.right, right), max(self.bottom, bottom)

    def box(
        self, x: float, y: float, width: float, height: float, fill: str = "none", edge: str = "none", line: float = 0.6
    ) -> None:
        corners = [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]
        self._boxes.append((corners, fill, edge, line))
        self._cover(x, x + width, y + height)

    def cell(self, x: float, y: float, width: float, height: float, fill: str, label: str, color: str = INK) -> None:
        """A box with its label, if that fits legibly. Such labels are shapes, since hundreds of texts are slow."""
        self.box(x, y, width, height, fill, "white", min(0.6, width / 8, height / 8))
        size = min(7.5, 0.7 * height, 0.86 * width / text_width(label, 1)) if label and height > 6 else 0
        if size >= 4.4:
            place = transforms.Affine2D().scale(size).translate(x + width / 2, y + height / 2)
            self._labels.setdefault(color, []).append(_outline(label).transformed(place))

    def text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        size: float = 8,
        color: str = INK,
        align: Align = "left",
        bold: bool = False,
    ) -> None:
        """One line whose middle is at height `y`."""
        style: dict[str, Any] = {"size": size, "color": color, "weight": "bold" if bold else "normal", "ha": align}
        self._axes.text(x, y + 0.36 * size, text, family=_FONT.get_family(), parse_math=False, usetex=False, **style)
        width = text_width(text, size) * (1.16 if bold else 1.02)
        left = x - width * {"left": 0, "center": 0.5, "right": 1}[align]
        self._cover(left, left + width, y + size / 2)

    def lines(self, paths: Sequence[Sequence[tuple[float, float]]], color: str, width: float = 0.6) -> None:
        self._axes.add_collection(collections.LineCollection(paths, colors=color, linewidths=width, zorder=2))

    def markers(self, places: Sequence[tuple[float, float]], shape: str, color: str, size: float = 5) -> None:
        """Matplotlib's marker `shape` at each place."""
        style: dict[str, Any] = {"color": color, "markersize": size, "markeredgewidth": 1.2 * (shape in "|x+")}
        self._axes.plot([x for x, _ in places], [y for _, y in places], shape, zorder=3, **style)
        for x, y in places:
            self._cover(x - size / 2, x + size / 2, y + size / 2)

    def legend(self, x: float, y: float, entries: Sequence[tuple[str, str, str]], width: float = 640) -> None:
        """Rows of (marker shape, color, meaning). The shape "" is a box."""
        start = x
        for shape, color, meaning in entries:
            if x + (length := 24 + text_width(meaning, 7.5)) > start + width:
                x, y = start, y + 13
            if shape:
                self.markers([(x + 5, y)], shape, color)
            else:
                self.box(x, y - 4, 10, 8, color)
            self.text(x + 14, y, meaning, size=7.5, color=FAINT)
            x += length

    def picture(self) -> Picture:
        if self._boxes:
            corners, fills, edges, lines = zip(*self._boxes, strict=True)
            boxes = collections.PolyCollection(corners, facecolors=fills, edgecolors=edges, linewidths=lines, zorder=1)
            self._axes.add_collection(boxes)
        for color, paths in self._labels.items():
            self._axes.add_collection(collections.PathCollection(paths, facecolors=color, linewidths=0, zorder=3))
        left, right, bottom = self.left - _MARGIN, self.right + _MARGIN, self.bottom + _MARGIN
        self._axes.set(xlim=(left, right), ylim=(bottom, -_MARGIN))
        self._figure.set_size_inches((right - left) / 72, (bottom + _MARGIN) / 72)
        return Picture(self._figure)
