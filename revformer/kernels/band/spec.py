"""What every implementation of band attention agrees on."""

from typing import NamedTuple

import torch
from torch import Tensor

from revformer.errors import InputError, require_probability


class Band(NamedTuple):
    n_buckets: int
    before: int
    after: int
    include_self: bool
    dropout: float = 0.0
    scale: float = 1.0  # of the logits

    def check(self) -> None:
        if not 0 <= self.dropout < 1:
            require_probability(dropout=self.dropout)
        if self.n_buckets < 1 or self.before < 0 or self.after < 0:
            raise InputError("window, bucket_size and n_buckets must be 1 or more.")

    @property
    def dropout_threshold(self) -> int:
        return int(self.dropout * 2**32) - 2**31


class BandInputs(NamedTuple):
    q: Tensor
    k: Tensor | None  # None for the queries at unit length
    v: Tensor
    buckets: Tensor | None  # None for one round with all tokens in one bucket
    keys: Tensor | None  # of dropout
    starts: Tensor | None  # of the documents
    band: Band


def one_bucket(q: Tensor, mask: Tensor | None = None) -> Tensor:
    buckets = q.new_zeros((*q.shape[:2], 1, q.shape[2]), dtype=torch.int32)
    return hide_padding(buckets, mask)


def hide_padding(buckets: Tensor, mask: Tensor | None) -> Tensor:
    return buckets if mask is None else buckets.masked_fill(~mask[:, None, None], -1)


def unit_keys(qk: Tensor) -> Tensor:
    wide = qk.to(torch.promote_types(qk.dtype, torch.float32))
    return (wide * ((wide * wide).sum(-1, keepdim=True) + 1e-20).rsqrt()).to(qk.dtype)


def dropout_scale(query_keys: Tensor, key_keys: Tensor, band: Band) -> Tensor:
    """0 or 1/(1-p) for each pair, as a hash of its two random integers.

    So a pair has the same fate in every round and in the backward pass, with no mask stored.
    The kernels compute the same hash.
    """
    mixed = (query_keys ^ key_keys) * 0x2C1B3C6D
    mixed = (mixed ^ (mixed >> 15)) * 0x297A2D39
    return (mixed >= band.dropout_threshold) / (1 - band.dropout)


def draw_dropout_keys(q: Tensor, band: Band) -> Tensor | None:
    """Two random integers for each token, from which the mask of any pair of tokens follows."""
    if not band.dropout:
        return None
    shape = (*q.shape[:2], 2, q.shape[2])
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=q.device)


def naive_band_attention(q: Tensor, k: Tensor, v: Tensor, buckets: Tensor, band: Band) -> Tensor:
    same = (buckets[..., :, None] == buckets[..., None, :]) & (buckets[..., None] >= 0)
    rank = same.tril().sum(-1)
    distance = rank[..., :, None] - rank[..., None, :]
    visible = same & (distance <= band.before) & (distance >= -band.after)
    if not band.include_self:
        visible &= distance != 0
    times_seen = visible.sum(2)
    alone = times_seen.sum(-1, keepdim=True) == 0
    logits = q @ k.mT * band.scale + (times_seen + alone).to(q.dtype).log()
    weights = logits.softmax(-1)
    if (keys := draw_dropout_keys(q, band)) is not None:
        weights = weights * dropout_scale(keys[:, :, 0, :, None], keys[:, :, 1, None, :], band)
    return torch.where(alone, v, weights.to(v.dtype) @ v) * (buckets[:, :, 0, :, None] >= 0)
