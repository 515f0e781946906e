"""Several torch optimizers that a run steps together."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from inspect import Parameter, signature
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from revformer.errors import ConfigError, InputTypeError

MakeOptimizers = Callable[[Any], Optimizer | Sequence[Optimizer]]


class Optimizers:
    """The learning rate that a parameter group is built with is the peak of its schedule.

    A group with `scheduled=False` keeps a constant learning rate.
    """

    def __init__(self, model: nn.Module, make: MakeOptimizers) -> None:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ConfigError("The model has no parameter that requires a gradient; unfreeze some.")
        made: Any = make(model)
        self._all = list(made) if isinstance(made, list | tuple) else [made]
        for optimizer in self._all or [None]:
            _check_optimizer(optimizer)
        stepped = [id(p) for group in self.groups for p in group["params"]]
        if len(distinct := set(stepped)) < len(stepped):
            raise ConfigError("A parameter is in two optimizers or groups; give each to only one.")
        self.parameters = [p for p in model.parameters() if id(p) in distinct]
        if len(self.parameters) < len(stepped):
            raise ConfigError(
                "An optimizer holds a tensor that is no parameter of the model, so it would be "
                "neither saved nor shared among ranks. Take them from the model that is passed in."
            )
        self.as_built = [deepcopy(g | {"params": None}) for g in self.groups]

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self._all)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._all for group in optimizer.param_groups]

    def schedule(self, share: float) -> float:
        """Set every group's learning rate to this fraction of its peak, and return the first."""
        lrs = []
        for group, built in zip(self.groups, self.as_built, strict=True):
            if (peak := built.get("lr")) is not None:  # some optimizers find their own
                lrs.append(lr := float(peak) * (share if built.get("scheduled", True) else 1))
                group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr
        return lrs[0] if lrs else 0.0


def _check_optimizer(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise InputTypeError(f"Expected a torch optimizer or a list of them; got a {name}.")
    closure = signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is Parameter.empty:
        raise ConfigError(f"{name} needs a closure, but a step takes one gradient; use another.")
