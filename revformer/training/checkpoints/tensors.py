"""A model as plain tensors under parameter names, whatever wraps it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from revformer.errors import CheckpointError, InputTypeError
from revformer.reversible.widening import widen
from revformer.torch_private import is_streamed, uncompiled_name
from revformer.training.checkpoints.format import MODEL, Checkpoint
from revformer.training.checkpoints.shards import StoredTensor, shard_like


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. One that is tied stands once, under its first name."""
    return _distinct(model.state_dict(keep_vars=True))


def _distinct(state: dict[str, Any]) -> dict[str, Tensor]:
    for name, value in state.items():
        stays_on_disk = is_streamed(value) and not value.requires_grad
        if stays_on_disk or type(value).__module__.startswith(("torchao", "bitsandbytes")):
            raise InputTypeError(
                f"The model's {name} is quantized or streamed, which a checkpoint cannot hold; "
                "leave frozen weights out of the state dict, as model.pretrained does."
            )
        if not isinstance(value, Tensor):
            raise InputTypeError(
                f"The model's {name} is a {type(value).__name__}, but a checkpoint holds only "
                "tensors; keep that state in a tensor."
            )
    unique = {id(tensor): (name, tensor) for name, tensor in reversed(state.items())}
    return {uncompiled_name(name): tensor for name, tensor in reversed(unique.values())}


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """With the range of the streams that these weights need."""
    load_model(model, checkpoint.tensors(MODEL), str(checkpoint.path))
    if checkpoint.fraction_bits is not None:
        widen(model, checkpoint.fraction_bits)


def load_model(model: nn.Module, tensors: Mapping[str, Tensor | StoredTensor], source: str) -> None:
    """Of a sharded tensor, only this rank's rows are read."""
    own = _distinct(state := model.state_dict(keep_vars=True))
    for name in sorted(own.keys() | tensors.keys()):
        saved, wanted = (tuple(t[name].shape) if name in t else "absent" for t in (tensors, own))
        if saved != wanted:
            raise CheckpointError(
                f"{source} does not fit this model: {name} is {saved} there and {wanted} here. "
                "Use the model settings that it was trained with."
            )
    read = {id(tensor): shard_like(tensor, tensors[name]) for name, tensor in own.items()}
    model.load_state_dict({key: read[id(tensor)] for key, tensor in state.items()})
