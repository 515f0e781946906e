"""The two passes over a tile of logits, whose first column is the token `start`."""

import torch
from torch import Tensor


def log_sums(z: Tensor, targets: Tensor, start: int) -> Tensor:
    """log(sum(exp(z))) of each row, without its target."""
    return z.to(wide(z)).masked_fill(_is_target(z, targets, start), -torch.inf).logsumexp(1)


def to_gradients(
    z: Tensor, targets: Tensor, start: int, total: Tensor, shares: Tensor, at_target: Tensor
) -> None:
    """Overwrites `z` with shares * exp(z - total), and each row's target with `at_target`."""
    p = (z - total[:, None]).exp_().mul_(shares[:, None])
    z.copy_(torch.where(_is_target(z, targets, start), at_target[:, None], p))


def wide(z: Tensor) -> torch.dtype:
    return torch.promote_types(z.dtype, torch.float32)


def _is_target(z: Tensor, targets: Tensor, start: int) -> Tensor:
    return torch.arange(start, start + z.shape[1], device=z.device) == targets[:, None]
