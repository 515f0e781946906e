"""Into how many chunks to cut the positions of a layer that treats each alone."""

import math

from torch import Tensor

# In elements. Much below these, a chunk costs more time than its memory is worth.
USUAL_CHUNK = {"cpu": 1 << 20, "other": 1 << 25}


def count_chunks(
    x: Tensor,
    width: int,
    size: float,
    least: float | None = None,
    most: float = math.inf,
    cap: float = math.inf,
) -> int:
    """For a layer that widens each position of `x` to `width` numbers.

    At that width, a chunk is `size` times as large as `x`, but between `least` (by default `size`)
    and `most` times the device's usual chunk, and never above `cap` elements.
    """
    usual = USUAL_CHUNK["cpu" if x.is_cpu else "other"]
    chunk = min(max(size * x.numel(), (least or size) * usual), most * usual, cap)
    return math.ceil(x.numel() // x.shape[-1] * width / chunk)
