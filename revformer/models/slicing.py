"""Train on a sequence slice by slice, with the whole sequence's gradients.

All that a causal FAVOR+ or local layer needs of earlier slices is a small carry. So, as in SLiM
(Likhosherstov et al. 2021), the forward pass keeps no graph, and the backward pass takes the slices
from last to first, handing the carries' gradients on. SLiM subtracts to get the earlier carries
back, which loses precision and cannot undo a window; here they come from a few snapshots.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from revformer.errors import ConfigError, ReplayError
from revformer.models.slice_reader import Carries, one_slice, without_gaps
from revformer.models.token_model import checked_targets, reduce
from revformer.reversible.auxiliary import count_auxiliary_losses
from revformer.reversible.guards import check
from revformer.reversible.replay.recording import RandomState, Recording
from revformer.reversible.snapshots import Snapshots
from revformer.torch_private import (
    graph_leaves,
    is_replica,
    is_sharded,
    never_compiled,
    own_parameters,
    tree_leaves,
    tree_map,
)

SNAPSHOTS = 16


@never_compiled
def sliced_loss(
    model: Any,
    tokens: Tensor,
    mask: Tensor | None,
    targets: Tensor,
    reduction: str,
    documents: Tensor | None,
) -> Tensor:
    model.stack._check_sliceable()
    targets = checked_targets(targets, tokens.shape, mask, reduction)
    if is_replica(model) or any(map(is_sharded, model.parameters())):
        raise ConfigError("slice_len does not work under FSDP or DataParallel; use DDP.")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    n_auxiliary = count_auxiliary_losses()

    def each_loss(tokens: Tensor, targets: Tensor) -> Tensor:
        return _SlicedLoss.apply(_Slices(model, tokens.clone(), targets.clone()), *trained)

    losses = without_gaps(each_loss, [tokens, targets], mask, documents, model.config.slice_len)
    if losses.requires_grad and count_auxiliary_losses() > n_auxiliary:
        raise ConfigError("In slices, auxiliary losses get no gradient; set slice_len to None.")
    return losses if reduction == "none" else reduce(losses.sum(), targets, reduction)


class _Slices(nn.Module):
    """A module, so that its call can be recorded."""

    def __init__(self, model: Any, tokens: Tensor, targets: Tensor) -> None:
        super().__init__()
        self.model, self.device = model, tokens.device
        self.size = size = model.config.slice_len
        self.tokens, self.targets = tokens.split(size, 1), targets.split(size, 1)

    def forward(self, index: int, before: Carries) -> tuple[Tensor, Carries]:
        """The loss of each of a slice's tokens."""
        model = self.model
        hidden, after = one_slice(model, self.tokens[index], index * self.size, before)
        return model.score(model.head, hidden, None, self.targets[index], "none"), after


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
    def forward(ctx: Any, slices: _Slices, *parameters: Tensor) -> Tensor:
        losses, last = [], len(slices.tokens) - 1

        def step(index: int, border: _Border) -> _Border:
            loss, border = _cross(slices, index, border)
            losses.append(loss)
            return border

        with Recording.first_run(slices, [slices.device]) as ctx.recording:
            first = _Border([{} for _ in slices.model.stack.layers], RandomState([slices.device]))
            ctx.snapshots = Snapshots(first, SNAPSHOTS if any(ctx.needs_input_grad) else 0)
            step(last, ctx.snapshots.seek(last, step))
        ctx.slices, ctx.identities = slices, [*map(id, parameters)]
        is_half = any(parameter.element_size() < 4 for parameter in slices.parameters())
        ctx.is_coarse = is_half or torch.is_autocast_enabled(slices.device.type)
        ctx.save_for_backward(torch.stack([loss.sum() for loss in losses]), *parameters)
        return torch.cat(losses, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ConfigError("A loss in slices has no second derivative; set slice_len to None.")
        slices, (losses, *parameters) = ctx.slices, ctx.saved_tensors
        weights = [_leaf(parameter) for parameter in parameters]  # these set off no hooks
        stand_ins = dict(zip(ctx.identities, weights, strict=True))
        totals: list[Tensor | None] = [None] * len(weights)
        later: Carries = [{} for _ in slices.model.stack.layers]
        repeated, grads = torch.empty_like(losses), grad.split(slices.size, 1)
        for index in reversed(range(len(losses))):
            with ctx.recording.second_run(alone=False), _substituted(slices, stand_ins):
                border = ctx.snapshots.seek(index, lambda i, at: _cross(slices, i, at)[1])
                border.random.restore()
                before = tree_map(_leaf, border.carries)
                loss, after = slices(index, before)
            if index == len(losses) - 1:
                _refuse_other_leaves(loss, [*weights, *tree_leaves(before)])
            repeated[index] = loss.detach().sum()
            later = _backward(loss, grads[index], before, after, later)
            totals = [*map(_collect, totals, weights)]
        # Not to the bit: with gradients on, PyTorch may pick kernels that round otherwise.
        tolerance = 2e-3 if ctx.is_coarse else 1e-5
        is_same = repeated.isclose(losses, tolerance, tolerance, equal_nan=True)
        check(~is_same, _another_loss, slices.model.stack.layers._watch)
        return None, *totals


def _another_loss(_: list[bool]) -> ReplayError:
    return ReplayError(
        "A slice gave another loss in the backward pass, so its gradients are wrong. Draw "
        "random numbers from torch's default generator, and keep hooks until backward."
    )


def _backward(
    loss: Tensor, grad: Tensor, before: Carries, after: Carries, later: Carries
) -> Carries:
    """Go back through one slice, from the gradients of `after` to those of `before`."""
    outputs, seeds = [loss], [grad]
    for tensors, gradients in zip(after, later, strict=True):
        names = [name for name in gradients if tensors[name].requires_grad]
        outputs += [tensors[name] for name in names]
        seeds += [gradients[name] for name in names]
    torch.autograd.backward(outputs, seeds)
    return [{n: x.grad for n, x in tensors.items() if x.grad is not None} for tensors in before]


def _collect(total: Tensor | None, weight: Tensor) -> Tensor | None:
    """Add in fp32 at least: in bf16, the shares of hundreds of slices would be rounded away."""
    share, weight.grad = weight.grad, None
    if share is None or total is None:
        return total if share is None else share.to(torch.promote_types(share.dtype, torch.float32))
    return total.add_(share)


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


@contextmanager
def _substituted(model: nn.Module, stand_ins: dict[int, Tensor]) -> Iterator[None]:
    """Replace parameters by identity. `functional_call` fails to restore those of tied modules."""
    with ExitStack() as undo:
        for module in model.modules():
            places = own_parameters(module)
            undo.callback(places.update, dict(places))
            places.update({name: stand_ins.get(id(p), p) for name, p in places.items()})
        yield


def _refuse_other_leaves(loss: Tensor, known: list[Tensor]) -> None:
    identities = set(map(id, known))
    for leaf in graph_leaves(loss):
        if id(leaf) not in identities:
            raise ConfigError(
                f"A trainable tensor of shape {tuple(leaf.shape)} takes part in the loss, but in "
                "slices only the model's parameters get gradients; register it as one."
            )
