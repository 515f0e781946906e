"""One sequence across ranks, each of which holds a shard of it (Jacobs et al. 2023).

Attention trades shards for heads, so that it sees whole sequences, and then trades back. All
ranks build the same graph, so their collectives come in the same order in every run and pass.
Each rank ends with the same loss, and their gradients sum to those of that many copies of it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from revformer.reversible.replay.recording import RngState
from revformer.reversible.replay.undo import defer


@dataclass(frozen=True)
class SequenceShard:
    """This rank's part of sequences of `length` tokens. All parts are filled up to one size."""

    group: Any
    length: int

    @property
    def size(self) -> int:
        return -(-self.length // self.group.size())

    @property
    def start(self) -> int:
        return self.group.rank() * self.size

    def cut(self, whole: Tensor, fill: int = 0) -> Tensor:
        """[batch, length, ...] -> [batch, size, ...]."""
        return _filled(whole[:, self.start : self.start + self.size], self.size, fill)

    def gather(self, own: Tensor) -> Tensor:
        """[batch, size, ...] -> [batch, length, ...]."""
        return _Gather.apply(own, self.group).movedim(0, 1).flatten(1, 2)[:, : self.length]

    def sum(self, own: Tensor) -> Tensor:
        return _Gather.apply(own, self.group).sum(0)

    def neighbours(
        self, x: Tensor, before: int, after: int, carry: Any = None, name: str = ""
    ) -> tuple[Tensor, Tensor]:
        """The positions just before and after `x`, with zeros beyond the sequence's ends.

        Before a slice stands the end of the one before it, which `carry` holds under `name`.
        """
        rank, n_last, n_first = self.group.rank(), min(before, self.size), min(after, self.size)
        filling = self.size * self.group.size() - self.length
        n_last = min(before + filling, self.size) if carry else n_last
        places = [*range(n_first), *range(self.size - n_last, self.size)]
        edges = _Gather.apply(x[:, places], self.group).movedim(0, 1)
        firsts, lasts = (part.flatten(1, 2) for part in edges.split([n_first, n_last], 2))
        tail = (
            carry.pass_tail(name, lasts[:, : lasts.shape[1] - filling], before, 1)
            if carry
            else None
        )
        lasts = lasts if tail is None else torch.cat([tail, lasts], 1)
        missing = before - (0 if tail is None else tail.shape[1])
        earlier = F.pad(lasts, (0, 0, missing, 0)).narrow(1, rank * n_last, before)
        return earlier, F.pad(firsts, (0, 0, 0, after)).narrow(1, (rank + 1) * n_first, after)

    def to_heads(self, x: Tensor) -> Tensor:
        """[batch, heads, size, ...] -> [batch, this rank's heads, length, ...]."""
        parts = x.transpose(1, 2).unflatten(2, (self.group.size(), -1)).movedim(2, 0)
        whole = _Exchange.apply(parts, self.group).movedim(0, 1).flatten(1, 2)
        return (whole if whole.shape[1] == self.length else whole[:, : self.length]).transpose(1, 2)

    def from_heads(self, x: Tensor) -> Tensor:
        """The inverse of `to_heads`."""
        whole = _filled(x.transpose(1, 2), self.group.size() * self.size)
        parts = _Exchange.apply(whole.unflatten(1, (-1, self.size)).movedim(1, 0), self.group)
        return parts.movedim(0, 2).flatten(2, 3).transpose(1, 2)

    def draw_apart(self, device: torch.device) -> None:
        """Until `undoing` ends. The ranks' generators are alike, and would give equal masks."""
        seed = int(torch.randint(2**62, (self.group.size(),), device="cpu")[self.group.rank()])
        defer(RngState([device]).restore)
        torch.manual_seed(seed)


def _filled(x: Tensor, size: int, fill: int = 0) -> Tensor:
    if x.shape[1] == size:
        return x
    return torch.cat([x, x.new_full((len(x), size - x.shape[1], *x.shape[2:]), fill)], 1)


class _Exchange(torch.autograd.Function):
    """Part n of dimension 0 goes to rank n, and comes from there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, received = group, x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grad, ctx.group), None


class _Gather(torch.autograd.Function):
    """All ranks' tensors, along a new dimension 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, gathered = group, x.new_empty(group.size(), *x.shape)
        dist.all_gather([*gathered], x.contiguous(), group)
        return gathered

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grad, ctx.group).sum(0), None
