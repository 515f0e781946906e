"""A model and its optimizers as plain tensors under parameter names, whatever wraps them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from revformer.errors import CheckpointError
from revformer.torch_private import is_sharded, uncompiled_name


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. One that is tied stands once, under its first name."""
    unique = {id(t): (name, t) for name, t in reversed(model.state_dict(keep_vars=True).items())}
    return {uncompiled_name(name): tensor for name, tensor in reversed(unique.values())}


def optimizer_tensors(model: nn.Module, optimizers: Iterable[Optimizer]) -> dict[str, Tensor]:
    return {
        f"{name}/{key}": value
        for name, parameter in model_tensors(model).items()
        for optimizer in optimizers
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def gather(tensors: Mapping[str, Any], keep: bool) -> dict[str, Tensor]:
    """Whole tensors on the CPU. All ranks must call this; only those that `keep` get them."""
    gathered = {}
    for name, tensor in sorted(tensors.items()):
        whole = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
        if keep:
            gathered[name] = whole.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return gathered


def load_model(model: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    """Load into a model that is not sharded yet."""
    own = model_tensors(model)
    for name in sorted(own.keys() | tensors.keys()):
        saved, wanted = (tuple(t[name].shape) if name in t else "absent" for t in (tensors, own))
        if saved != wanted:
            raise CheckpointError(
                f"{source} does not fit this model: {name} is {saved} there and {wanted} here. "
                "Use the model settings that it was trained with."
            )
    names = {id(tensor): name for name, tensor in own.items()}
    state = model.state_dict(keep_vars=True)
    model.load_state_dict({key: tensors[names[id(tensor)]] for key, tensor in state.items()})


def load_optimizers(
    model: nn.Module, optimizers: Iterable[Optimizer], tensors: Mapping[str, Tensor]
) -> None:
    by_parameter: dict[str, dict[str, Tensor]] = {}
    for label, tensor in tensors.items():
        name, _, key = label.rpartition("/")
        by_parameter.setdefault(name, {})[key] = tensor
    names = {id(tensor): name for name, tensor in model_tensors(model).items()}
    for optimizer in optimizers:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        state = {
            index: {key: shard_like(parameter, tensor) for key, tensor in saved.items()}
            for index, parameter in enumerate(parameters)
            if (saved := by_parameter.get(names[id(parameter)]))
        }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def shard_like(parameter: Any, tensor: Tensor) -> Tensor:
    if not is_sharded(parameter) or tensor.shape != parameter.shape:
        return tensor.clone()
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)
