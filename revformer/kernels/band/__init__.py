"""Softmax attention within a band of each bucket: the common core of LSH and local attention.

In each round, tokens are sorted by (bucket, position), and a query sees the keys of its own bucket
from `before` places back to `after` places ahead. One softmax runs over the keys of all rounds.
A query that sees no key in any round returns its own value.
"""

from typing import Any

import torch
from torch import Tensor

from revformer.kernels.band import plain
from revformer.kernels.band.spec import Band, BandInputs, draw_dropout_keys
from revformer.kernels.dispatch import Backends
from revformer.kernels.layout import as_dtype, token_major
from revformer.kernels.operators import needs_plain, operator, plain_gradients

backends = Backends(__name__)


def band_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor,
    buckets: Tensor | None,
    band: Band,
    starts: Tensor | None = None,
) -> Tensor:
    """`buckets` is [batch, heads, rounds, length], -1 at padding, or None for a single bucket.

    Without `k`, the keys are the queries at unit length, which the kernels never write out.
    """
    band.check()
    inputs = BandInputs(q, k, v, buckets, draw_dropout_keys(q, band), starts, band)
    if backends.take_heads(*((q, v) if k is None else (q, k, v)), starts=starts):
        return _band_attention(*inputs[:6], *band)[0]
    return plain.attend(inputs)


def _flops(q: Tensor, k: Any, v: Any, buckets: Tensor | None, *rest: Any) -> int:
    """Two products over the whole band, whether or not a bucket fills it."""
    band, rounds = Band(*rest[2:]), 1 if buckets is None else buckets.shape[2]
    return 4 * q.numel() * rounds * min(band.before + band.after + 1, q.shape[2])


def _unfilled(q: Tensor, k: Tensor | None, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return token_major(v, v.dtype), v.new_empty(*v.shape[:3], 1, dtype=torch.float32)


@operator(_unfilled, _flops)
def _band_attention(
    q: Tensor, k: Tensor | None, v: Tensor, buckets: Tensor | None, keys: Tensor | None,
    starts: Tensor | None,
    n_buckets: int, before: int, after: int, include_self: bool, dropout: float, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and its logsumexp. Nothing else is saved, whatever the number of rounds."""
    length = q.shape[2]
    band = Band(n_buckets, min(before, length), min(after, length), include_self, dropout, scale)
    inputs = BandInputs(q, k, v, buckets, keys, starts, band)
    out, logsumexp = backends.on(q.device).forward(inputs)
    return as_dtype(out, v.dtype), logsumexp


@operator(
    lambda *given: [token_major(x, x.dtype) for x in given[3:6] if x is not None],
    lambda *given: _flops(*given[3:]) * 2,
)
def _band_attention_backward(
    out: Tensor, logsumexp: Tensor, grad: Tensor,
    q: Tensor, k: Tensor | None, v: Tensor, buckets: Tensor | None, keys: Tensor | None,
    starts: Tensor | None,
    n_buckets: int, before: int, after: int, include_self: bool, dropout: float, scale: float,
) -> list[Tensor]:  # fmt: skip
    length = q.shape[2]
    band = Band(n_buckets, min(before, length), min(after, length), include_self, dropout, scale)
    inputs = BandInputs(q, k, v, buckets, keys, starts, band)
    grads = backends.on(q.device).backward(inputs, out, logsumexp, grad)
    dtypes = [x.dtype for x in (q, k, v) if x is not None]
    return [*map(as_dtype, grads, dtypes)]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.band = inputs[6:]
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 12
    out, logsumexp, q, k, v, *rest = ctx.saved_tensors
    if needs_plain(grad):
        grads = plain_gradients(
            lambda q, k, v: plain.attend(BandInputs._make([q, k, v, *rest, Band(*ctx.band)])),
            (q, k, v),
            grad,
        )
    else:
        grads = _band_attention_backward(out, logsumexp, grad, q, k, v, *rest, *ctx.band)
    return grads[0], None if k is None else grads[1], grads[-1], *[None] * 9


_band_attention.register_autograd(_save, _backward)
