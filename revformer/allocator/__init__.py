"""Make the resident memory of a process on the CPU what its tensors really take.

glibc cannot reuse a freed aligned block for another of the same size once a small, long-lived
object, such as a graph node, has settled next to it. So activations leave holes that are free but
resident, several times their own size and more with each layer. Blocks above 32 MiB it returns at
once instead, and faulting them in again takes a fifth of a step. The pool in pool.cpp mends both.
"""

import ctypes
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from revformer.kernels.build import load_library


@contextmanager
def cpu_pool() -> Iterator[None]:
    """Take all large CPU tensors of this process from a pool that reuses their pages.

    Put it around a whole training loop. Tensors that are made inside stay valid afterwards. Where
    the pool cannot run, or with REVFORMER_POOL=0, this does nothing.

    Examples:
        >>> with revformer.cpu_pool():
        ...     nn.Linear(512, 512)(torch.randn(1024, 512)).sum().backward()
    """
    pool = _library()
    if pool is None or not pool.open_pool():
        yield
        return
    limit_compiled_products()
    try:
        yield
    finally:
        pool.close_pool()


def keep_pool_open(owner: object) -> None:
    """For as long as `owner` lives."""
    (scope := ExitStack()).enter_context(cpu_pool())
    weakref.finalize(owner, scope.close)


def return_free_memory() -> None:
    """Give the system back what the pool and the heap hold unused, before work of another kind."""
    if pool := _library():
        pool.return_free_memory()


def limit_compiled_products() -> None:
    """oneDNN keeps 0.7 MiB for each shape of a product, by default for 1,024 shapes, and rows of
    many lengths fill that. A layer has up to 40. Both variables are read at the first product."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "48")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")  # PyTorch's copies of the same


def _library() -> ctypes.CDLL | None:
    if sys.platform != "linux" or os.environ.get("REVFORMER_POOL") == "0":
        return None
    import resource

    # The pool reserves addresses freely, and a limit on those would count them.
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return None
    return load_library(Path(__file__).with_name("pool.cpp"), with_torch=True)
