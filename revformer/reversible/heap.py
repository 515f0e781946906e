"""Keep the resident memory of a deep stack on the CPU from growing with its depth.

glibc cannot reuse a freed aligned block for another of the same size once a small, long-lived
object, such as a graph node, has settled next to it. Each sublayer so leaves a few holes that are
free but still resident. Handing them back to the system now and then bounds their number.
"""

import ctypes
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

_STEPS_BETWEEN = 12  # what is handed back must be faulted in again, so not too often
_SMALLEST_STREAM, _LARGEST_KEPT = 1 << 20, 256 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """For a whole process: by default glibc returns freed activations, and faults them in again.

    The very largest still go back at once, since holes of their size would cost too much.
    """
    if mallopt := _libc("mallopt"):
        if not mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT):
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most before glibc 2.35
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def release_holes(step_number: int, stream: Tensor) -> None:
    # The largest streams are faulted in anew in any case, and their chunks leave a stream of holes.
    if stream.nbytes >= _LARGEST_KEPT or (step_number > 0 and step_number % _STEPS_BETWEEN == 0):
        release_holes_now(stream.device, stream.nbytes)


def release_holes_now(device: torch.device, stream_bytes: int) -> None:
    if device.type == "cpu" and stream_bytes >= _SMALLEST_STREAM and (trim := _libc("malloc_trim")):
        trim(0)


@cache
def _libc(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
