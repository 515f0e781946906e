"""Losses that arise inside a sublayer, such as a router's balancing term."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from revformer.errors import InputError
from revformer.reversible.replay.recording import is_replaying
from revformer.reversible.replay.undo import defer, undoing
from revformer.torch_private import backward_id, is_tracing_for_export, never_compiled

T = TypeVar("T")


class _ThreadState(threading.local):
    losses: list[Tensor] | None = None
    share = 1.0  # the fraction of all positions that the running code works on
    takes_replays = False  # whether losses from a recomputation are collected too


_thread = _ThreadState()


@contextmanager
def auxiliary_losses() -> Iterator[list[Tensor]]:
    """Collect the losses that modules pass to `add_auxiliary_loss` in this thread.

    A layer that runs in chunks gives a term for each chunk, weighted by its share of the positions.
    So the sum does not depend on the number of chunks.

    Yields:
        The list that receives the losses, each a scalar tensor.

    Examples:
        >>> layer = nn.Linear(8, 8)
        >>> with revformer.auxiliary_losses() as extra:
        ...     y = layer(torch.randn(2, 8))
        ...     revformer.add_auxiliary_loss(y.square().mean())
        >>> (y.sum() + sum(extra)).backward()
    """
    outer, losses = _thread.losses, list[Tensor]()
    try:
        _thread.losses = losses
        yield losses
    finally:
        if _thread.losses is losses:  # after an interrupt, this may run much later
            _thread.losses = outer


@never_compiled
def add_auxiliary_loss(loss: Tensor) -> None:
    """From inside a sublayer, add a term to the loss, such as a router's balancing term.

    The innermost `auxiliary_losses` collects it; our `Trainer` opens one by itself. A call during
    recomputation is ignored.

    Args:
        loss: A tensor of one number, which is a mean over the layer's positions.

    Examples:
        >>> class Penalised(nn.Linear):
        ...     def forward(self, x):
        ...         y = super().forward(x)
        ...         revformer.add_auxiliary_loss(0.01 * y.square().mean())
        ...         return y
    """
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError(
            f"add_auxiliary_loss got {getattr(loss, 'shape', type(loss).__name__)}; pass a "
            "tensor of one number, such as a mean over the tokens."
        )
    if (is_replaying() or backward_id() is not None) and not _thread.takes_replays:
        return
    if _thread.losses is not None:
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        _thread.losses.append(wide.reshape(()) * _thread.share)
    elif loss.requires_grad and not is_tracing_for_export():
        raise InputError(
            "A module has added an auxiliary loss that nothing collects, so it would not be "
            "trained on. Put `with revformer.auxiliary_losses() as extra:` around the forward pass "
            "and add sum(extra) to the loss, or use torch.no_grad() for inference."
        )


@undoing
def on_share(share: float, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that works on `share` of the positions."""
    defer(setattr, _thread, "share", _thread.share)
    _thread.share *= share
    return function(*arguments)


@undoing
def with_auxiliary_losses(
    function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> tuple[T, list[Tensor]]:
    """A function's result and the losses that it adds, even in a recomputation."""
    defer(
        vars(_thread).update,
        {name: getattr(_thread, name) for name in ("losses", "share", "takes_replays")},
    )
    _thread.losses, _thread.share, _thread.takes_replays = (losses := list[Tensor]()), 1.0, True
    return function(*args, **kwargs), losses
