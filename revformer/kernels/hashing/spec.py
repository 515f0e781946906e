"""What every implementation of LSH's hashing agrees on."""

import math

import torch
from torch import Tensor

from revformer.errors import ConfigError

_LARGEST_FACTOR = 64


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


def naive_hash_buckets(qk: Tensor, rotations: Tensor, n_buckets: int) -> Tensor:
    projected = torch.einsum("bhld,rnd->bhrln", qk.to(rotations.dtype), rotations)
    buckets = torch.zeros(projected.shape[:-1], dtype=torch.int32, device=qk.device)
    for factor in bucket_factors(n_buckets):
        part, projected = projected[..., : factor // 2], projected[..., factor // 2 :]
        buckets = buckets * factor + torch.stack([part, -part], -1).flatten(-2).argmax(-1).int()
    return buckets
