"""Band attention as pretrained models have it: heads share keys, and each may have a sink.

A sink is one more logit in a head's softmax, without a value. With it the output is the usual one
times sigmoid(logsumexp - sink). The usual backward pass is then right if it is given that output
and the logsumexp that includes the sink.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from revformer.kernels.band import _band_attention, _band_attention_backward
from revformer.kernels.band.spec import Band, draw_dropout_keys


def grouped_attention(
    q: Tensor, k: Tensor, v: Tensor, buckets: Tensor | None, band: Band, sinks: Tensor | None = None
) -> Tensor:
    """`k` and `v` may have fewer heads. `buckets` is [batch, length], and `sinks` is [heads]."""
    return _Grouped.apply(q, k, v, sinks, buckets, draw_dropout_keys(q, band), band)


def _arguments(q: Tensor, k: Tensor, v: Tensor, buckets: Any, keys: Any, band: Band) -> tuple:
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    each_head = None if buckets is None else buckets[:, None, None].expand(-1, q.shape[1], 1, -1)
    return q, k, v, each_head, keys, None, *band


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, buckets: Any, keys: Any, band: Band
    ) -> Tensor:
        out, logsumexp = _band_attention(*_arguments(q, k, v, buckets, keys, band))
        if sinks is not None:
            before, logsumexp = logsumexp, logsumexp.logaddexp(sinks.float()[:, None, None])
            out *= (before - logsumexp).exp()
        ctx.band = band
        ctx.save_for_backward(out, logsumexp, sinks, q, k, v, buckets, keys)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, logsumexp, sinks, *inputs = ctx.saved_tensors
        given = _arguments(*inputs, band=ctx.band)  # type: ignore[misc]
        grad_q, *shared = _band_attention_backward(out, logsumexp, grad, *given)
        if (heads := inputs[1].shape[1]) < out.shape[1]:
            shared = [x.unflatten(1, (heads, -1)).sum(2) for x in shared]
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None, None] - logsumexp).exp()
            grad_sinks = -(shares * grad * out).sum((0, 2, 3)).to(sinks.dtype)
        return grad_q, *shared, grad_sinks, None, None, None
