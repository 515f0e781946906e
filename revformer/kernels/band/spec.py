"""What every implementation of band attention agrees on."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from revformer.errors import require_probability


@dataclass(frozen=True)
class Band:
    n_buckets: int
    before: int
    after: int
    include_self: bool
    dropout: float = 0.0
    scale: float = 1.0  # of the logits

    def __post_init__(self) -> None:
        require_probability(dropout=self.dropout)
        if self.n_buckets < 1 or min(self.before, self.after) < 0:
            raise ValueError("window, bucket_size and n_buckets must be 1 or more.")

    @property
    def dropout_threshold(self) -> int:
        return int(self.dropout * 2**32) - 2**31


class BandInputs(NamedTuple):
    q: Tensor
    k: Tensor | None  # None for the queries at unit length
    v: Tensor
    buckets: Tensor
    keys: Tensor | None  # of dropout
    band: Band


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
