"""Ordinary softmax attention, on PyTorch's fused kernels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from revformer.attention.local import local_attention
from revformer.attention.padding import Packing
from revformer.kernels.band import backends
from revformer.kernels.layout import zero_padding
from revformer.torch_private import constant_when_compiled, is_traced

_QUERY_BLOCK = 256


def full_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    if q.is_cpu and backends.take_heads(q, k, v) and _prefers_band_kernel(q, dropout):
        window = q.shape[2]
        return local_attention(q, k, v, window=window, causal=causal, mask=mask, dropout=dropout)
    if mask is None:
        return _attend(q, k, v, None, causal, dropout)
    if not causal:
        return zero_padding(cross_attention(zero_padding(q, mask, 2), k, v, mask, dropout), mask, 2)
    # With the padding at the end, causality hides it, and no length x length mask is needed.
    packing = Packing(mask)
    q, k, v = (packing.pack(x, 2) for x in (q, k, v))
    return packing.unpack(_attend(q, k, v, None, causal, dropout), 2)


def cross_attention(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None = None, dropout: float = 0.0
) -> Tensor:
    """Every query sees every real key. A row without real keys gives zeros."""
    if key_mask is None:
        return _attend(q, k, v, None, False, dropout)
    visible = key_mask | ~key_mask.any(1, keepdim=True)
    k, v = zero_padding(k, key_mask, 2), zero_padding(v, key_mask, 2)
    return _attend(q, k, v, visible[:, None, None], False, dropout)


def naive_full_attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = True, mask: Tensor | None = None
) -> Tensor:
    length = q.shape[2]
    itself = torch.eye(length, dtype=torch.bool, device=q.device)
    visible = torch.ones_like(itself).tril(0 if causal else length)
    if mask is not None:
        visible = visible & mask[:, None, None] | itself
    logits = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~visible, -math.inf)
    return zero_padding(logits.softmax(-1) @ v, mask, 2)


def _prefers_band_kernel(q: Tensor, dropout: float) -> bool:
    """It has dropout, and it is the faster one while a head's keys fit the cache of its thread."""
    batch, heads, length, head_dim = q.shape
    fits = length * head_dim <= 2**18 and batch * heads >= _threads()
    return dropout > 0 or fits


@constant_when_compiled
def _threads() -> int:
    return torch.get_num_threads()


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, causal: bool, dropout: float
) -> Tensor:
    if not (dropout and q.is_cpu) or is_traced():
        return F.scaled_dot_product_attention(q, k, v, visible, dropout, is_causal=causal)

    # The CPU's fused kernel has no dropout, and its fallback would save all the weights.
    def block(queries: Tensor, k: Tensor, v: Tensor, first: int) -> Tensor:
        seen = visible
        if causal:
            end = first + queries.shape[2]
            k, v = k[:, :, :end], v[:, :, :end]
            seen = queries.new_ones(queries.shape[2], end, dtype=torch.bool).tril(first)
        return F.scaled_dot_product_attention(queries, k, v, seen, dropout)

    blocks = [
        checkpoint(block, queries, k, v, i * _QUERY_BLOCK, use_reentrant=False)
        for i, queries in enumerate(q.split(_QUERY_BLOCK, 2))
    ]
    return torch.cat(blocks, 2)
