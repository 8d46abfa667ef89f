"""Ways to read a picture."""

import io

import numpy as np
from matplotlib import colors, image, text


def words(picture):
    """All the text of a picture, but for the labels of cells."""
    return "\n".join(each.get_text() for each in picture.figure.findobj(text.Text))


def pixels(picture):
    return image.imread(io.BytesIO(picture._repr_png_()))[..., :3]


def area(rendered, color):
    """How many of the `pixels` have this color."""
    return int((np.abs(rendered - colors.to_rgb(color)).max(-1) < 0.004).sum())


def is_whole(rendered):
    """Whether nothing runs over the edge."""
    return all((edge == 1).all() for edge in (rendered[0], rendered[-1], rendered[:, 0], rendered[:, -1]))
