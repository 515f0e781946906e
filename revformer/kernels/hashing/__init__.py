"""Assign tokens to LSH's buckets."""

import torch
from torch import Tensor

from revformer.kernels.dispatch import Backends
from revformer.kernels.hashing import plain
from revformer.kernels.hashing.spec import bucket_factors, naive_hash_buckets
from revformer.kernels.layout import as_dtype
from revformer.kernels.operators import operator
from revformer.torch_private import is_traced

_backends = Backends(__name__)
_LARGEST_FACTOR = 128  # that the kernels take


def hash_buckets(qk: Tensor, rotations: Tensor, n_buckets: int) -> Tensor:
    """In each round, the signed direction nearest each token: [batch, heads, rounds, length]."""
    qk, rotations = qk.detach(), as_dtype(rotations, torch.float32)
    if not (factors := bucket_factors(n_buckets)):
        return _unfilled(qk, rotations, factors).zero_()
    if is_traced():
        return naive_hash_buckets(qk, rotations, n_buckets)
    fits = rotations.shape[1:] == (sum(factors) // 2, qk.shape[3]) and rotations.device == qk.device
    if fits and max(factors) <= _LARGEST_FACTOR and _backends.take_heads(qk):
        return _hash_buckets(qk, rotations, factors)
    plain.hash_into(buckets := _unfilled(qk, rotations, factors), qk, rotations, factors)
    return buckets


def _unfilled(qk: Tensor, rotations: Tensor, factors: list[int]) -> Tensor:
    return qk.new_empty((*qk.shape[:2], rotations.shape[0], qk.shape[2]), dtype=torch.int32)


@operator(_unfilled, lambda qk, rotations, _: 2 * qk.numel() * rotations.shape[:2].numel())
def _hash_buckets(qk: Tensor, rotations: Tensor, factors: list[int]) -> Tensor:
    _backends.on(qk.device).hash_into(
        buckets := _unfilled(qk, rotations, factors), qk, rotations, factors
    )
    return buckets
