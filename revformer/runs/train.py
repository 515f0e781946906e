"""One training run, from its `RunConfig` to its final metric."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from revformer.data.sampling import mix
from revformer.data.tokenizer import read_tokenizer
from revformer.errors import ConfigError
from revformer.runs.config import RunConfig
from revformer.runs.load import saved_tokenizer
from revformer.runs.registry import TASKS
from revformer.runs.tasks.base import ConfiguredTask
from revformer.runs.tasks.config import Scoring
from revformer.training.checkpoints.format import MODEL, find_checkpoint
from revformer.training.checkpoints.tensors import load_model, model_tensors
from revformer.training.distributed.launch import launch
from revformer.training.distributed.world import is_launched
from revformer.training.trainer import Trainer


def run(config: RunConfig, directory: Path) -> float:
    """Train, and return the task's objective. Bad data stops the run before any rank starts."""
    return run_task(open_task(config), directory)


def run_task(task: ConfiguredTask, directory: Path, isolated: bool = False) -> float:
    """`isolated` takes a fresh process even for one rank."""
    trainer = task.config.trainer
    if (trainer.nproc > 1 or isolated) and not is_launched():
        return launch(partial(_train, task, directory), trainer.nproc, trainer.device)
    return _train(task, directory)


def open_task(config: RunConfig) -> ConfiguredTask:
    if config.resume and config.init_from:
        raise ConfigError("resume continues a run and init_from starts a new one; give only one.")
    config = config.with_absolute_paths()
    if source := config.resume or config.init_from:
        tokenizer = saved_tokenizer(find_checkpoint(Path(source).expanduser()))
        path = config.data.tokenizer
        if path and Path(path).exists() and read_tokenizer(path).definition != tokenizer.definition:
            raise ConfigError(
                f"data.tokenizer={path} is not the tokenizer that {source} was trained with; set "
                "data.tokenizer=null to use the one in the checkpoint."
            )
    else:
        tokenizer = read_tokenizer(config.data.tokenizer)
    task = TASKS[config.task.name](config, tokenizer, Scoring(limit=config.trainer.eval_tokens))
    task.check_trainable()
    return task


def build_model(task: ConfiguredTask) -> Any:
    config = task.config
    torch.manual_seed(mix(config.seed))
    model: Any = task.build_model(config)
    model.tokenizer = task.tokenizer
    if config.init_from:
        checkpoint = find_checkpoint(Path(config.init_from).expanduser())
        tensors = checkpoint.tensors(MODEL)
        source = RunConfig.from_checkpoint(checkpoint).task
        if (source.name, source.labels) != (config.task.name, config.task.labels):
            body = {n: t for n, t in tensors.items() if n.startswith(("embedding.", "stack."))}
            fresh = model_tensors(model)
            if (known := body["embedding.weight"]).shape[1:] == fresh["embedding.weight"].shape[1:]:
                rows = [known, fresh["embedding.weight"].detach()[len(known) :]]
                body["embedding.weight"] = torch.cat(rows)[: len(fresh["embedding.weight"])]
            tensors = fresh | body  # new special tokens and the output layer start afresh
        load_model(model, tensors, str(checkpoint.path))
    return model


def _train(task: ConfiguredTask, directory: Path) -> float:
    config = task.config
    resume = Path(config.resume).expanduser() if config.resume else None
    try:
        trainer = Trainer(
            build_model(task),
            task,
            directory,
            config.trainer,
            config.optim,
            seed=config.seed,
            wandb=config.wandb,
            settings=asdict(config),
        )
        return trainer.fit(resume)[task.objective]
    except (RuntimeError, MemoryError) as error:
        if not isinstance(
            error, torch.OutOfMemoryError | MemoryError
        ) and "allocate memory" not in str(error):
            raise
        raise ConfigError(
            f"There is not enough memory for model.dim={config.model.dim}, data.seq_len="
            f"{config.data.seq_len} and trainer.micro_batch_size="
            f"{config.trainer.micro_batch_size}; lower one of them."
        ) from error
