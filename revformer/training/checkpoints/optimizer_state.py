"""The state of any optimizers as tensors and JSON, since a checkpoint holds no pickle."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from revformer.errors import CheckpointError
from revformer.torch_private import tree_map
from revformer.training.checkpoints.format import OPTIMIZER, Checkpoint
from revformer.training.checkpoints.shards import StoredTensor, shard_like
from revformer.training.checkpoints.tensors import model_tensors
from revformer.training.optim.optimizers import Optimizers

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}


def optimizer_state(model: nn.Module, optimizers: Optimizers) -> tuple[dict[str, Tensor], dict]:
    """The tensors, mostly named `PARAMETER/KEY`, and all the rest."""
    tensors: dict[str, Tensor] = {}
    names = {id(tensor): name for name, tensor in model_tensors(model).items()}
    rest: dict[str, Any] = {
        "kinds": [*map(_kind, optimizers)],
        "state": {},
        "groups": [],
        "own": [],
    }
    as_built = iter(optimizers.as_built)
    for optimizer in optimizers:
        whole, parameters = dict(optimizer.state_dict()), _parameters(optimizer)
        states, groups = dict(whole.pop("state")), whole.pop("param_groups")
        for index, parameter in enumerate(parameters):
            name = names[id(parameter)]
            for key, value in states.pop(index, {}).items():
                if isinstance(value, Tensor):
                    tensors[f"{name}/{key}"] = value
                else:
                    rest["state"].setdefault(name, {})[key] = _encode(value, tensors)
        # What an optimizer has written into its groups is state. The rest is the user's to change.
        for group, built in zip(groups, as_built, strict=False):
            written = {k: v for k, v in group.items() if _is_written(k, v, built)}
            rest["groups"].append(_encode(written, tensors))
        rest["own"].append(_encode(whole | {"state": states}, tensors))
    return tensors, rest


def require_storable(model: nn.Module, optimizers: Optimizers) -> None:
    """Refuse a state from which a run could not be resumed."""
    rest = optimizer_state(model, optimizers)[1]
    states = [value for values in rest["state"].values() for value in values.values()]
    pending = [*states, *rest["groups"], *rest["own"]]
    for value in pending:
        if isinstance(value, dict):
            ((kind, content),) = value.items()
            if kind == "unknown":
                raise _unstorable(content)
            pending += content if kind in _COLLECTIONS else []


def _unstorable(kind: str) -> CheckpointError:
    return CheckpointError(
        f"The optimizer's state holds a {kind}, which a checkpoint cannot store, so the run could "
        "not be resumed. Keep that state in tensors, numbers, strings, lists and dicts."
    )


def load_optimizers(model: nn.Module, optimizers: Optimizers, checkpoint: Checkpoint) -> None:
    tensors, rest = checkpoint.tensors(OPTIMIZER), checkpoint.optimizer
    kinds, n_groups = [*map(_kind, optimizers)], len(optimizers.groups)
    if (rest["kinds"], len(rest["groups"])) != (kinds, n_groups):
        raise CheckpointError(
            f"{checkpoint.path} belongs to a run with {' and '.join(rest['kinds'])} in "
            f"{len(rest['groups'])} groups, not {' and '.join(kinds)} in {n_groups}; use the same "
            "optimizers, or start a new run from its weights."
        )
    saved = {name: dict(values) for name, values in rest["state"].items()}
    for label in tensors:
        name, _, key = label.rpartition("/")
        saved.setdefault(name, {})[key] = {"tensor": label}
    names = {id(tensor): name for name, tensor in model_tensors(model).items()}
    written = iter(rest["groups"])
    for number, optimizer in enumerate(optimizers):
        whole = _decode(rest["own"][number], tensors)
        for index, parameter in enumerate(_parameters(optimizer)):
            if values := saved.get(names[id(parameter)]):
                whole["state"][index] = {
                    key: _decode(value, tensors, parameter) for key, value in values.items()
                }
        groups = optimizer.state_dict()["param_groups"]
        whole["param_groups"] = [g | _decode(next(written), tensors) for g in groups]
        optimizer.load_state_dict(whole)
        for index, parameter in enumerate(_parameters(optimizer)):
            for key, value in whole["state"].get(index, {}).items():
                if key in (state := optimizer.state[parameter]):  # it may store under other keys
                    state[key] = tree_map(_uncast, state[key], value)


def _uncast(loaded: Any, saved: Any) -> Any:
    """Undo `load_state_dict`, which casts state to its parameter's dtype and splits up strings."""
    if not isinstance(saved, Tensor):
        return saved
    return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _kind(optimizer: Optimizer) -> str:
    """A subclass of one of torch's optimizers counts as that."""
    known = [c for c in type(optimizer).__mro__ if c.__module__.startswith("torch.optim")]
    return (type(optimizer) if known[0] is Optimizer else known[0]).__name__


def _is_written(key: str, value: Any, built: dict[str, Any]) -> bool:
    if key in ("params", "lr"):
        return False
    return key not in built or isinstance(value, Tensor) or repr(value) != repr(built[key])


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[label := f"/{len(tensors)}"] = value
        return {"tensor": label}
    if isinstance(value, dict):
        return {"dict": [_encode(pair, tensors) for pair in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_encode(item, tensors) for item in value]}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    return {"unknown": type(value).__name__}


def _decode(value: Any, tensors: dict[str, StoredTensor], parameter: Tensor | None = None) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return shard_like(parameter, tensors[content])
    if kind not in _COLLECTIONS:
        raise _unstorable(content)
    return _COLLECTIONS[kind](_decode(item, tensors, parameter) for item in content)
