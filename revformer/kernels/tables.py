"""Keep cached tensors, such as rotary tables, apart from those of traces and captured graphs.

A function that caches a tensor takes `table_scope()` as its first argument, and so as part of the
key. A captured graph then computes its own tables, and reads none that the cache could drop.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from revformer.torch_private import fake_mode

_capture: object | None = None  # not for one thread, since a backward pass runs in another


def table_scope() -> object | None:
    return _capture or fake_mode()


@contextmanager
def own_tables() -> Iterator[None]:
    """Around the capture of a graph."""
    global _capture
    outer, _capture = _capture, object()
    try:
        yield
    finally:
        _capture = outer
