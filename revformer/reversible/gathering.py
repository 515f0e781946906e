"""Give every rank the representations of all ranks, differentiably."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def gather_ranks(x: Tensor) -> Tensor:
    """Join every rank's tensor along dimension 0, in the order of the ranks, differentiably.

    After DDP's averaging, the gradients are those of the mean of the ranks' losses. That holds
    whether each rank scores all pairs or only its own rows. In a single process it returns `x`.

    Args:
        x: `[rows, ...]`. The number of rows may differ between ranks.

    Examples:
        >>> queries, own_passages = torch.randn(4, 16), torch.randn(4, 16)
        >>> scores = queries @ revformer.gather_ranks(own_passages).T
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return x
    return _GatherRanks.apply(x)


def gather_padded(x: Tensor, count: int, group: Any = None) -> Tensor:
    """Every rank's `x`, filled up with zeros to `count` rows, along a new dimension 0."""
    padded = x.new_zeros(count, *x.shape[1:])
    padded[: len(x)] = x
    parts = x.new_empty(dist.get_world_size(group), *padded.shape)
    dist.all_gather([*parts], padded, group)
    return parts


class _GatherRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        counts = x.new_zeros(dist.get_world_size(), dtype=torch.long)
        counts[dist.get_rank()] = len(x)
        dist.all_reduce(counts)
        ctx.sizes = sizes = counts.tolist()
        parts = gather_padded(x, max(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.split(ctx.sizes)[dist.get_rank()]
