"""Keep the resident memory of a deep stack on the CPU from growing with its depth.

glibc cannot reuse a freed aligned block for another of the same size once a small, long-lived
object, such as a graph node, has settled next to it. Each sublayer so leaves a few holes that are
free but still resident. Handing them back to the system now and then bounds their number.
"""

import ctypes
import sys
from functools import cache
from typing import Any

from torch import Tensor

_STEPS_BETWEEN = 12  # what is handed back must be faulted in again, so not too often
_SMALLEST_STREAM = 1 << 20


def release_holes(step_number: int, stream: Tensor) -> None:
    is_due = step_number > 0 and step_number % _STEPS_BETWEEN == 0
    if is_due and stream.is_cpu and stream.nbytes >= _SMALLEST_STREAM and (trim := _malloc_trim()):
        trim(0)


@cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
