"""The cross-entropy of a linear layer's logits, which exist only a tile at a time.

A tile is some positions by some of the vocabulary. For a position with hidden state h and target t,

    z = W h + b      total = log(sum(exp(z)))      p = exp(z - total)      loss = total - z_t
    dloss/dh = sum(p_v W_v) - sum(p_v) W_t,  over all v but t

With each tile `total` rises, and the sum so far is scaled down, as in flash attention. So no
product is computed twice. The target stays out of the tiles, or 1 - p_t would be lost to rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.kernels.dispatch import Backends
from revformer.kernels.head import plain
from revformer.kernels.layout import result_dtype
from revformer.kernels.linear import product, product_gradients
from revformer.kernels.operators import needs_plain, operator, plain_gradients
from revformer.torch_private import graph_is_retained, never_compiled

# In logits. Smaller tiles are slower than whole logits.
TILE = {"cpu": 1 << 22, "other": 1 << 25}
# With fewer rows, reading the weights takes about as long as multiplying by them. By the item size.
_LEAST_ROWS = {2: 512, 4: 256, 8: 256}
_FEWEST_TILES = 4  # of a block. What a tile's products need is held beside the block
# Under a frozen head, fp16 holds probabilities times this, so that small ones are not lost.
_HALF_SCALE = 2.0**10

_backends = Backends(__name__)

Change = Callable[[Tensor], Tensor]


@never_compiled
def head_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    shares: Tensor,
    is_summed: bool,
    change: Change | None = None,
    most_rows: int | None = None,
) -> Tensor:
    """The loss of each row of `hidden`, times its share, in at least fp32.

    Args:
        is_summed: Return only their sum. Then a trained weight's gradient is known up to a factor,
            and except in fp16 the backward pass need not compute the logits again.
        change: Is applied to each logit alone, such as a cap.
    """
    targets, shares = targets.contiguous(), shares.contiguous()
    head = _Head(weight, bias, result_dtype(hidden), change, most_rows or max(len(hidden), 1))
    return _Losses.apply(
        hidden, weight, bias, targets, shares, head, is_summed, torch.is_grad_enabled()
    )


@dataclass(frozen=True)
class _Head:
    weight: Any
    bias: Tensor | None
    dtype: torch.dtype  # of the products
    change: Change | None
    most_rows: int

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def whole(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(hidden.to(self.dtype), *self._part(slice(None)))
        logits = self.change(logits) if self.change else logits
        return F.cross_entropy(logits.to(self.wide), targets, reduction="none")

    def sweep(
        self, hidden: Tensor, targets: Tensor, shares: Tensor, needs: tuple[bool, ...]
    ) -> tuple[Tensor, list[Any]]:
        """The losses, and their sum's gradients for hidden, weight and bias, as `needs` says."""
        losses = hidden.new_empty(len(hidden), dtype=self.wide)
        grads: list[Any] = [
            x.new_zeros(x.shape, dtype=self.wide) if x is not None and is_needed else None
            for x, is_needed in zip((hidden, self.weight, self.bias), needs, strict=True)
        ]
        size, count = TILE["cpu" if hidden.is_cpu else "other"], len(self.weight)
        # The weights' gradient needs the final totals, so a trained head holds its rows' tiles.
        trains = any(needs[1:])
        least = (
            min(math.isqrt(size), _LEAST_ROWS[self.dtype.itemsize]) if trains else math.isqrt(size)
        )
        if trains and not hidden.is_cpu:
            # Each block of rows rewrites the weights' whole gradient, and a GPU is bound by such
            # traffic. So a block's logits get as much memory as that gradient has.
            least = max(least, self.weight.shape[1] * 4 // self.dtype.itemsize)
            size = max(size, least * math.ceil(count / _FEWEST_TILES))
        rows = min(self.most_rows, len(hidden), max(size // count, least)) or 1
        tiles = _cut(count, max(1, size // max(rows, least)))
        groups = [tiles] if trains else [[tile] for tile in tiles]
        with torch.autocast(hidden.device.type, enabled=False):
            for block in _cut(len(hidden), rows):
                own = None if grads[0] is None else grads[0][block], *grads[1:]
                given = hidden[block].to(self.dtype), targets[block], shares[block].to(self.wide)
                losses[block] = self._sweep_block(*given, groups, *own)
        return losses, grads

    def _sweep_block(
        self,
        h: Tensor,
        targets: Tensor,
        shares: Tensor,
        groups: list[list[slice]],
        grad_h: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
    ) -> Tensor:
        """Adds to the gradients. The tiles of a group exist at the same time."""
        trains = grad_weight is not None or grad_bias is not None
        has_slopes = trains or grad_h is not None
        w_t, b_t = self._part(targets)
        z_t = (h.to(self.wide) * w_t).sum(1) + (0 if b_t is None else b_t)
        z_t, slope_t = self._changed(z_t, has_slopes)
        total, others = z_t, torch.full_like(z_t, -math.inf)  # `others` is `total` without t
        for group in groups:
            held = []
            for tile in group:
                z, slope = self._changed(product(h, *self._part(tile)), has_slopes)
                others = others.logaddexp(_log_sums(z, targets, tile.start))
                held.append((tile, z, slope))
            before, total = total, others.logaddexp(z_t)
            if not has_slopes:
                continue
            pull = -(others - total).exp() * shares  # the gradient of z_t, once all tiles are in
            at_target = pull if trains else torch.zeros_like(pull)
            if grad_h is not None:
                grad_h *= (before - total).exp()[:, None]
            for tile, p, slope in held:
                _to_gradients(p, targets, tile.start, total, shares, at_target)
                p = (p if slope is None else p.mul_(slope)).to(self.dtype)
                needs = grad_h is not None, grad_weight is not None
                for_h, for_weight = product_gradients(p, h, self._part(tile)[0], *needs)
                if grad_h is not None:
                    grad_h += for_h
                if grad_weight is not None:
                    grad_weight[tile] += for_weight
                if grad_bias is not None:
                    grad_bias[tile] += p.sum(0)
        if grad_h is not None and not trains:
            grad_h.addcmul_((pull if slope_t is None else pull * slope_t)[:, None], w_t)
        # `total - z_t` would round a small loss away. Above the threshold, softplus is exactly x.
        return shares * F.softplus(others - z_t, threshold=40)

    def _part(self, tokens: slice | Tensor) -> tuple[Tensor, Tensor | None]:
        def part(x: Tensor) -> Tensor:  # `index_select` refuses a negative token too
            rows = x[tokens] if isinstance(tokens, slice) else x.index_select(0, tokens)
            return rows.to(self.dtype)

        return part(self.weight), None if self.bias is None else part(self.bias)

    def _changed(self, logits: Tensor, with_slopes: bool) -> tuple[Tensor, Tensor | None]:
        """The logits after `change`, and its derivative."""
        if not self.change:
            return logits, None
        logits = logits.to(self.wide)
        if not with_slopes:
            return self.change(logits).to(self.wide), None
        # The hooks hide this brief graph from any checkpointing around the model.
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            changed = self.change(logits.requires_grad_())
        (slopes,) = torch.autograd.grad(changed, logits, torch.ones_like(changed))
        return changed.detach().to(self.wide), slopes


@operator(lambda z, targets, start: z.new_empty(len(z), dtype=plain.wide(z)))
def _log_sums(z: Tensor, targets: Tensor, start: int) -> Tensor:
    return _form(z).log_sums(z, targets, start)


@operator(lambda *_: None, mutates=("z",))
def _to_gradients(
    z: Tensor, targets: Tensor, start: int, total: Tensor, shares: Tensor, at_target: Tensor
) -> None:
    _form(z).to_gradients(z, targets, start, total, shares, at_target)


def _form(z: Tensor) -> Any:
    is_read = z.is_contiguous() and not (z.is_cpu and z.dtype == torch.float16)
    return _backends.on(z.device) if is_read and _backends.take(z) else plain


def _cut(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shares: Tensor,
        head: _Head,
        is_summed: bool,
        has_gradients: bool,
    ) -> Tensor:
        needs = ctx.needs_input_grad[:3]
        # A trained weight's gradient must wait for a factor for each row and, in fp16, for the
        # loss scale. Without that, rare tokens would round to zero and common ones overflow.
        is_half = head.dtype == torch.float16
        ctx.is_early = has_gradients and ((is_summed and not is_half) or not any(needs[1:]))
        ctx.scale = _HALF_SCALE if is_half and ctx.is_early else 1
        scaled = shares * ctx.scale if ctx.scale != 1 else shares
        losses, grads = head.sweep(hidden, targets, scaled, needs if ctx.is_early else (False,) * 3)
        losses = losses / ctx.scale if ctx.scale != 1 else losses
        ctx.head, ctx.is_summed = replace(head, weight=None, bias=None), is_summed
        ctx.save_for_backward(hidden, weight, bias, targets, shares, *grads)
        return losses.sum() if is_summed else losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, shares, *grads = ctx.saved_tensors

        def whole(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            losses = shares * replace(ctx.head, weight=weight, bias=bias).whole(hidden, targets)
            return losses.sum() if ctx.is_summed else losses

        if needs_plain(grad):
            grads = plain_gradients(whole, (hidden, weight, bias), grad)
        elif ctx.is_early:
            scale = Tensor.mul if graph_is_retained() else Tensor.mul_
            factor = grad if ctx.is_summed else grad[:, None]
            factor = factor / ctx.scale if ctx.scale != 1 else factor
            grads = [None if x is None else scale(x, factor) for x in grads]
        else:
            head = replace(ctx.head, weight=weight, bias=bias)
            grads = head.sweep(
                hidden, targets, (shares * grad).contiguous(), ctx.needs_input_grad[:3]
            )[1]
        return *grads, *[None] * 5
