"""Losses that arise inside a sublayer, such as a router's balancing term."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from revformer.errors import InputError
from revformer.reversible.replay.recording import is_replaying
from revformer.torch_private import never_compiled


class _Losses(list[Tensor]):
    def __init__(self) -> None:
        super().__init__()
        self.shares: list[float] = []  # of its sublayer's positions that each loss was taken on


class _ThreadState(threading.local):
    losses: _Losses | None = None
    share = 1.0


_thread = _ThreadState()


@contextmanager
def auxiliary_losses() -> Iterator[list[Tensor]]:
    """Collect what modules pass to `add_auxiliary_loss` in this thread::

    with auxiliary_losses() as extra:
        loss = criterion(model(x), y)
    (loss + sum(extra)).backward()
    """
    outer, _thread.losses = _thread.losses, _Losses()
    try:
        yield _thread.losses
    finally:
        _thread.losses = outer


@never_compiled
def add_auxiliary_loss(loss: Tensor) -> None:
    """Hand `loss` to the innermost `auxiliary_losses`. Ignored outside one and in a second run."""
    if _thread.losses is not None and not is_replaying():
        _thread.losses.append(loss)
        _thread.losses.shares.append(_thread.share)


@contextmanager
def on_share(share: float) -> Iterator[None]:
    """Around the run of one chunk, which holds `share` of a sublayer's positions."""
    outer, _thread.share = _thread.share, _thread.share * share
    try:
        yield
    finally:
        _thread.share = outer


def weighted_sum(losses: Any) -> Tensor:
    """Of what `auxiliary_losses` has collected. A sublayer in chunks counts with their mean."""
    for loss in losses:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(
                f"add_auxiliary_loss got {getattr(loss, 'shape', type(loss).__name__)}; pass a "
                "tensor of one number, such as a mean over the tokens."
            )
    pairs = zip(losses, losses.shares, strict=True)
    return torch.stack([loss.float().reshape(()) * share for loss, share in pairs]).sum()


def count_auxiliary_losses() -> int:
    return len(_thread.losses or ())
