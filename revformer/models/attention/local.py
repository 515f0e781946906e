"""The kind `local`, alone or as some heads of another layer."""

from typing import Any

import torch
from torch import Tensor, nn

from revformer.attention.local import local_attention, local_band
from revformer.errors import require_at_least
from revformer.kernels.band import band_attention
from revformer.models.attention.base import SoftmaxAttention, shared_options
from revformer.models.caches import Carry, LayerCache
from revformer.models.config import ModelConfig
from revformer.models.documents import Packed
from revformer.models.layers import trusted
from revformer.models.sequence_shard import SequenceShard
from revformer.registry import register


@trusted
class LocalAttention(SoftmaxAttention):
    """Softmax attention to nearby tokens.

    It maps `[batch, length, dim]` to the same shape, and takes a `mask` that is true at real
    tokens.

    Args:
        dim: The width of the input and the output.
        heads: The number of heads.
        window: A token sees those that are less than this far away.
        head_dim: The size of a head; `dim // heads` by default.
        causal: Whether a token sees only earlier ones.
        rotary: Whether queries and keys get rotary positions.
        conv_taps: The width of a depthwise convolution before the projections, or 0 for none.
        attn_dropout: Dropout on the attention weights.

    Examples:
        >>> layer = revformer.LocalAttention(64, heads=2, window=16)
        >>> layer(torch.randn(2, 100, 64)).shape
        torch.Size([2, 100, 64])
    """

    can_split = True

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        window: int = 128,
        head_dim: int | None = None,
        causal: bool = True,
        rotary: bool = True,
        conv_taps: int = 0,
        attn_dropout: float = 0.0,
    ) -> None:
        super().__init__(
            dim,
            heads,
            head_dim=head_dim,
            causal=causal,
            rotary=rotary,
            conv_taps=conv_taps,
            attn_dropout=attn_dropout,
        )
        require_at_least(1, window=window)
        self.window = window

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        return local_attention(
            *heads, window=self.window, causal=self.causal, mask=mask, dropout=dropout
        )

    def attend_packed(self, heads: list[Tensor], packed: Packed, dropout: float) -> Tensor:
        q, k, v = heads
        return band_attention(
            q, k, v, None, local_band(q, self.window, self.causal, dropout), packed.starts
        )

    def step(
        self, heads: list[Tensor], carry: Carry, mask: Tensor | None, dropout: float
    ) -> Tensor:
        q, k, v = heads
        keys = carry.pass_tail("keys", k, self.window - 1, 2)
        values = carry.pass_tail("values", v, self.window - 1, 2)
        if keys is None or values is None:
            return self.attend(heads, None, dropout)
        pairs = (torch.zeros_like(keys), q), (keys, k), (values, v)
        joined = [torch.cat([x.transpose(1, 2) for x in pair], 1).transpose(1, 2) for pair in pairs]
        return self.attend(joined, None, dropout)[:, :, keys.shape[2] :]

    def remember(self, heads: list[Tensor], lengths: Tensor, capacity: int) -> Any:
        return super().remember(heads, lengths, min(self.window, capacity))


@trusted
class WithLocalHeads(nn.Module):
    """The sum of a global layer and a local one, which is one layer with heads of both kinds."""

    def __init__(self, far: nn.Module, near: nn.Module) -> None:
        super().__init__()
        self.far, self.near = far, near
        for ability in "can_cache", "can_slice", "can_split", "can_pack":
            setattr(self, ability, getattr(far, ability, False))

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        cache: LayerCache | Carry | SequenceShard | Packed | None = None,
    ) -> Tensor:
        if cache is None:
            return self.far(x, mask=mask) + self.near(x, mask)
        if not isinstance(cache, LayerCache):  # in a carry, the two kinds use different names
            return self.far(x, mask=mask, cache=cache) + self.near(x, mask, cache)
        cache.beside = cache.beside or LayerCache(cache.capacity)
        return self.far(x, mask=mask, cache=cache) + self.near(x, mask, cache.beside)


@register("attention", "local")
def _build(config: ModelConfig, index: int) -> LocalAttention:
    return LocalAttention(window=config.window, **shared_options(config))
