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

from revformer.errors import InputError
from revformer.kernels.band import band_attention
from revformer.kernels.band.spec import Band, hide_padding, naive_band_attention
from revformer.kernels.hashing.spec import bucket_factors
from revformer.kernels.layout import zero_padding
from revformer.torch_private import can_read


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
    batch, heads, length, _ = qk.shape
    fits = (*buckets.shape[:2], *buckets.shape[3:]) == (batch, heads, length)
    # Only on the CPU can the values be read without a wait.
    if not (fits and buckets.device == qk.device) or (
        qk.is_cpu and can_read(buckets) and buckets.numel() and buckets.max() >= n_buckets
    ):
        raise InputError(
            f"buckets must be [{batch}, {heads}, rounds, {length}] on {qk.device}, "
            f"with values below n_buckets={n_buckets}."
        )
    return attend_in_buckets(
        qk, v, buckets, mask, lsh_band(n_buckets, bucket_size, causal, dropout)
    )


def attend_in_buckets(
    qk: Tensor, v: Tensor, buckets: Tensor, mask: Tensor | None, band: Band
) -> Tensor:
    """`lsh_attention`, for buckets that are known to fit."""
    return band_attention(zero_padding(qk, mask, 2), None, v, hide_padding(buckets, mask), band)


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
    return naive_band_attention(qk, F.normalize(qk, dim=-1), v, hide_padding(buckets, mask), band)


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
    return directions / torch.linalg.vector_norm(directions, dim=-1, keepdim=True).clamp_min(1e-12)
