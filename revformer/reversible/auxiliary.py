"""Losses that arise inside a sublayer, such as a router's balancing term."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from revformer.reversible.replay.recording import is_replaying
from revformer.torch_private import never_compiled


class _ThreadState(threading.local):
    losses: list[Tensor] | None = None


_thread = _ThreadState()


@contextmanager
def auxiliary_losses() -> Iterator[list[Tensor]]:
    """Collect what modules pass to `add_auxiliary_loss` in this thread::

    with auxiliary_losses() as extra:
        loss = criterion(model(x), y)
    (loss + sum(extra)).backward()
    """
    outer, _thread.losses = _thread.losses, []
    try:
        yield _thread.losses
    finally:
        _thread.losses = outer


@never_compiled
def add_auxiliary_loss(loss: Tensor) -> None:
    """Hand `loss` to the innermost `auxiliary_losses`. Ignored outside one and in a second run."""
    if _thread.losses is not None and not is_replaying():
        _thread.losses.append(loss)


def count_auxiliary_losses() -> int:
    return len(_thread.losses or ())
