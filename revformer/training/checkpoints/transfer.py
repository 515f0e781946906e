"""`init_from`: fill a new model with the weights of another run."""

from typing import Any

import torch
from torch import nn

from revformer.errors import CheckpointError
from revformer.models.convolution import ShortConvolution
from revformer.training.checkpoints.format import MODEL, Checkpoint
from revformer.training.checkpoints.tensors import load_model, model_tensors
from revformer.training.optim.adamw import new_head


def start_from(
    checkpoint: Checkpoint, model: nn.Module, has_new_head: bool, now_looks_ahead: bool
) -> None:
    tensors = checkpoint.tensors(MODEL)
    if has_new_head:
        tensors = _for_another_task(model, tensors, checkpoint)
    if now_looks_ahead:
        tensors = _centred(model, tensors)
    load_model(model, tensors, str(checkpoint.path))


def _for_another_task(
    model: nn.Module, tensors: dict[str, Any], checkpoint: Checkpoint
) -> dict[str, Any]:
    """Take the submodules that both models have. `head` and new special tokens start afresh."""
    fresh = {name: tensor.detach() for name, tensor in model_tensors(model).items()}
    wanted = {name.partition(".")[0] for name in fresh} - {"head"}
    body = {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] in wanted}
    if new := new_head(model):  # of a pretrained model, whose other parts differ by task too
        names = {name for name, p in model.named_parameters() if p not in new}
        body = {name: tensor for name, tensor in body.items() if name in names}
    if not body:
        raise CheckpointError(
            f"{checkpoint.path} has nothing that this model could take; give the submodules that "
            "they share the same names."
        )
    known, table = body.get("embedding.weight"), fresh.get("embedding.weight")
    if known is not None and table is not None and known.shape[1:] == table.shape[1:]:
        body["embedding.weight"] = torch.cat([known[...], table[known.shape[0] :]])[: len(table)]
    return fresh | body


def _centred(model: nn.Module, tensors: dict[str, Any]) -> dict[str, Any]:
    """A causal convolution's last tap is the token itself, and a two-sided one's middle tap is."""
    for name, module in model.named_modules():
        if isinstance(module, ShortConvolution) and (key := f"{name}.weight") in tensors:
            ahead, weight = len(module.weight) - 1 - module.before, tensors[key][...]
            tensors = tensors | {key: torch.cat([weight[ahead:], torch.zeros_like(weight[:ahead])])}
    return tensors
