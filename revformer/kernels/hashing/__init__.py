"""Assign tokens to LSH's buckets."""

import torch
from torch import Tensor

from revformer.kernels.dispatch import are_ordinary, triton_supports
from revformer.kernels.hashing import plain
from revformer.kernels.hashing.spec import bucket_factors
from revformer.torch_private import never_compiled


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
        from revformer.kernels.hashing import gpu

        if max(factors) <= gpu.LARGEST_FACTOR:
            gpu.hash_into(buckets, qk, rotations, factors)
            return buckets
    plain.hash_into(buckets, qk, rotations, factors)
    return buckets
