"""Band attention in fused GPU kernels, one launch for each round.

A program owns a tile of consecutive tokens of one bucket. It gathers what it needs through the
sorted order and writes only to its own tokens, so there are no atomics and results repeat. Tiles
start where their bucket starts, so later tokens cannot even change the rounding of a sum.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from revformer.kernels.band.spec import BandInputs
from revformer.kernels.gpu_attention import (
    accumulator,
    dense,
    head_and_block,
    kernel,
    locate,
    product,
    row_dots,
    shape_of,
)
from revformer.kernels.tables import table_scope

_TILE = 32
_MOST_SORTED = 1 << 23  # tokens of all heads and rounds that are sorted in one go


def forward(inputs: BandInputs) -> tuple[Tensor, Tensor]:
    out = accumulator(inputs.v)
    logsumexp = out.new_full((*out.shape[:3], 1), -torch.inf)
    with torch.cuda.device_of(out):
        _each_round(_forward, inputs, out, logsumexp)
    return out, logsumexp


def backward(inputs: BandInputs, out: Tensor, logsumexp: Tensor, grad: Tensor) -> list[Tensor]:
    grad, grads = dense(grad), [accumulator(x) for x in inputs[:3] if x is not None]
    with torch.cuda.device_of(out):
        given = grad, logsumexp, row_dots(grad, dense(out))
        outputs = grads[0], grads[-2], grads[-1]
        _each_round(_backward, inputs, *given, *outputs)
    return grads


def _each_round(launch: Any, inputs: BandInputs, *tensors: Tensor) -> None:
    q, k, v, buckets, keys, band = inputs
    q, v = dense(q), dense(v)
    given = q, q if k is None else dense(k), v, q if keys is None else keys.contiguous()
    layouts: Iterable[tuple[Tensor, Tensor]]
    if buckets is None:
        rounds, layouts = 1, [_in_order(table_scope(), len(q) * q.shape[1], q.shape[2], q.device)]
    else:
        rounds, layouts = buckets.shape[2], _sorted_rounds(buckets, band.n_buckets)
    # An upper bound, so that nobody waits for the device. Spare programs return at once.
    n_tiles = q.shape[2] // _TILE + band.n_buckets
    for number, (order, edges) in enumerate(layouts, 1):
        launch[(len(order) * n_tiles,)](
            *given, order, edges, *tensors, band.n_buckets, int(number == rounds),
            band.before, band.after, band.scale, band.dropout_threshold, 1 / (1 - band.dropout),
            **shape_of(q), TILE=_TILE,
            SELF=band.include_self, UNIT=k is None, DROPOUT=keys is not None, num_stages=1,
        )  # fmt: skip


@lru_cache(maxsize=2)
def _in_order(
    scope: object, heads: int, length: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """What `_sorted_rounds` would give for a single bucket."""
    tokens = torch.arange(length + 1, dtype=torch.int32, device=device)
    return tokens[:-1].repeat(heads, 1), tokens[::length].repeat(heads, 1)


def _sorted_rounds(buckets: Tensor, n_buckets: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each round: the tokens by (bucket, position), and where each bucket begins among them."""
    rounds = buckets.flatten(0, 1).transpose(0, 1)
    dtype = torch.int16 if n_buckets < 2**15 else torch.int32  # a radix sort takes half the time
    numbers = torch.arange(n_buckets + 1, dtype=dtype, device=buckets.device)
    for group in rounds.split(max(1, _MOST_SORTED // rounds[0].numel())):
        ordered, order = group.to(dtype).contiguous().sort(stable=True)
        edges = torch.searchsorted(ordered, numbers.repeat(*group.shape[:2], 1), out_int32=True)
        yield from zip(order.int(), edges, strict=True)


@kernel
def _forward(
    Q, K, V, Keys, Order, Edges, Out, Logsumexp,
    n_buckets, is_last, before, after, scale, threshold, keep_scale, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    SELF: tl.constexpr, UNIT: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    head, first, start, end = _tile(Edges, n_buckets, length, TILE)
    if first >= end:
        return
    own = first + tl.arange(0, TILE)
    tokens = tl.load(Order + head * length + own, own < end, 0)
    at, inside = locate(head, tokens, own < end, length, n_heads, DIM, WIDTH)
    q = tl.load(Q + at, inside, 0)
    # The earlier rounds enter as one key, whose logit is their logsumexp.
    out = tl.load(Out + at, inside, 0)
    peak = tl.load(Logsumexp + head * length + tokens, own < end, 0)
    total = tl.where(peak == -float("inf"), 0.0, 1.0)

    low = tl.maximum(start, first - tl.cdiv(before, TILE) * TILE)
    for place in range(low, tl.minimum(end, first + TILE + after), TILE):
        theirs = place + tl.arange(0, TILE)
        others = tl.load(Order + head * length + theirs, theirs < end, 0)
        there, present = locate(head, others, theirs < end, length, n_heads, DIM, WIDTH)
        k, _ = _keys(tl.load(K + there, present, 0), UNIT)
        seen = _visible(own[:, None], theirs[None, :], end, before, after, SELF)
        logits = tl.where(seen, product(q, tl.trans(k)) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        weights, old = tl.exp(logits - shift[:, None]), tl.exp(peak - shift)
        total, peak = total * old + tl.sum(weights, 1), new_peak
        if DROPOUT:
            kept = _kept(Keys, head, length, tokens[:, None], others[None, :], threshold)
            weights = tl.where(kept, weights * keep_scale, 0.0)
        out = out * old[:, None] + product(weights, tl.load(V + there, present, 0))

    alone = total == 0
    total = tl.where(alone, 1.0, total)
    out = out / total[:, None]
    if is_last:
        out += tl.load(V + at, inside & alone[:, None], 0).to(tl.float32)
    tl.store(Out + at, out, inside)
    tl.store(Logsumexp + head * length + tokens, peak + tl.log(total), own < end)


@kernel
def _backward(
    Q, K, V, Keys, Order, Edges, Grad, Logsumexp, Delta, GradQ, GradK, GradV,
    n_buckets, is_last, before, after, scale, threshold, keep_scale, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    SELF: tl.constexpr, UNIT: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    head, first, start, end = _tile(Edges, n_buckets, length, TILE)
    if first >= end:
        return
    Order, Logsumexp, Delta = (
        Order + head * length,
        Logsumexp + head * length,
        Delta + head * length,
    )
    own = first + tl.arange(0, TILE)
    tokens = tl.load(Order + own, own < end, 0)
    at, inside = locate(head, tokens, own < end, length, n_heads, DIM, WIDTH)

    # The tile's tokens as keys, against the queries that see them.
    k, inverse_norm = _keys(tl.load(K + at, inside, 0), UNIT)
    v = tl.load(V + at, inside, 0)
    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    low = tl.maximum(start, first - tl.cdiv(after, TILE) * TILE)
    for place in range(low, tl.minimum(end, first + TILE + before), TILE):
        theirs = place + tl.arange(0, TILE)
        others = tl.load(Order + theirs, theirs < end, 0)
        there, present = locate(head, others, theirs < end, length, n_heads, DIM, WIDTH)
        their_q, their_grad = tl.load(Q + there, present, 0), tl.load(Grad + there, present, 0)
        seen = _visible(theirs[None, :], own[:, None], end, before, after, SELF)
        logits = product(k, tl.trans(their_q)) * scale - tl.load(Logsumexp + others)[None, :]
        weights = tl.where(seen, tl.exp(logits), 0.0)
        dropped, grad_weights = weights, product(v, tl.trans(their_grad))
        if DROPOUT:
            kept = _kept(Keys, head, length, others[None, :], tokens[:, None], threshold)
            dropped = tl.where(kept, weights * keep_scale, 0.0)
        grad_v += product(dropped, their_grad)
        grad_logits = dropped * grad_weights - weights * tl.load(Delta + others)[None, :]
        grad_k += product(tl.where(seen, grad_logits, 0.0), their_q)

    grad, logsumexp = tl.load(Grad + at, inside, 0), tl.load(Logsumexp + tokens)[:, None]
    if is_last:
        grad_v += tl.where(logsumexp == -float("inf"), grad.to(tl.float32), 0.0)
    tl.store(GradV + at, tl.load(GradV + at, inside) + grad_v, inside)
    if UNIT:
        unit = k.to(tl.float32)
        grad_q = (grad_k - unit * tl.sum(unit * grad_k, 1)[:, None]) * inverse_norm
    else:
        tl.store(GradK + at, tl.load(GradK + at, inside) + grad_k * scale, inside)
        grad_q = tl.zeros(k.shape, tl.float32)

    # The tile's tokens as queries, against the keys that they see.
    q, delta = tl.load(Q + at, inside, 0), tl.load(Delta + tokens)[:, None]
    low = tl.maximum(start, first - tl.cdiv(before, TILE) * TILE)
    for place in range(low, tl.minimum(end, first + TILE + after), TILE):
        theirs = place + tl.arange(0, TILE)
        others = tl.load(Order + theirs, theirs < end, 0)
        there, present = locate(head, others, theirs < end, length, n_heads, DIM, WIDTH)
        their_k, _ = _keys(tl.load(K + there, present, 0), UNIT)
        seen = _visible(own[:, None], theirs[None, :], end, before, after, SELF)
        grad_weights = product(grad, tl.trans(tl.load(V + there, present, 0)))
        if DROPOUT:
            kept = _kept(Keys, head, length, tokens[:, None], others[None, :], threshold)
            grad_weights = tl.where(kept, grad_weights * keep_scale, 0.0)
        weights = tl.exp(product(q, tl.trans(their_k)) * scale - logsumexp)
        grad_q += product(tl.where(seen, weights * (grad_weights - delta), 0.0), their_k)
    tl.store(GradQ + at, tl.load(GradQ + at, inside) + grad_q * scale, inside)


@triton.jit
def _tile(Edges, n_buckets, length, TILE: tl.constexpr):
    """This program's head, and in the sorted order: its first place, its bucket's start and end.

    Bucket b has the tiles from number `start // TILE + b` on, which are always enough.
    """
    head, number = head_and_block(length // TILE + n_buckets)
    Edges += head * (n_buckets + 1)
    bucket, beyond = number * 0, n_buckets
    while beyond - bucket > 1:
        middle = (bucket + beyond) // 2
        has_begun = tl.load(Edges + middle) // TILE + middle <= number
        bucket, beyond = tl.where(has_begun, middle, bucket), tl.where(has_begun, beyond, middle)
    start, end = tl.load(Edges + bucket), tl.load(Edges + bucket + 1)
    number -= start // TILE + bucket
    return head, tl.where(number < 0, end, start + number * TILE), start, end


@triton.jit
def _keys(k, UNIT: tl.constexpr):
    wide = k.to(tl.float32)
    inverse_norm = tl.rsqrt(tl.sum(wide * wide, 1) + 1e-20)[:, None]
    if UNIT:
        k = (wide * inverse_norm).to(k.dtype)
    return k, inverse_norm


@triton.jit
def _visible(queries, keys, end, before, after, SELF: tl.constexpr):
    seen = (queries < end) & (keys < end) & (queries - keys <= before) & (keys - queries <= after)
    if not SELF:
        seen &= queries != keys
    return seen


@triton.jit
def _kept(Keys, head, length, queries, keys, threshold):
    """The hash of `spec.dropout_scale`."""
    Keys += head * 2 * length
    mixed = (tl.load(Keys + queries) ^ tl.load(Keys + length + keys)) * 0x2C1B3C6D
    return (mixed ^ (mixed >> 15)) * 0x297A2D39 >= threshold
