"""Tensor maps, tiles and fragments."""

import subprocess
import sys
from pathlib import Path

import cutlass
import pytest
import torch
from matplotlib import style

from primitives import layouts, tensor_map
from primitives.drawing.canvas import BLUE, LIGHT_BLUE, LIGHT_ORANGE
from tests.drawing.support import area, is_whole, pixels, words

IMAGES = torch.zeros(2, 5, 6, 16, dtype=torch.float16)
PADDED = tensor_map.im2col(IMAGES, 16, 30, lower=(-1, -1), upper=(-1, -1))


@pytest.mark.parametrize(
    ("thing", "expected"),
    [
        (tensor_map.tiled(torch.zeros(1000), (64,)), "goes on beyond"),
        (tensor_map.tiled(torch.zeros(1, 1).expand(2**30, 1), (4, 256)), "4096 bytes"),
        (tensor_map.tiled(torch.zeros(2, 2, 3, 20, 24), (8, 10, 2, 1, 2), steps=(1, 2, 1, 1, 1)), "first of 4"),
        (tensor_map.im2col(IMAGES[0], 16, 256, swizzle=32), "more images follow"),
        (tensor_map.im2col(IMAGES[None], 16, 40, steps=(2, 2, 1)), "tensor[0, 1], w 0 to 5, h 0 to 4"),
        (layouts.TileLayout(8, 64), "8-way bank conflicts"),
        (layouts.TileLayout(64, 128, cutlass.Int8, 128), "no bank conflicts"),
        (layouts.ldmatrix(2, transpose=True), "ldmatrix.x2.trans: 16×8"),
        (layouts.accumulator(256), "64×256"),
        (layouts.tensor_memory("32x32b", 4), "32×4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_things_draw_themselves(thing, expected):
    assert expected in words(thing.draw())
    assert is_whole(pixels(thing))


def outside(picture):
    """The share of a copy that is drawn as outside the tensor. These tiles use neither color."""
    rendered = pixels(picture)
    return area(rendered, LIGHT_ORANGE) / (area(rendered, LIGHT_ORANGE) + area(rendered, LIGHT_BLUE))


def test_a_copy_shows_how_much_of_it_is_outside():
    map = tensor_map.tiled(torch.zeros(20, 24), (16, 16))
    assert [outside(map.draw(at)) for at in [(0, 0), (16, 12), (-16, 0)]] == pytest.approx([0, 0.75, 1], abs=0.02)
    assert [outside(PADDED.draw(offsets=tap)) for tap in [(1, 1), (0, 0)]] == pytest.approx([0, 10 / 30], abs=0.03)


def test_a_users_style_changes_nothing():
    plain = pixels(layouts.ldmatrix(1))
    with style.context(["dark_background", {"savefig.dpi": 30}]):
        assert (pixels(layouts.ldmatrix(1)) == plain).all()


def test_a_thread_is_picked_out():
    small, large = (area(pixels(layouts.ldmatrix(count).draw(thread=31)), BLUE) for count in (1, 4))
    assert large == pytest.approx(4 * small, rel=0.1)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: PADDED.draw((0, 0)), r"coords is \(0, 0\); pass 4"),
        (lambda: PADDED.draw((0, 5, 0, 0)), "bounding box"),
        (lambda: PADDED.draw(offsets=(1,)), r"offsets is \(1,\)"),
        (lambda: layouts.ldmatrix().draw(32), "thread is 32; pass 0 to 31"),
        (lambda: layouts.TileLayout(8, 8).draw(8), "column is 8"),
    ],
)
def test_impossible_pictures_are_refused(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()


def test_imports_wait_until_they_are_needed():
    code = """
import sys
import cutlass, primitives
map = primitives.tensor_map.tiled(primitives.View(0, cutlass.Float32, (8, 8), (8, 1)), (8, 8))
assert "matplotlib" not in sys.modules
sys.modules["matplotlib"] = None
assert map._repr_png_() is None
try:
    map.draw()
except ImportError as error:
    print(error)
del sys.modules["matplotlib"]
assert map._repr_png_().startswith(b"\\x89PNG")
assert not {"cute_kernels", "torch", "matplotlib.pyplot"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "drawing needs matplotlib; install it" in done.stdout
