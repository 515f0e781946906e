"""Softmax attention within a band of each bucket: the common core of LSH and local attention.

In each round, tokens are sorted by (bucket, position), and a query sees the keys of its own bucket
from `before` places back to `after` places ahead. One softmax runs over the keys of all rounds.
A query that sees no key in any round returns its own value.
"""

from typing import Any

import torch
from torch import Tensor

from revformer.attention import band_cpu, band_tiles
from revformer.attention.band_spec import Band, dropout_scale
from revformer.compiling import never_compiled


@never_compiled
def band_attention(q: Tensor, k: Tensor, v: Tensor, buckets: Tensor, band: Band) -> Tensor:
    """Attend with logits `q.k`. `buckets` is [batch, heads, rounds, length], -1 at padding."""
    return _BandAttention.apply(q, k, v, buckets, draw_dropout_keys(q, band), band)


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
    logits = q @ k.mT + (times_seen + alone).to(q.dtype).log()
    weights = logits.softmax(-1)
    if (keys := draw_dropout_keys(q, band)) is not None:
        weights = weights * dropout_scale(keys[:, :, 0, :, None], keys[:, :, 1, None, :], band)
    return torch.where(alone, v, weights.to(v.dtype) @ v) * (buckets[:, :, 0, :, None] >= 0)


class _BandAttention(torch.autograd.Function):
    """Saves only the merged output and logsumexp, so memory does not grow with the rounds."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, buckets: Tensor, keys: Tensor | None, band: Band
    ) -> Tensor:
        ctx.band, ctx.backend = band, band_cpu if band_cpu.supports(q, k, v) else band_tiles
        with torch.autocast(q.device.type, enabled=False):
            merged, logsumexp = ctx.backend.forward(q, k, v, buckets, keys, band)
        # In the layout of the values, from which the caller joins the heads without a copy.
        out = torch.empty_like(v).copy_(merged)
        ctx.save_for_backward(q, k, v, buckets, keys, out, logsumexp)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, buckets, keys, out, logsumexp = ctx.saved_tensors
        with torch.autocast(q.device.type, enabled=False):
            if torch.is_grad_enabled():  # create_graph: plain autograd gives the next derivative
                inputs = [
                    x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
                    for x in (q, k, v)
                ]
                q, k, v = inputs
                merged, _ = band_tiles.forward(q, k, v, buckets, keys, ctx.band)
                grads = torch.autograd.grad(merged, inputs, grad.to(merged), create_graph=True)
            else:
                grads = ctx.backend.backward(q, k, v, buckets, keys, ctx.band, out, logsumexp, grad)
        return *grads, None, None, None
