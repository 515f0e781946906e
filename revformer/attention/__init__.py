"""Attention as functions on tensors. Each has a naive twin that specifies it.

Queries, keys and values are [batch, heads, length, head_dim]. A `mask` is [batch, length] and
True at real tokens. Padding counts as absent, wherever it stands, and its output is zero.
"""

from revformer.attention.delta import delta_attention
from revformer.attention.favor import draw_features, favor_attention
from revformer.attention.full import full_attention
from revformer.attention.local import local_attention
from revformer.attention.lsh import draw_rotations, lsh_attention
from revformer.kernels.hashing import hash_buckets

__all__ = [
    "delta_attention",
    "draw_features",
    "draw_rotations",
    "favor_attention",
    "full_attention",
    "hash_buckets",
    "local_attention",
    "lsh_attention",
]
