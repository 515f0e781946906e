"""A model as plain tensors under parameter names, whatever wraps it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from revformer.errors import CheckpointError, InputTypeError
from revformer.reversible.widening import widen
from revformer.torch_private import is_sharded, uncompiled_name
from revformer.training.checkpoints.format import MODEL, Checkpoint


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. One that is tied stands once, under its first name."""
    return _distinct(model.state_dict(keep_vars=True))


def _distinct(state: dict[str, Any]) -> dict[str, Tensor]:
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise InputTypeError(
                f"The model's {name} is a {type(value).__name__}, but a checkpoint holds only "
                "tensors; keep that state in a tensor."
            )
    unique = {id(tensor): (name, tensor) for name, tensor in reversed(state.items())}
    return {uncompiled_name(name): tensor for name, tensor in reversed(unique.values())}


def gather(tensors: Mapping[str, Any], keep: bool) -> dict[str, Tensor]:
    """Whole tensors on the CPU. All ranks must call this; only those that `keep` get them."""
    gathered = {}
    for name, tensor in sorted(tensors.items()):
        whole = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
        if keep:
            gathered[name] = whole.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return gathered


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """With the range of the streams that these weights need."""
    load_model(model, checkpoint.tensors(MODEL), str(checkpoint.path))
    if checkpoint.fraction_bits is not None:
        widen(model, checkpoint.fraction_bits)


def load_model(model: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    """Load into a model that is not sharded yet."""
    own = _distinct(state := model.state_dict(keep_vars=True))
    for name in sorted(own.keys() | tensors.keys()):
        saved, wanted = (tuple(t[name].shape) if name in t else "absent" for t in (tensors, own))
        if saved != wanted:
            raise CheckpointError(
                f"{source} does not fit this model: {name} is {saved} there and {wanted} here. "
                "Use the model settings that it was trained with."
            )
    names = {id(tensor): name for name, tensor in own.items()}
    model.load_state_dict({key: tensors[names[id(tensor)]] for key, tensor in state.items()})


def shard_like(parameter: Any, tensor: Tensor) -> Tensor:
    if not is_sharded(parameter) or tensor.shape != parameter.shape:
        return tensor.clone()
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)
