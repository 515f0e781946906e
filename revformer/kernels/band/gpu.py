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
from revformer.kernels.dispatch import is_before_ampere
from revformer.kernels.gpu_attention import (
    COMPILING,
    block_for,
    dense,
    document_of,
    head_and_block,
    kernel,
    locate,
    product,
    row_dots,
    shape_of,
)
from revformer.kernels.layout import token_major
from revformer.kernels.tables import table_scope

_MOST_SORTED = 1 << 23  # tokens of all heads and rounds that are sorted in one go


def forward(inputs: BandInputs) -> tuple[Tensor, Tensor]:
    out, partial = _result(inputs, inputs.v)
    logsumexp = inputs.v.new_empty((*inputs.v.shape[:3], 1), dtype=torch.float32)
    with torch.cuda.device_of(out):
        _each_round(_forward, inputs, out, partial, logsumexp)
    return out, logsumexp


def backward(inputs: BandInputs, out: Tensor, logsumexp: Tensor, grad: Tensor) -> list[Tensor]:
    grad, (q, k, v) = dense(grad), (_result(inputs, x) for x in inputs[:3])
    with torch.cuda.device_of(out):
        _each_round(_backward, inputs, grad, logsumexp, row_dots(grad, dense(out)), *q, *k, *v)
    return [x for x, _ in (q, k, v) if x is not None]


def _result(inputs: BandInputs, like: Tensor | None) -> tuple[Any, Tensor | None]:
    """What the last round writes, and the sum in fp32 that the earlier ones leave for it."""
    if like is None:
        return None, None
    result = token_major(like, like.dtype)
    if inputs.buckets is None or inputs.buckets.shape[2] == 1:
        return result, None
    return result, result if like.dtype == torch.float32 else token_major(like)


