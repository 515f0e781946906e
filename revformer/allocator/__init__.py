"""Make the resident memory of a stack on the CPU what its tensors really take.

glibc cannot reuse a freed aligned block for another of the same size once a small, long-lived
object, such as a graph node, has settled next to it. So activations leave holes that are free but
resident, several times their own size and more with each layer. Blocks above 32 MiB it returns at
once instead, and faulting them in again takes a fifth of a step. While a stack's call is alive,
large tensors therefore come from the pool in pool.cpp.
"""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from revformer.kernels.build import load_library

_SMALLEST_STREAM = 1 << 20
_STEPS_BETWEEN_TRIMS = 12  # what is handed back must be faulted in again, so not too often
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_installing = threading.Lock()


def use_pool(owner: object, device: torch.device, stream_bytes: int) -> None:
    """Keep the pool open for as long as `owner` lives. When it closes, it holds nothing back."""
    if device.type == "cpu" and stream_bytes >= _SMALLEST_STREAM and (pool := _pool()):
        pool.count_users(1)
        weakref.finalize(owner, pool.count_users, -1)


@contextmanager
def open_pool(device: torch.device) -> Iterator[None]:
    """Around a training loop, so that each step finds the pages of the last."""
    pool = _pool() if device.type == "cpu" else None
    with ExitStack() as undo:
        if pool:
            pool.count_users(1)
            undo.callback(pool.count_users, -1)
        yield


def release_holes(step_number: int, stream: Tensor) -> None:
    """Without the pool, handing the holes back now and then at least bounds their number."""
    is_due = step_number % _STEPS_BETWEEN_TRIMS == 0 and stream.nbytes >= _SMALLEST_STREAM
    if is_due and stream.is_cpu and _pool() is None and (trim := _libc("malloc_trim")):
        trim(0)


def keep_freed_memory() -> None:
    """For a whole process: by default, glibc also shrinks its heap at every chance."""
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ and (mallopt := _libc("mallopt")):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _pool() -> ctypes.CDLL | None:
    if sys.platform != "linux" or os.environ.get("REVFORMER_POOL") == "0":
        return None
    library = load_library(Path(__file__).with_name("pool.cpp"), with_torch=True)
    with _installing:
        return library if library is not None and _install(library) else None


@cache
def _install(library: ctypes.CDLL) -> bool:
    import resource

    # The pool reserves addresses freely, and a limit on those would count them.
    is_unlimited = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    return is_unlimited and bool(library.install())


@cache
def _libc(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
