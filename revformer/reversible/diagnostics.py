"""Checks that users can run on their own models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from revformer.errors import InputError
from revformer.reversible.auxiliary import auxiliary_losses
from revformer.reversible.guards import MemoryMode
from revformer.reversible.layers import rewound_layers
from revformer.reversible.replay.recording import Recording
from revformer.reversible.replay.saved import store_all
from revformer.reversible.replay.undo import undoing
from revformer.torch_private import graph_leaves


def unused_parameters(model: nn.Module, loss: Any) -> list[str]:
    """Name the trainable parameters on which a loss does not depend, for which DDP would wait.

    It walks the autograd graph and computes nothing, so you can call it before `backward`.

    Args:
        model: The module whose parameters are looked for.
        loss: A tensor, or tuples, lists and dicts of them.

    Examples:
        >>> model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2, bias=False)})
        >>> revformer.unused_parameters(model, model["a"](torch.ones(2)).sum())
        ['b.weight']
    """
    used = {id(leaf) for leaf in graph_leaves(loss)}
    return [n for n, p in model.named_parameters() if p.requires_grad and id(p) not in used]


@dataclass(frozen=True)
class Verification:
    """True if every gradient was equal bit for bit."""

    errors: dict[str, float]  # for each parameter, |reversible - stored| / |stored|

    @property
    def max_error(self) -> float:
        return max(self.errors.values())

    def __bool__(self) -> bool:
        return self.max_error == 0

    def __str__(self) -> str:
        if self:
            return f"All {len(self.errors)} gradients equal the stored ones, bit for bit."
        count = sum(error > 0 for error in self.errors.values())
        worst = max(self.errors, key=self.errors.__getitem__)
        return (
            f"{count} of {len(self.errors)} gradients differ from those with stored activations; "
            f"the most is {self.max_error:.3g} (relative), in {worst}."
        )


def verify(model: nn.Module, loss_fn: Callable[[Any], Tensor]) -> Verification:
    """Compare a model's gradients in reversible mode with those from stored activations.

    Both runs see the same random numbers. Modes, buffers, `.grad` and the RNG state are left as
    they were. Call it on the bare model, before DDP or FSDP wraps it.

    Args:
        model: A module with a `ReversibleSequence`, an `Invertible` or rewound layers.
        loss_fn: Takes the model, calls it, and returns a scalar loss.

    Returns:
        A result that is true if all gradients are equal. Its `errors` has their relative errors.

    Examples:
        >>> block = revformer.ReversibleBlock(nn.Linear(8, 8), nn.Dropout(0.1))
        >>> stack, x = revformer.ReversibleSequence([block] * 3), torch.randn(2, 5, 8)
        >>> print(revformer.verify(stack, lambda model: model(x).square().mean()))
        All 2 gradients equal the stored ones, bit for bit.
    """
    modes = {module: module.memory for module in model.modules() if isinstance(module, MemoryMode)}
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not (parameters and (modes or rewound_layers(model))):
        raise InputError(
            "There is nothing to verify: the model needs trainable parameters, and a "
            "ReversibleSequence, an Invertible or rewound layers."
        )
    recording = Recording(model, {parameter.device for parameter in parameters.values()})

    @undoing
    def gradients(memory: str) -> tuple[Tensor, ...]:
        recording.restore(is_replay=False)
        if memory == "store":
            store_all()
        for module in modes:
            module.memory = memory  # undone at the end, with all other plain attributes
        with auxiliary_losses() as extra:
            loss = loss_fn(model)
        return torch.autograd.grad(
            loss + sum(extra), [*parameters.values()], materialize_grads=True
        )

    pairs = zip(parameters, gradients("reversible"), gradients("store"), strict=True)
    return Verification({name: relative_error(got, want) for name, got, want in pairs})


def relative_error(got: Tensor, want: Tensor) -> float:
    """0 only for equal tensors, and inf where they hold NaN."""
    if torch.equal(got, want):
        return 0.0
    error = (got.double() - want.double()).norm() / want.double().norm()
    return float(error.nan_to_num(nan=torch.inf, posinf=torch.inf))
