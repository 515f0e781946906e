"""The loss of an output layer: from its logits, or without ever holding them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.kernels.head import Change, head_losses
from revformer.torch_private import can_read

IGNORED = -100

_graphed_runs: list[None] = []


def cross_entropy(logits: Tensor, targets: Tensor, reduction: str) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction=reduction)


def token_accuracy(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The summed loss, the count of targets, and how many of them are the likeliest token."""
    return {
        "loss": cross_entropy(logits.flatten(0, -2), targets.flatten(), "sum"),
        "count": (targets != IGNORED).sum(),
        "correct": (logits.argmax(-1) == targets).sum(),
    }


def tiled_losses(
    head: nn.Linear,
    hidden: Tensor,
    targets: Tensor,
    is_summed: bool,
    *,
    may_sync: bool,
    change: Change | None = None,
    most_rows: int | None = None,
) -> Tensor:
    """For each row of `hidden`, or their sum. Only the weights of `head` are used.

    Args:
        may_sync: The host may wait for a GPU, to learn which rows are ignored and skip them.
    """
    options = is_summed, change, most_rows
    is_scored = targets != IGNORED
    may_sync = not _graphed_runs and (hidden.is_cpu or (may_sync and not _is_captured(hidden)))
    if not (may_sync and can_read(targets)) or is_scored.all():
        targets = targets.masked_fill(~is_scored, 0)
        return head_losses(hidden, head.weight, head.bias, targets, is_scored, *options)
    (rows,) = is_scored.nonzero(as_tuple=True)
    hidden, targets, shares = (x.index_select(0, rows) for x in (hidden, targets, is_scored))
    losses = head_losses(hidden, head.weight, head.bias, targets, shares, *options)
    return losses if is_summed else losses.new_zeros(len(is_scored)).index_copy(0, rows, losses)


@contextmanager
def skipping_no_rows() -> Iterator[None]:
    """A graph cannot skip rows, and the ordinary passes beside it should give the same bits."""
    _graphed_runs.append(None)
    try:
        yield
    finally:
        _graphed_runs.pop()


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
