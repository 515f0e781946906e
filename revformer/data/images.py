"""Rows of tokens as a grid of pictures."""

import math

import numpy as np
from PIL import Image

from revformer.data.tokenizer import LevelTokenizer, Tokenizer

_LEAST_SIDE = 64  # pixels, to which a smaller picture is enlarged


def is_image(shape: list[int] | None) -> bool:
    """[height, width], with or without one or three channels before or after."""
    shape = shape or []
    return len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3}))


def image_grid(rows: np.ndarray, shape: list[int], tokenizer: Tokenizer) -> Image.Image:
    """The lowest token is black, and the highest white."""
    count = tokenizer.base_size
    levels = tokenizer.levels if isinstance(tokenizer, LevelTokenizer) else np.arange(count)
    shades = np.round(255 * (levels - levels[0]) / (np.ptp(levels) or 1)).astype(np.uint8)
    pictures = shades[rows.clip(max=count - 1)].reshape(-1, *shape, *[1] * (len(shape) == 2))
    pictures = pictures if pictures.shape[3] in (1, 3) else np.moveaxis(pictures, 1, 3)
    scale = -(-_LEAST_SIDE // max(pictures.shape[1:3]))
    pictures = pictures.repeat(scale, 1).repeat(scale, 2)
    columns = math.ceil(math.sqrt(len(rows)))
    margins = (0, -len(rows) % columns), (1, 1), (1, 1), (0, 0)
    framed = np.pad(pictures, margins, constant_values=128)
    grid = np.vstack([np.hstack(list(row)) for row in np.split(framed, len(framed) // columns)])
    return Image.fromarray(grid[..., 0] if grid.shape[2] == 1 else grid)
