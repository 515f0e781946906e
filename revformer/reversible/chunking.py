"""How many chunks to use for a layer that treats each position independently."""

import math
import threading

from torch import Tensor

from revformer.reversible.replay.undo import defer

# In elements. Much below these, a chunk costs more time than its memory is worth.
USUAL_CHUNK = {"cpu": 1 << 20, "other": 1 << 25}


class _ThreadState(threading.local):
    fewest = 1


_thread = _ThreadState()


def always_split() -> None:
    """Until `undoing` ends, split even a small input in two, so that a probe tests chunking."""
    defer(setattr, _thread, "fewest", _thread.fewest)
    _thread.fewest = 2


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
    return max(_thread.fewest, math.ceil(x.numel() // x.shape[-1] * width / chunk))
