"""What each kind of attention remembers of earlier tokens, while decoding or between slices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Carry(NamedTuple):
    """One layer's link between slices of a sequence, which gradients pass through.

    As a nest of tensors it is safe to replay: a second run gets its own `after` to fill.
    """

    start: int  # the position of this slice's first token
    before: dict[str, Tensor]  # what the last slice left, if there was one
    after: dict[str, Tensor]
    shard: Any = None  # this rank's part of the slice, if ranks share it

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
    tokens: Tensor | None = None  # in the first layer's: the latest ones, for n-grams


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
