"""What each kind of attention remembers of earlier tokens, while decoding or between slices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.kernels.band.spec import unit_keys


class Carry(NamedTuple):
    """One layer's link between slices of a sequence, which gradients pass through.

    As a nest of tensors it is safe to replay: a second run gets its own `after` to fill.
    """

    start: int  # the position of this slice's first token
    before: dict[str, Tensor]  # what the last slice left, if there was one
    after: dict[str, Tensor]

    def pass_tail(self, name: str, x: Tensor, count: int, dim: int) -> Tensor | None:
        """Leave the latest `count` positions for the next slice, and return those left to this."""
        earlier = self.before.get(name)
        if earlier is not None and x.shape[dim] < count:
            x = torch.cat([earlier, x], dim)
        count = min(count, x.shape[dim])
        self.after[name] = x.narrow(dim, x.shape[dim] - count, count).clone()
        return earlier


@dataclass
class LayerCache:
    """One layer's memory while decoding. Rows may have different lengths.

    The layer fills it from the prompt, and then takes one token a call.
    """

    capacity: int  # the most tokens that any row will reach
    lengths: Tensor | None = None  # [batch], the tokens seen so far
    recent: Tensor | None = None  # the latest inputs of the short convolution
    memory: Any = None
    beside: "LayerCache | None" = None  # that of the layer's local heads
    context: Any = None  # the keys and values of cross-attention


class RecentKeys:
    """A ring of the latest `size` keys and values: a window, or all of them."""

    def __init__(self, k: Tensor, v: Tensor, lengths: Tensor, size: int) -> None:
        self._slots = torch.arange(size, device=k.device)
        last = lengths[:, None] - 1
        positions = (last - (last - self._slots) % size).clamp(min=0)[:, None, :, None]
        self.k, self.v = k.take_along_dim(positions, 2), v.take_along_dim(positions, 2)
        self._used = min(k.shape[2], size)

    def append(self, k: Tensor, v: Tensor, lengths: Tensor) -> None:
        rows, slots = torch.arange(len(k), device=k.device), lengths % len(self._slots)
        self.k[rows, :, slots], self.v[rows, :, slots] = k[:, :, 0], v[:, :, 0]
        self._used = min(self._used + 1, len(self._slots))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
        self.append(k, v, lengths)
        visible = self._slots[: self._used] <= lengths[:, None, None, None]
        k, v = self.k[:, :, : self._used], self.v[:, :, : self._used]
        return F.scaled_dot_product_attention(q, k, v, visible)


class KeysByBucket:
    """All keys and values, and for each bucket a ring of the positions of its latest keys."""

    def __init__(
        self,
        qk: Tensor,
        v: Tensor,
        buckets: Tensor,
        lengths: Tensor,
        capacity: int,
        n_buckets: int,
        window: int,
    ) -> None:
        self._store, self._window = RecentKeys(unit_keys(qk), v, lengths, capacity), window
        places = torch.arange(qk.shape[2], device=qk.device)
        # Padding goes to one more bucket, as do the keys that have left their window.
        buckets = buckets.long().masked_fill(places >= lengths[:, None, None, None], n_buckets)
        ordered, order = buckets.sort(stable=True)
        self._counts = order.new_zeros(*order.shape[:3], n_buckets + 1)
        self._counts.scatter_add_(3, ordered, torch.ones_like(ordered))
        rank = places - torch.searchsorted(ordered, ordered)
        ordered = ordered.masked_fill(rank < self._counts.gather(3, ordered) - window, n_buckets)
        self._rings = order.new_full((*order.shape[:3], (n_buckets + 1) * window), -1)
        self._rings.scatter_(3, ordered * window + rank % window, order)

    def attend(self, qk: Tensor, v: Tensor, buckets: Tensor, lengths: Tensor) -> Tensor:
        buckets = buckets.long()
        ring = buckets * self._window + torch.arange(self._window, device=qk.device)
        positions = self._rings.gather(3, ring).flatten(2)  # [batch, heads, rounds * window]
        batch, heads, capacity, _ = self._store.k.shape
        first = torch.arange(batch * heads, device=qk.device).view(batch, heads, 1) * capacity
        index = first + positions.clamp(min=0)
        keys, values = (F.embedding(index, x.flatten(0, 2)) for x in (self._store.k, self._store.v))
        visible = positions[:, :, None] >= 0
        alone = ~visible.any(-1, keepdim=True)
        out = F.scaled_dot_product_attention(qk, keys, values, visible | alone, scale=1.0)

        self._store.append(unit_keys(qk), v, lengths)
        slots = buckets * self._window + self._counts.gather(3, buckets) % self._window
        self._rings.scatter_(3, slots, lengths[:, None, None, None].expand_as(slots))
        self._counts.scatter_add_(3, buckets, torch.ones_like(buckets))
        return torch.where(alone, v, out)