def _each_round(launch: Any, inputs: BandInputs, *tensors: Tensor | None) -> None:
    q, k, v, buckets, keys, starts, band = inputs
    q, v = dense(q), dense(v)
    given = q, q if k is None else dense(k), v, None if keys is None else keys.contiguous(), starts
    layouts: Iterable[tuple[Tensor, Tensor]]
    if buckets is None:
        rounds, layouts = 1, [_in_order(table_scope(), len(q) * q.shape[1], q.shape[2], q.device)]
    else:
        rounds, layouts = buckets.shape[2], _sorted_rounds(buckets, band.n_buckets)
    # Wide rows fill the shared memory, and products without tensor cores the registers.
    tile = 16 if block_for(q.shape[3]) * q.itemsize > 256 or is_before_ampere(q.device) else 32
    for number, (order, edges) in enumerate(layouts, 1):
        n_buckets = edges.shape[1] - 1
        # An upper bound, so that nobody waits for the device. Spare programs return at once.
        launch[(len(order) * (q.shape[2] // tile + n_buckets),)](
            *given, order, edges, *tensors, n_buckets, int(number == 1), int(number == rounds),
            band.before, band.after, band.scale, band.dropout_threshold, 1 / (1 - band.dropout),
            **shape_of(q), TILE=tile, SELF=band.include_self, UNIT=k is None, **COMPILING,
        )  # fmt: skip


@lru_cache(maxsize=2)
def _in_order(
    scope: object, heads: int, length: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """What `_sorted_rounds` would give for a single bucket."""
    edges = torch.arange(4, dtype=torch.int32, device=device) // 2 * length
    return torch.arange(length, device=device).repeat(heads, 1), edges.repeat(heads, 1)


def _sorted_rounds(buckets: Tensor, n_buckets: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each round: the tokens by (bucket, position), and where each bucket begins among them.

    One more bucket at each end takes the padding, and any other number that is out of range.
    """
    rounds = buckets.flatten(0, 1).transpose(0, 1)
    for group in rounds.split(max(1, _MOST_SORTED // rounds[0].numel())):
        numbers = _numbers(table_scope(), n_buckets, group.shape[:2], group.device)
        group = group.to(numbers.dtype, memory_format=torch.contiguous_format).contiguous()
        ordered, order = group.sort(stable=True)
        yield from zip(order, torch.searchsorted(ordered, numbers, out_int32=True), strict=True)


@lru_cache(maxsize=4)
def _numbers(scope: object, n_buckets: int, rows: torch.Size, device: torch.device) -> Tensor:
    dtype = torch.int16 if n_buckets < 2**15 - 2 else torch.int32  # sorted in half the time
    return torch.arange(-1, n_buckets + 2, dtype=dtype, device=device).repeat(*rows, 1)


@kernel
def _forward(
    Q, K, V, Keys, Starts, Order, Edges, Out, Partial, Logsumexp,
    n_buckets, is_first, is_last, before, after, scale, threshold, keep_scale, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    SELF: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    head, first, start, end, is_real = _tile(Edges, n_buckets, length, TILE)
    if first >= end:
        return
    Order, Logsumexp, batch = Order + head * length, Logsumexp + head * length, head // n_heads
    own, tokens, at, inside = _tokens(Order, head, first, end, length, n_heads, DIM, WIDTH, TILE)
    q, documents = tl.load(Q + at, inside, 0), document_of(Starts, batch, tokens, length)
    # The earlier rounds enter as one key, whose logit is their logsumexp.
    out = _so_far(Partial, at, inside, is_first)
    peak = tl.load(Logsumexp + tokens, (own < end) & (is_first == 0), -float("inf"))
    total = tl.where(peak == -float("inf"), 0.0, 1.0)

    low, high = _reach(first, start, end, is_real, before, after, TILE)
    for place in range(low, high, TILE):
        theirs, others, there, present = _tokens(
            Order, head, place, end, length, n_heads, DIM, WIDTH, TILE
        )
        k, _ = _keys(tl.load(K + there, present, 0), UNIT)
        seen = _visible(own[:, None], theirs[None, :], end, before, after, SELF)
        seen &= documents[:, None] == document_of(Starts, batch, others, length)[None, :]
        logits = tl.where(seen, product(q, tl.trans(k)) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        weights, old = tl.exp(logits - shift[:, None]), tl.exp(peak - shift)
        total, peak = total * old + tl.sum(weights, 1), new_peak
        if Keys is not None:
            kept = _kept(Keys, head, length, tokens[:, None], others[None, :], threshold)
            weights = tl.where(kept, weights * keep_scale, 0.0)
        out = out * old[:, None] + product(weights, tl.load(V + there, present, 0))

    alone = total == 0
    total = tl.where(alone, 1.0, total)
    out = out / total[:, None]
    if is_last:
        out += tl.load(V + at, inside & alone[:, None] & is_real, 0).to(tl.float32)
    _leave(Out, Partial, at, inside, is_last, out)
    tl.store(Logsumexp + tokens, peak + tl.log(total), own < end)


@kernel
def _backward(
    Q, K, V, Keys, Starts, Order, Edges, Grad, Logsumexp, Delta,
    GradQ, PartialQ, GradK, PartialK, GradV, PartialV,
    n_buckets, is_first, is_last, before, after, scale, threshold, keep_scale, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    SELF: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    head, first, start, end, is_real = _tile(Edges, n_buckets, length, TILE)
    if first >= end:
        return
    Order, Logsumexp = Order + head * length, Logsumexp + head * length
    Delta, batch = Delta + head * length, head // n_heads
    own, tokens, at, inside = _tokens(Order, head, first, end, length, n_heads, DIM, WIDTH, TILE)
    documents = document_of(Starts, batch, tokens, length)

    # The tile's tokens as keys, against the queries that see them.
    k, inverse_norm = _keys(tl.load(K + at, inside & is_real, 0), UNIT)
    v = tl.load(V + at, inside, 0)
    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    low, high = _reach(first, start, end, is_real, after, before, TILE)
    for place in range(low, high, TILE):
        theirs, others, there, present = _tokens(
            Order, head, place, end, length, n_heads, DIM, WIDTH, TILE
        )
        their_q, their_grad = tl.load(Q + there, present, 0), tl.load(Grad + there, present, 0)
        seen = _visible(theirs[None, :], own[:, None], end, before, after, SELF)
        seen &= documents[:, None] == document_of(Starts, batch, others, length)[None, :]
        logits = product(k, tl.trans(their_q)) * scale - tl.load(Logsumexp + others)[None, :]
        weights = tl.where(seen, tl.exp(logits), 0.0)
        dropped, grad_weights = weights, product(v, tl.trans(their_grad))
        if Keys is not None:
            kept = _kept(Keys, head, length, others[None, :], tokens[:, None], threshold)
            dropped = tl.where(kept, weights * keep_scale, 0.0)
        grad_v += product(dropped, their_grad)
        grad_logits = dropped * grad_weights - weights * tl.load(Delta + others)[None, :]
        grad_k += product(tl.where(seen, grad_logits, 0.0), their_q)

    grad, logsumexp = tl.load(Grad + at, inside & is_real, 0), tl.load(Logsumexp + tokens)[:, None]
    if is_last:
        grad_v += tl.where(logsumexp == -float("inf"), grad.to(tl.float32), 0.0)
    _leave(GradV, PartialV, at, inside, is_last, _so_far(PartialV, at, inside, is_first) + grad_v)
    if UNIT:
        unit = k.to(tl.float32)
        grad_q = (grad_k - unit * tl.sum(unit * grad_k, 1)[:, None]) * inverse_norm
    else:
        grad_k = _so_far(PartialK, at, inside, is_first) + grad_k * scale
        _leave(GradK, PartialK, at, inside, is_last, grad_k)
        grad_q = tl.zeros(k.shape, tl.float32)

    # The tile's tokens as queries, against the keys that they see.
    q, delta = tl.load(Q + at, inside, 0), tl.load(Delta + tokens)[:, None]
    low, high = _reach(first, start, end, is_real, before, after, TILE)
    for place in range(low, high, TILE):
        theirs, others, there, present = _tokens(
            Order, head, place, end, length, n_heads, DIM, WIDTH, TILE
        )
        their_k, _ = _keys(tl.load(K + there, present, 0), UNIT)
        seen = _visible(own[:, None], theirs[None, :], end, before, after, SELF)
        seen &= documents[:, None] == document_of(Starts, batch, others, length)[None, :]
        grad_weights = product(grad, tl.trans(tl.load(V + there, present, 0)))
        if Keys is not None:
            kept = _kept(Keys, head, length, tokens[:, None], others[None, :], threshold)
            grad_weights = tl.where(kept, grad_weights * keep_scale, 0.0)
        weights = tl.exp(product(q, tl.trans(their_k)) * scale - logsumexp)
        grad_q += product(tl.where(seen, weights * (grad_weights - delta), 0.0), their_k)
    grad_q = _so_far(PartialQ, at, inside, is_first) + grad_q * scale
    _leave(GradQ, PartialQ, at, inside, is_last, grad_q)


@triton.jit
def _tile(Edges, n_buckets, length, TILE: tl.constexpr):
    """This program's head; in the sorted order, its first place and its bucket's start and end;
    and whether that is a real bucket, which the two outermost are not.

    Bucket b has the tiles from number `start // TILE + b` on, which are always enough.
    """
    head, number = head_and_block(length // TILE + n_buckets)
    Edges += head * (n_buckets + 1)
    bucket, beyond = number * 0, n_buckets
    while beyond - bucket > 1:
        middle = (bucket + beyond) // 2
        has_begun = tl.load(Edges + middle) // TILE + middle <= number
        bucket, beyond = tl.where(has_begun, middle, bucket), tl.where(has_begun, beyond, middle)
    start = tl.load(Edges + bucket, bucket > 0, 0)
    end = tl.load(Edges + bucket + 1, beyond < n_buckets, length)
    number -= start // TILE + bucket
    first = tl.where(number < 0, end, start + number * TILE)
    return head, first, start, end, (bucket > 0) & (beyond < n_buckets)


@triton.jit
def _reach(first, start, end, is_real, back, ahead, TILE: tl.constexpr):
    """The places of the tiles that have a token within reach of this one."""
    low = tl.maximum(start, first - tl.cdiv(back, TILE) * TILE)
    return low, tl.where(is_real, tl.minimum(end, first + TILE + ahead), low)


@triton.jit
def _tokens(
    Order, head, first, end, length, n_heads,
    DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A tile's places in the sorted order, its tokens, and their rows' offsets and mask."""
    places = first + tl.arange(0, TILE)
    tokens = tl.load(Order + places, places < end, 0).to(tl.int32)
    at, inside = locate(head, tokens, places < end, length, n_heads, DIM, WIDTH)
    return places, tokens, at, inside


@triton.jit
def _so_far(Partial, at, inside, is_first):
    if Partial is None:
        values = tl.zeros(at.shape, tl.float32)
    else:
        values = tl.load(Partial + at, inside & (is_first == 0), 0)
    return values


@triton.jit
def _leave(Result, Partial, at, inside, is_last, values):
    tl.store(Result + at, values, inside & (is_last != 0))
    if Partial is not None:
        tl.store(Partial + at, values, inside & (is_last == 0))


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
