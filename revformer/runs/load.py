"""From a checkpoint alone to a model."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from revformer.data.tokenizer import FileTokenizer, Tokenizer
from revformer.runs.config import RunConfig
from revformer.runs.registry import TASKS
from revformer.training.checkpoints.format import MODEL, TOKENIZER, Checkpoint, find_checkpoint
from revformer.training.checkpoints.tensors import load_model


def load(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    device: str | torch.device = "cpu",
    model: nn.Module | None = None,
) -> Any:
    """Return the model in a checkpoint, in evaluation mode and with its `tokenizer` attached.

    Args:
        path: A checkpoint, or a run directory, which means its newest checkpoint or its `best`.
        model: Receives the weights. Needed when the model was built in Python, since a checkpoint
            names no class to import.
    """
    checkpoint = find_checkpoint(Path(path).expanduser(), best)
    if model is None:
        return restore_model(checkpoint, RunConfig.from_checkpoint(checkpoint)).to(device)
    load_model(model, checkpoint.tensors(MODEL), str(checkpoint.path))
    return model.to(device).eval()


def restore_model(checkpoint: Checkpoint, config: RunConfig) -> Any:
    with torch.random.fork_rng([]):
        model: Any = TASKS[config.task.name].build_model(config)
    load_model(model, checkpoint.tensors(MODEL), str(checkpoint.path))
    model.tokenizer = tokenizer = saved_tokenizer(checkpoint)
    tokenizer.n_special = max(0, (config.model.vocab_size or 0) - tokenizer.base_size)
    return model.eval()


def saved_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if TOKENIZER not in checkpoint.files:
        return Tokenizer()
    return FileTokenizer((checkpoint.path / TOKENIZER).read_text("utf-8"))
