"""Train on a sequence slice by slice, with the whole sequence's gradients.

All that a causal FAVOR+ or local layer needs of earlier slices is a small carry. So, as in SLiM
(Likhosherstov et al. 2021), the forward pass keeps no graph, and the backward pass takes the slices
from last to first, handing the carries' gradients on. SLiM subtracts to get the earlier carries
back, which loses precision and cannot undo a window; here they come from a few snapshots.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from revformer.attention.padding import Packing
from revformer.compiling import never_compiled
from revformer.errors import ConfigError, ReplayError
from revformer.models.caches import Carry
from revformer.models.snapshots import Snapshots
from revformer.models.token_model import IGNORED, checked_targets, reduce
from revformer.reversible.heap import release_holes_now
from revformer.reversible.internals import is_sharded
from revformer.reversible.replay import RandomState, Recording

SNAPSHOTS = 16

Carries = list[dict[str, Tensor]]  # for each layer


@never_compiled
def sliced_loss(
    model: Any, tokens: Tensor, mask: Tensor | None, targets: Tensor, reduction: str
) -> Tensor:
    if tokens.dim() != 2:
        model.embed(tokens)  # raises
    targets = checked_targets(targets, tokens.shape, mask, reduction)
    if mask is not None:  # at the end, where causality hides it
        packing = Packing(mask)
        tokens = packing.pack(tokens)
        targets = packing.pack(targets).masked_fill(~packing.mask, IGNORED)
    parameters = dict(model.named_parameters(prefix="model"))
    if any(map(is_sharded, parameters.values())):
        raise ConfigError("slice_len needs whole weights on each rank; use DDP rather than FSDP.")
    trained = {name: p for name, p in parameters.items() if p.requires_grad}
    slices = _Slices(model, tokens.clone(), targets.clone())
    return reduce(_SlicedLoss.apply(slices, list(trained), *trained.values()), targets, reduction)


class _Slices(nn.Module):
    """A module, so that its call can be recorded, and made with other tensors as the weights."""

    def __init__(self, model: Any, tokens: Tensor, targets: Tensor) -> None:
        super().__init__()
        self.model, self.device = model, tokens.device
        self.size = size = model.config.slice_len
        self.tokens, self.targets = tokens.split(size, 1), targets.split(size, 1)

    def forward(self, index: int, before: Carries) -> tuple[Tensor, Carries]:
        model = self.model
        release_holes_now(self.device, 4 * self.tokens[index].numel() * model.config.dim)
        carries = [Carry(index * self.size, tensors, {}) for tensors in before]
        hidden = model.stack(model.embed(self.tokens[index]), None, carries)
        loss = model.score(model.head, hidden, None, self.targets[index], "sum")
        return loss, [carry.after for carry in carries]


class _Border(NamedTuple):
    carries: Carries
    random: RandomState


def _cross(slices: _Slices, index: int, border: _Border) -> tuple[Tensor, _Border]:
    border.random.restore()
    with torch.no_grad():
        loss, carries = slices(index, border.carries)
    return loss, _Border(carries, RandomState([slices.device]))


class _SlicedLoss(torch.autograd.Function):
    """One node with the parameters as its inputs, so DDP hears of each gradient once."""

    @staticmethod
    def forward(ctx: Any, slices: _Slices, names: list[str], *parameters: Tensor) -> Tensor:
        losses, last = [], len(slices.tokens) - 1

        def step(index: int, border: _Border) -> _Border:
            loss, border = _cross(slices, index, border)
            losses.append(loss)
            return border

        with Recording.first_run(slices, [slices.device]) as ctx.recording:
            first = _Border([{} for _ in slices.model.stack.layers], RandomState([slices.device]))
            ctx.snapshots = Snapshots(first, SNAPSHOTS if any(ctx.needs_input_grad) else 0)
            step(last, ctx.snapshots.seek(last, step))
        ctx.slices, ctx.names = slices, names
        ctx.save_for_backward(torch.stack(losses), *parameters)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ConfigError("A loss in slices has no second derivative; set slice_len to None.")
        slices, (losses, *parameters) = ctx.slices, ctx.saved_tensors
        # Stand-ins, whose gradients set off no hooks.
        weights = [parameter.detach().requires_grad_() for parameter in parameters]
        named = dict(zip(ctx.names, weights, strict=True))
        later: Carries = [{} for _ in slices.model.stack.layers]
        repeated = torch.empty_like(losses)
        for index in reversed(range(len(losses))):
            with ctx.recording.restored(), torch.enable_grad():
                border = ctx.snapshots.seek(index, lambda i, at: _cross(slices, i, at)[1])
                border.random.restore()
                before = [
                    {n: x.detach().requires_grad_() for n, x in c.items()} for c in border.carries
                ]
                loss, after = functional_call(slices, named, (index, before))
            repeated[index] = loss.detach()
            pairs = [(loss, grad)] + [
                (tensors[name], gradient)
                for tensors, gradients in zip(after, later, strict=True)
                for name, gradient in gradients.items()
                if tensors[name].requires_grad
            ]
            leaves = [*weights, *(x for tensors in before for x in tensors.values())]
            outputs, seeds = zip(*pairs, strict=True)
            torch.autograd.backward(outputs, seeds, inputs=leaves)
            later = [{n: x.grad for n, x in c.items() if x.grad is not None} for c in before]
        # Not to the bit: with gradients on, PyTorch may pick kernels that round otherwise.
        if not torch.allclose(repeated, losses, rtol=1e-2, atol=1e-3, equal_nan=True):
            raise ReplayError(
                "A slice gave another loss in the backward pass, so its gradients are wrong. "
                "Draw random numbers from torch's default generator, or set slice_len to None."
            )
        return None, None, *(weight.grad for weight in weights)
