"""Attention to a sliding window of nearby tokens."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from revformer.attention.padding import Packing
from revformer.kernels.band import backends, band_attention
from revformer.kernels.band.spec import Band, naive_band_attention, one_bucket
from revformer.torch_private import is_traced


def local_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: int,
    causal: bool = True,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """A query sees itself and `window - 1` tokens before it; if not causal, as many after it."""
    band = local_band(q, window, causal, dropout)
    if backends.take_heads(q, k, v) or is_traced():
        return band_attention(q, k, v, None if mask is None else one_bucket(q, mask), band)
    band.check()
    if mask is None:
        return _on_tiles(q, k, v, band, q.new_ones(len(q), q.shape[2], dtype=torch.bool))
    packing = Packing(mask)
    q, k, v = (packing.pack(x, 2) for x in (q, k, v))
    return packing.unpack(_on_tiles(q, k, v, band, packing.mask), 2)


def naive_local_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: int,
    causal: bool = True,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    return naive_band_attention(
        q, k, v, one_bucket(q, mask), local_band(q, window, causal, dropout)
    )


def local_band(q: Tensor, window: int, causal: bool, dropout: float) -> Band:
    after, scale = 0 if causal else window - 1, q.shape[-1] ** -0.5
    return Band(1, window - 1, after, include_self=True, dropout=dropout, scale=scale)


def _on_tiles(q: Tensor, k: Tensor, v: Tensor, band: Band, mask: Tensor) -> Tensor:
    """Fused attention of each tile of queries against the keys around it."""
    length = q.shape[2]
    tile = min(max(16, band.before // 32 * 16), 256)
    back, ahead = (math.ceil(min(n, length) / tile) * tile for n in (band.before, band.after))
    tail, span = -length % tile, back + tile + ahead

    def windows(x: Tensor) -> Tensor:
        unfolded = F.pad(x, (0, 0, back, tail + ahead)).unfold(2, span, tile)
        return rearrange(unfolded, "b h n d span -> (b n) h span d")

    places = torch.arange(span, device=q.device)
    distance = back + places[:tile, None] - places
    visible = windows(mask[:, None, :, None]).mT & (distance <= band.before)
    visible = visible & (distance >= -band.after) | (distance == 0)  # no row may be empty
    tiles = rearrange(F.pad(q, (0, 0, 0, tail)), "b h (n t) d -> (b n) h t d", t=tile)
    out = F.scaled_dot_product_attention(tiles, windows(k), windows(v), visible, band.dropout)
    return rearrange(out, "(b n) h t d -> b h (n t) d", b=len(q))[:, :, :length]
