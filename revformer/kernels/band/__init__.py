"""Softmax attention within a band of each bucket: the common core of LSH and local attention.

In each round, tokens are sorted by (bucket, position), and a query sees the keys of its own bucket
from `before` places back to `after` places ahead. One softmax runs over the keys of all rounds.
A query that sees no key in any round returns its own value.
"""

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from revformer.errors import InputError
from revformer.kernels.band import cpu, plain
from revformer.kernels.band.spec import Band, BandInputs, draw_dropout_keys
from revformer.kernels.dispatch import triton_supports
from revformer.kernels.layout import differentiable
from revformer.torch_private import never_compiled


@never_compiled
def band_attention(q: Tensor, k: Tensor | None, v: Tensor, buckets: Tensor, band: Band) -> Tensor:
    """`buckets` is [batch, heads, rounds, length], -1 at padding.

    Without `k`, the keys are the queries at unit length, which the kernels never write out.
    """
    batch, heads, length, _ = q.shape
    fits = (*buckets.shape[:2], *buckets.shape[3:]) == (batch, heads, length)
    # The kernels index with these. Only on the CPU can the values be read without a wait.
    if not (fits and buckets.device == q.device) or (
        q.is_cpu and buckets.numel() and buckets.max() >= band.n_buckets
    ):
        raise InputError(
            f"buckets must be [{batch}, {heads}, rounds, {length}] on {q.device}, "
            f"with values below n_buckets={band.n_buckets}."
        )
    band = replace(band, before=min(band.before, length), after=min(band.after, length))
    return _BandAttention.apply(q, k, v, buckets, draw_dropout_keys(q, band), band)


@never_compiled
def kernel_for(*inputs: Tensor) -> ModuleType | None:
    """The compiled implementation that takes these queries, keys and values, if there is one."""
    if triton_supports(*inputs):
        from revformer.kernels.band import gpu

        return gpu
    return cpu if cpu.supports(*inputs) else None


class _BandAttention(torch.autograd.Function):
    """Saves only the merged output and logsumexp, so memory does not grow with the rounds."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor | None, v: Tensor, *rest: Any) -> Tensor:
        buckets, keys, ctx.band = rest
        ctx.backend = kernel_for(q, q if k is None else k, v) or plain
        with torch.autocast(q.device.type, enabled=False):
            out, logsumexp = ctx.backend.forward(BandInputs(q, k, v, *rest))
        out = out.to(v.dtype)
        ctx.save_for_backward(q, k, v, buckets, keys, out, logsumexp)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, buckets, keys, out, logsumexp = ctx.saved_tensors
        with torch.autocast(q.device.type, enabled=False):
            if torch.is_grad_enabled():  # create_graph: plain autograd gives the next derivative
                inputs = differentiable(x for x in (q, k, v) if x is not None)
                q, k, v = inputs[0], None if k is None else inputs[1], inputs[-1]
                merged, _ = plain.forward(BandInputs(q, k, v, buckets, keys, ctx.band))
                grads = torch.autograd.grad(merged, inputs, grad.to(merged), create_graph=True)
            else:
                given = BandInputs(q, k, v, buckets, keys, ctx.band)
                grads = ctx.backend.backward(given, out, logsumexp, grad)
        return grads[0], None if k is None else grads[1], grads[-1], None, None, None
