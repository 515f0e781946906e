"""Band attention as batched matrix products on tiles, for any device and dtype."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.kernels.band.spec import BandInputs, dropout_scale, one_bucket, unit_keys
from revformer.kernels.operators import needs_plain, plain_gradients
from revformer.torch_private import is_traced, never_compiled


def attend(inputs: BandInputs) -> Tensor:
    q, band = inputs.q, inputs.band
    if inputs.buckets is None:
        inputs = inputs._replace(buckets=one_bucket(q))
    if is_traced():
        return _merged(inputs)[0].to(inputs.v.dtype)
    band = band._replace(before=min(band.before, q.shape[2]), after=min(band.after, q.shape[2]))
    return _round_by_round(*inputs._replace(band=band))


@never_compiled
def _round_by_round(*inputs: Any) -> Tensor:
    return _RoundByRound.apply(*inputs)


class _RoundByRound(torch.autograd.Function):
    """Saves only the merged output and logsumexp, so memory does not grow with the rounds."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs = BandInputs(*arguments)
        with torch.autocast(inputs.q.device.type, enabled=False):
            out, logsumexp = _merged(inputs)
        ctx.save_for_backward(out := out.to(inputs.v.dtype), logsumexp, *inputs[:-1])
        ctx.band = inputs.band
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, logsumexp, *tensors = ctx.saved_tensors
        inputs = BandInputs._make([*tensors, ctx.band])

        def whole(q: Tensor, k: Tensor | None, v: Tensor) -> Tensor:
            return _merged(inputs._replace(q=q, k=k, v=v))[0].to(v.dtype)

        if needs_plain(grad):
            grads = plain_gradients(whole, inputs[:3], grad)
        else:
            with torch.autocast(grad.device.type, enabled=False):
                grads = _gradients(inputs, out, logsumexp, grad)
        return grads[0], None if inputs.k is None else grads[1], grads[-1], *[None] * 4


def _merged(inputs: BandInputs) -> tuple[Tensor, Tensor]:
    """The output of all rounds and its logsumexp, which is -inf where a query saw no key."""
    v, buckets = inputs.v, inputs.buckets
    assert buckets is not None
    rounds = buckets.unbind(2)
    out, logsumexp = _one_round(inputs, rounds[0])
    for round_buckets in rounds[1:]:
        more, more_logsumexp = _one_round(inputs, round_buckets)
        shift = _finite(torch.maximum(logsumexp, more_logsumexp).detach())
        old, new = (logsumexp - shift).exp(), (more_logsumexp - shift).exp()
        total, logsumexp = _log_total(old + new, shift)
        out = out * (old / total) + more * (new / total)
    return torch.where(_alone(logsumexp, buckets), v, out), logsumexp


def _gradients(inputs: BandInputs, out: Tensor, logsumexp: Tensor, grad: Tensor) -> list[Tensor]:
    """Differentiate one round at a time, given its share of the merged softmax."""
    q, k, v, buckets = inputs[:4]
    assert buckets is not None
    grad = grad.to(logsumexp.dtype)
    leaves = [x.detach().requires_grad_() for x in (q, k, v) if x is not None]
    inputs = inputs._replace(q=leaves[0], k=None if k is None else leaves[1], v=leaves[-1])
    totals = [torch.zeros_like(x, dtype=grad.dtype) for x in leaves[:-1]]
    totals.append(grad * _alone(logsumexp, buckets))
    for round_buckets in buckets.unbind(2):
        with torch.enable_grad():
            part, part_logsumexp = _one_round(inputs, round_buckets)
        grad_part = grad * (part_logsumexp - _finite(logsumexp)).exp()
        grad_logsumexp = (grad_part * (part - out)).sum(-1, keepdim=True)
        grads = torch.autograd.grad((part, part_logsumexp), leaves, (grad_part, grad_logsumexp))
        for total, addend in zip(totals, grads, strict=True):
            total += addend
    return totals


