"""The kind `lsh`, and its cache."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.attention.lsh import attend_in_buckets, default_n_buckets, draw_rotations, lsh_band
from revformer.errors import require_at_least
from revformer.kernels.band import band_attention
from revformer.kernels.band.spec import Band, unit_keys
from revformer.kernels.hashing import hash_buckets
from revformer.kernels.hashing.spec import bucket_factors
from revformer.models.attention.base import SelfAttention, shared_options
from revformer.models.caches import LayerCache, RecentKeys
from revformer.models.config import DEFAULT_MAX_LEN, ModelConfig
from revformer.models.documents import Packed
from revformer.models.layers import trusted
from revformer.registry import register
from revformer.torch_private import constant_when_compiled


@trusted
class LSHAttention(SelfAttention):
    """Reformer attention: a query sees the keys that hash into its bucket.

    The random rotations of the hash are fresh in training, and fixed in evaluation.

    It maps `[batch, length, dim]` to the same shape, and takes a `mask` that is true at real
    tokens.

    Args:
        dim: The width of the input and the output.
        heads: The number of heads.
        n_hashes: The rounds of hashing. More rounds find more matches, and take more time.
        bucket_size: A query sees the latest `1.5 * bucket_size` keys of its bucket.
        n_buckets: By default it follows from `max_len`, never from the length of an input.
        max_len: The length for which the buckets are sized. Longer inputs work too.
        grow_buckets: In training, give shorter inputs fewer buckets, so that those are as full.
        seed: Decides the rotations in evaluation.
        head_dim: The size of a head; `dim // heads` by default.
        causal: Whether a token sees only earlier ones.
        rotary: Whether queries and keys get rotary positions.
        conv_taps: The width of a depthwise convolution before the projections, or 0 for none.
        attn_dropout: Dropout on the attention weights.

    Examples:
        >>> layer = revformer.LSHAttention(64, heads=2, bucket_size=16, max_len=128)
        >>> layer(torch.randn(2, 100, 64)).shape
        torch.Size([2, 100, 64])
    """

    projections = 2  # shared queries and keys, and values
    can_split = True

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        n_hashes: int = 4,
        bucket_size: int = 64,
        n_buckets: int | None = None,
        max_len: int = DEFAULT_MAX_LEN,
        grow_buckets: bool = False,
        seed: int = 0,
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
        require_at_least(1, n_hashes=n_hashes, bucket_size=bucket_size, max_len=max_len)
        self.n_hashes, self.bucket_size, self.seed = n_hashes, bucket_size, seed
        self.n_buckets = default_n_buckets(max_len, bucket_size) if n_buckets is None else n_buckets
        self._grows_until = max_len if grow_buckets else 0
        self.can_pack &= not grow_buckets  # which go by the length of each document
        bucket_factors(self.n_buckets)

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        qk, v = heads
        buckets, band = self._hashed(qk, dropout)
        return attend_in_buckets(qk, v, buckets, mask, band)

    def attend_packed(self, heads: list[Tensor], packed: Packed, dropout: float) -> Tensor:
        qk, v = heads
        return band_attention(qk, None, v, *self._hashed(qk, dropout), packed.starts)

    def remember(self, heads: list[Tensor], lengths: Tensor, capacity: int) -> Any:
        qk, v = heads
        rotations = self._rotations(self.n_buckets, qk.device)
        buckets = hash_buckets(qk, rotations, self.n_buckets)
        window = lsh_band(self.n_buckets, self.bucket_size, causal=True).before
        return rotations, KeysByBucket(qk, v, buckets, lengths, capacity, self.n_buckets, window)

    def attend_next(self, heads: list[Tensor], cache: LayerCache) -> Tensor:
        (qk, v), (rotations, keys) = heads, cache.memory
        return keys.attend(qk, v, hash_buckets(qk, rotations, self.n_buckets), cache.lengths)

    def _hashed(self, qk: Tensor, dropout: float) -> tuple[Tensor, Band]:
        n_buckets = self._n_buckets_at(qk.shape[2])
        buckets = hash_buckets(qk, self._rotations(n_buckets, qk.device), n_buckets)
        return buckets, lsh_band(n_buckets, self.bucket_size, self.causal, dropout)

    def _n_buckets_at(self, length: int) -> int:
        if not (self.training and self._grows_until and length < self._grows_until):
            return self.n_buckets
        return max(1, self.n_buckets * length // self._grows_until // 2 * 2)

    def _rotations(self, n_buckets: int, device: torch.device) -> Tensor:
        sizes = self.n_hashes, n_buckets, self.head_dim
        if self.training:
            return draw_rotations(*sizes, device=device)
        return _fixed_rotations(*sizes, self.seed, device)


@constant_when_compiled
def _fixed_rotations(
    rounds: int, buckets: int, dim: int, seed: int, device: torch.device
) -> Tensor:
    return draw_rotations(rounds, buckets, dim, seed=seed, device=device)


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


@register("attention", "lsh")
def _build(config: ModelConfig, index: int) -> LSHAttention:
    return LSHAttention(
        n_hashes=config.n_hashes,
        bucket_size=config.bucket_size,
        n_buckets=config.n_buckets,
        max_len=config.max_len or DEFAULT_MAX_LEN,
        grow_buckets=bool(config.grow_buckets),
        seed=index,
        **shared_options(config),
    )
