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

from revformer.attention.padding import zero_padding
from revformer.errors import ConfigError
from revformer.kernels.band import band_attention, naive_band_attention
from revformer.kernels.band.spec import Band
from revformer.kernels.build import are_ordinary
from revformer.kernels.dispatch import triton_supports
from revformer.torch_private import never_compiled

_LARGEST_FACTOR = 64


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


def bucket_factors(n_buckets: int) -> list[int]:
    """Split many buckets into even factors, each hashed alone, to keep hashing cheap."""
    if n_buckets == 1:
        return []
    if n_buckets < 1 or n_buckets % 2:
        raise ConfigError(
            f"n_buckets={n_buckets} is not 1 or a positive even number; "
            f"use n_buckets={max(n_buckets + 1, 2) // 2 * 2}."
        )
    if n_buckets > _LARGEST_FACTOR:
        for factor in range(math.isqrt(n_buckets) // 2 * 2, 1, -2):
            if n_buckets % (2 * factor) == 0:
                return bucket_factors(factor) + bucket_factors(n_buckets // factor)
    return [n_buckets]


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


@never_compiled
@torch.no_grad()
def hash_buckets(qk: Tensor, rotations: Tensor, n_buckets: int) -> Tensor:
    """In each round, the signed direction nearest each token: [batch, heads, rounds, length]."""
    batch, heads, length, _ = qk.shape
    factors, rotations = bucket_factors(n_buckets), rotations.float()
    buckets = qk.new_zeros(batch, heads, len(rotations), length, dtype=torch.int32)
    if not factors:
        return buckets
    if triton_supports(qk) and rotations.shape[2] == qk.shape[3] and are_ordinary(qk, rotations):
        from revformer.kernels.hashing import gpu as hash_triton

        if max(factors) <= hash_triton.LARGEST_FACTOR:
            hash_triton.hash_into(buckets, qk, rotations, factors)
            return buckets
    block = max(1, (2**19 if qk.is_cpu else 2**25) // (batch * heads * rotations[..., 0].numel()))
    with torch.autocast(qk.device.type, enabled=False):
        for tokens, out in zip(qk.split(block, 2), buckets.split(block, 3), strict=True):
            projected = rotations.flatten(0, 1) @ tokens.to(rotations.dtype).mT
            parts = projected.unflatten(2, rotations.shape[:2]).split([f // 2 for f in factors], 3)
            for factor, part in zip(factors, parts, strict=True):
                out.mul_(factor).add_(_signed_argmax(part))
    return buckets


def naive_hash_buckets(qk: Tensor, rotations: Tensor, n_buckets: int) -> Tensor:
    projected = torch.einsum("bhld,rnd->bhrln", qk.to(rotations.dtype), rotations)
    buckets = torch.zeros(projected.shape[:-1], dtype=torch.int32, device=qk.device)
    for factor in bucket_factors(n_buckets):
        part, projected = projected[..., : factor // 2], projected[..., factor // 2 :]
        buckets = buckets * factor + torch.stack([part, -part], -1).flatten(-2).argmax(-1).int()
    return buckets


def _signed_argmax(projected: Tensor) -> Tensor:
    """`2 * index + (value < 0)` for the largest magnitude along dimension -2.

    The code replaces the lowest bits of each magnitude, so that a plain maximum finds it. That is
    several times as fast as `argmax`, and changes only ties within a few millionths.
    """
    count = projected.shape[-2]
    low_bits = (1 << (2 * count - 1).bit_length()) - 1
    words = projected.view(torch.int32)
    codes = 2 * torch.arange(count, dtype=torch.int32, device=words.device)[:, None]
    ranked = (words & (0x7FFFFFFF & ~low_bits)).add_(codes).sub_(words >> 31)
    return ranked.amax(-2) & low_bits


def _hide(buckets: Tensor, mask: Tensor | None) -> Tensor:
    return buckets if mask is None else buckets.masked_fill(~mask[:, None, None], -1)
