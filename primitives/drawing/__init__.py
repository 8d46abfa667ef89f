"""Objects that draw themselves in a notebook. Only the other modules of this package import matplotlib."""

import importlib.util
import io
from dataclasses import dataclass
from os import PathLike
from typing import Any

_OWN_STYLE = {"facecolor": "auto", "dpi": "figure", "transparent": False}
"""A user's matplotlib style would otherwise put dark text on a dark sheet."""


@dataclass(frozen=True)
class Picture:
    """A matplotlib `figure`, which a notebook shows whether or not pyplot is in use."""

    figure: Any

    def save(self, path: str | PathLike[str]) -> None:
        """Write it in the format that the suffix names, such as .png, .svg or .pdf."""
        self.figure.savefig(path, **_OWN_STYLE)

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.figure.savefig(file, format="png", **_OWN_STYLE)
        return file.getvalue()


class Drawable:
    """A notebook shows `draw()` for such an object, or its text if matplotlib is not installed."""

    def draw(self) -> Picture:
        raise NotImplementedError

    def _repr_png_(self) -> bytes | None:
        return self.draw()._repr_png_() if importlib.util.find_spec("matplotlib") else None