def _one_round(inputs: BandInputs, buckets: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, _, keys, starts, band = inputs
    tile = min(max(8, (band.before + band.after + 2) // 3), 128)
    back, ahead = math.ceil(band.before / tile) * tile, math.ceil(band.after / tile) * tile
    span = back + tile + ahead
    token_of_slot, slot_of_token, group = _lay_out(buckets.flatten(0, 1), band.n_buckets, tile)
    empty = group < 0

    def rows(x: Tensor) -> Tensor:  # [batch, heads, length, d] -> [slots, d]
        return x.flatten(0, 2)[token_of_slot].masked_fill(empty[:, None], 0)

    def windows(slots: Tensor, fill: int = 0) -> Tensor:  # [slots, d] -> [tiles, d, span]
        return F.pad(slots, (0, 0, back, ahead), value=fill).unfold(0, span, tile)

    def tiles(slots: Tensor) -> Tensor:  # [slots, d] -> [tiles, tile, d]
        return slots.unflatten(0, (-1, tile))

    places = torch.arange(span, device=q.device)
    distance = back + places[:tile, None] - places
    in_band = (distance <= band.before) & (distance >= -band.after)
    if not band.include_self:
        in_band &= distance != 0
    visible = in_band & (tiles(group[:, None]) == windows(group[:, None], fill=-1))
    visible &= ~tiles(empty[:, None])
    if starts is not None:
        documents = rows(starts[:, None, :, None].expand(*q.shape[:3], 1))
        visible &= tiles(documents) == windows(documents)

    wide = torch.promote_types(q.dtype, torch.float32)
    products = tiles(rows(q * band.scale)) @ windows(rows(unit_keys(q) if k is None else k))
    logits = products.to(wide).masked_fill(~visible, -math.inf)
    shift = _finite(logits.detach().amax(-1, keepdim=True))
    weights = (logits - shift).exp()
    total, logsumexp = _log_total(weights.sum(-1, keepdim=True), shift)
    weights = weights / total
    if keys is not None:
        query_keys, key_keys = (rows(side[..., None]) for side in keys.unbind(2))
        weights = weights * dropout_scale(tiles(query_keys), windows(key_keys), band)
    out = weights.to(v.dtype) @ windows(rows(v)).mT
    return (
        out.flatten(0, 1)[slot_of_token].view(v.shape).to(wide),
        logsumexp.flatten()[slot_of_token].view(*v.shape[:3], 1),
    )


def _lay_out(buckets: Tensor, n_buckets: int, tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort [rows, length] tokens into slots, with each bucket starting on a new tile.

    A token's place in its tile then depends on earlier tokens alone, so later ones cannot even
    change the rounding of its sums. Returns each slot's token, each token's slot, and each slot's
    group: one number for each row and bucket, -1 where the slot is empty or holds padding.
    """
    n_rows, length = buckets.shape
    n_tiles = length // tile + n_buckets + 1
    n_slots = (n_tiles if is_traced() else min(length, n_tiles)) * tile
    row = torch.arange(n_rows, device=buckets.device)[:, None]
    places, numbers = torch.arange(length, device=buckets.device), buckets.long().clamp(min=-1) + 1
    # ONNX has neither a stable sort nor a search, so ties are broken and the buckets counted.
    order = (numbers * length + places).argsort()
    counts = numbers.new_zeros(n_rows, n_buckets + 1).scatter_add(
        1, numbers, torch.ones_like(order)
    )
    ordered = numbers.gather(1, order) - 1
    rank = places - (counts.cumsum(1) - counts).gather(1, ordered + 1)
    slot = ((rank % tile == 0).cumsum(1) - 1) * tile + rank % tile
    unfilled = ordered.new_full((n_rows, n_slots), -1)
    token_of_slot = unfilled.scatter(1, slot, order + row * length).clamp(min=0)
    group = unfilled.scatter(1, slot, torch.where(ordered < 0, -1, ordered + row * n_buckets))
    slot_of_token = torch.zeros_like(slot).scatter(1, order, slot + row * n_slots)
    return token_of_slot.flatten(), slot_of_token.flatten(), group.flatten()


def _finite(shift: Tensor) -> Tensor:
    return shift.masked_fill(shift == -math.inf, 0)


def _log_total(total: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """A divisor that is never zero, and `log(total) + shift` with finite gradients."""
    none = total == 0
    divisor = total + none
    return divisor, (divisor.log() + shift).masked_fill(none, -math.inf)


def _alone(logsumexp: Tensor, buckets: Tensor) -> Tensor:
    return (logsumexp == -math.inf) & (buckets[:, :, 0, :, None] >= 0)
