"""Attention by locality-sensitive hashing (Kitaev et al. 2020), made strictly causal.

Queries and keys are one tensor, and the logit is `q.k / |k|`. The published form sorts by bucket
and cuts fixed chunks, so later tokens decide which earlier ones meet. Here a query sees the latest
earlier keys of its own bucket, however many tokens follow.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.kernels.band import band_attention
from revformer.kernels.band.spec import Band, naive_band_attention
from revformer.kernels.hashing.spec import bucket_factors
from revformer.kernels.layout import zero_padding


def lsh_attention(
    qk: Tensor,
    v: Tensor,
    buckets: Tensor,
    *,
    n_buckets: int,
    bucket_size: int = 64,
    causal: bool = True,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend within `buckets`, which are [batch, heads, rounds, length] from `hash_buckets`.

    In each round a query sees the `1.5 * bucket_size` latest earlier keys of its bucket or, if not
    causal, the `bucket_size` nearest on each side. It sees itself only if no round offers a key.
    """
    qk, band = zero_padding(qk, mask, 2), lsh_band(n_buckets, bucket_size, causal, dropout)
    return band_attention(qk, None, v, _hide(buckets, mask), band)


def naive_lsh_attention(
    qk: Tensor,
    v: Tensor,
    buckets: Tensor,
    *,
    n_buckets: int,
    bucket_size: int = 64,
    causal: bool = True,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    band = lsh_band(n_buckets, bucket_size, causal, dropout)
    return naive_band_attention(qk, F.normalize(qk, dim=-1), v, _hide(buckets, mask), band)


def lsh_band(n_buckets: int, bucket_size: int, causal: bool, dropout: float = 0.0) -> Band:
    before, after = (bucket_size * 3 // 2, 0) if causal else (bucket_size, bucket_size)
    return Band(n_buckets, before, after, include_self=False, dropout=dropout)


def default_n_buckets(max_len: int, bucket_size: int) -> int:
    """The power of two that puts nearest to `2 * bucket_size` tokens in a bucket."""
    return 1 << max(0, round(math.log2(max_len / (2 * bucket_size))))


def draw_rotations(
    n_hashes: int,
    n_buckets: int,
    head_dim: int,
    *,
    seed: int | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """Random directions, [rounds, directions, head_dim], from torch's generator or from `seed`.

    A seed gives the same directions in every release, and more rounds extend fewer.
    """
    shape = (n_hashes, sum(bucket_factors(n_buckets)) // 2, head_dim)
    if seed is None:
        directions = torch.randn(shape, dtype=torch.float32, device=device)
    else:  # NumPy has frozen the stream of RandomState; torch promises no such thing
        drawn = np.random.RandomState(seed).standard_normal(shape)
        directions = torch.tensor(drawn, dtype=torch.float32, device=device)
    return F.normalize(directions, dim=-1)


def _hide(buckets: Tensor, mask: Tensor | None) -> Tensor:
    return buckets if mask is None else buckets.masked_fill(~mask[:, None, None], -1)
