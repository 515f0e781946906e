"""From a checkpoint alone to a model."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from revformer.data.sampling import mix
from revformer.data.tokenizer import Tokenizer
from revformer.runs.backbones import backbone_class
from revformer.runs.backbones.tokenizers import stored_tokenizer
from revformer.runs.config import RunConfig, saved_keys
from revformer.runs.registry import backbone_for, construct_model
from revformer.training.checkpoints.format import Checkpoint, open_checkpoint
from revformer.training.checkpoints.tensors import load_weights


def load(
    path: str | os.PathLike[str],
    *,
    best: bool = True,
    device: str | torch.device = "cpu",
    model: nn.Module | None = None,
) -> Any:
    """Return the model in a checkpoint, in evaluation mode and with its `tokenizer` attached.

    The tokenizer has `encode(text)`, which gives a list of ids, `prompt(text)`, which gives those
    to generate from, and `decode(ids)`. A classifier or a tagger names its logits in `labels`.

    Args:
        path: A checkpoint, or a run directory, which means the checkpoint that did best on
            validation.
        best: False takes a run's newest checkpoint.
        device: Where the model goes.
        model: Receives the weights. Needed when the model was built in Python, since a checkpoint
            names no class to import.

    Examples:
        >>> model = revformer.load("run")
        >>> tokens = model.generate([model.tokenizer.prompt("import ")], max_new_tokens=20)
        >>> text = model.tokenizer.decode(tokens[0])
    """
    checkpoint = open_checkpoint(Path(path), best)
    if model is None:
        return restore_model(
            checkpoint, RunConfig.from_checkpoint(checkpoint), torch.device(device)
        )
    return _restore(model, checkpoint).to(device)


def restore_model(checkpoint: Checkpoint, config: RunConfig, device: torch.device) -> Any:
    """A model that is quantized as it loads needs to know its device."""
    bits = config.model.fraction_bits  # lowered, so that the model's own config tells the truth
    bits = bits if checkpoint.fraction_bits is None else min(bits, checkpoint.fraction_bits)
    kind = "cuda" if device.type == "cuda" else "cpu"
    whole = {"trainer.device": kind, "trainer.strategy": "ddp"}
    config = config.with_flags({"model.fraction_bits": bits} | whole)
    # Seeded as in training, for tensors that are not saved.
    with torch.random.fork_rng([]), torch.cuda.device(device if device.type == "cuda" else -1):
        torch.default_generator.manual_seed(mix(config.seed))
        return _restore(construct_model(config), checkpoint).to(device)


def saved_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """A backbone with weights of its own brings its tokenizer too."""
    if checkpoint.is_from_config and backbone_class(saved_keys(checkpoint)).has_weights:
        return backbone_for(RunConfig.from_checkpoint(checkpoint)).tokenizer(checkpoint)
    return stored_tokenizer(checkpoint)


def attach_tokenizer(model: Any, tokenizer: Tokenizer) -> None:
    """Unless the model has something of another kind under that name."""
    if isinstance(getattr(model, "tokenizer", None), Tokenizer | None):
        model.tokenizer = tokenizer


def _restore(model: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    load_weights(model, checkpoint)
    tokenizer = saved_tokenizer(checkpoint)
    if isinstance(vocab_size := getattr(model, "vocab_size", None), int):
        tokenizer.n_special = max(0, vocab_size - tokenizer.base_size)
    attach_tokenizer(model, tokenizer)
    return model.eval()
