"""One training run, from its `RunConfig` to its final metric."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from revformer.data.config import BPE
from revformer.data.sampling import mix
from revformer.errors import CheckpointError, ConfigError
from revformer.models.convolution import ShortConvolution
from revformer.runs.backbones.pretrained import rewind_for_training
from revformer.runs.backbones.tokenizers import tokenizer_for
from revformer.runs.config import RunConfig, Scoring, saved_keys
from revformer.runs.fitting import Fitting
from revformer.runs.load import attach_tokenizer
from revformer.runs.registry import (
    OpenTask,
    construct_model,
    construct_task,
    import_modules,
    task_class,
)
from revformer.runs.tasks.base import ConfiguredTask, CorpusTask
from revformer.training.checkpoints.format import (
    MODEL,
    Checkpoint,
    find_checkpoint,
    newest_manifest,
)
from revformer.training.checkpoints.tensors import load_model, model_tensors
from revformer.training.distributed.launch import on_ranks
from revformer.training.distributed.sharding import sharding_blocks
from revformer.training.distributed.world import (
    World,
    is_first_rank,
)
from revformer.training.reporting.metrics import printable, read_metrics
from revformer.training.trainer import Trainer


def run(config: RunConfig, directory: Path) -> float:
    """Train, and return the task's objective. Bad data stops the run before any rank starts."""
    return run_task(open_task(config, directory), directory)


def run_task(opened: OpenTask, directory: Path, isolated: bool = False) -> float:
    """`isolated` takes a fresh process even for one rank."""
    if isinstance(opened.task, CorpusTask) and is_first_rank():
        print(printable(opened.task.describe()), flush=True)
    began = time.time() - opened.seconds
    return on_ranks(partial(_train, opened, directory, began), opened.config.trainer, isolated)


def objective_of(opened: OpenTask) -> str:
    """The name of what `run` returns. A task without validation has only its training loss."""
    return opened.task.objective if opened.task.val_size() else "train/loss"


def open_task(config: RunConfig, directory: Path | None = None) -> OpenTask:
    """`directory` may hold checkpoints of this very run, which then goes on."""
    began, start = time.monotonic(), newest_manifest(directory) if directory else None
    if config.resume:
        start = find_checkpoint(Path(config.resume).expanduser(), needs="settings")
    scoring = Scoring(
        limit=config.trainer.eval_tokens, trained_on=start.fingerprint if start else ""
    )
    config, tokenizer = tokenizer_for(config.with_absolute_paths(), start)
    opened = construct_task(config, tokenizer, scoring)
    if config.data.tokenizer == BPE and not opened.tokenizer.definition:
        raise ConfigError(
            f"task={config.task.name} reads no corpus on which data.tokenizer=bpe could be "
            "trained; set that to null."
        )
    if isinstance(opened.task, ConfiguredTask):
        opened.task.check_trainable()
    return opened._replace(seconds=time.monotonic() - began)


def build_model(opened: OpenTask, world: World | None = None) -> Any:
    config, world = opened.config, world or World(0, 1, torch.device("cpu"))
    with ExitStack() as stack:
        # A user's task may go on to change the blocks that it has built, so those stay whole.
        is_ours = task_class(config).build_model.__module__.startswith("revformer.")
        if world.size > 1 and config.trainer.strategy == "fsdp" and is_ours:
            precision = world.resolve_precision(config.trainer.precision)
            stack.enter_context(sharding_blocks(world, precision))
        torch.manual_seed(mix(config.seed))
        model = construct_model(config)
    attach_tokenizer(model, opened.tokenizer)
    if config.init_from and not config.resume:
        find = partial(find_checkpoint, Path(config.init_from).expanduser())
        checkpoint = world.on_first_rank(find)
        saved, tensors = saved_keys(checkpoint), checkpoint.tensors(MODEL)
        if (saved["task.name"], saved["task.labels"]) != (config.task.name, config.task.labels):
            tensors = _for_another_task(model, tensors, checkpoint)
        if saved["model.causal"] and not config.model.causal:
            tensors = _centred(model, tensors)
        load_model(model, tensors, str(checkpoint.path))
    return model


def _for_another_task(
    model: nn.Module, tensors: dict[str, Any], checkpoint: Checkpoint
) -> dict[str, Any]:
    """Take the submodules that both models have. `head` and new special tokens start afresh."""
    fresh = {name: tensor.detach() for name, tensor in model_tensors(model).items()}
    wanted = {name.partition(".")[0] for name in fresh} - {"head"}
    body = {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] in wanted}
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


def _train(opened: OpenTask, directory: Path, began: float) -> float:
    task, config = opened.task, opened.config
    import_modules(config.imports)  # on a rank, they are not loaded yet
    world = World.join(config.trainer.device, config.trainer.timeout)
    if config.model.pretrained and isinstance(task, ConfiguredTask):
        _prepare_for_weights(opened, task.longest_row(), world)
    with _explaining_memory("The model does not fit in memory", _model_sizes(config)):
        model = build_model(opened, world)
    if config.model.pretrained and isinstance(task, ConfiguredTask):
        rewind_for_training(model, config.model, world.device)
    options: dict[str, Any] = {"seed": config.seed, "wandb": config.wandb, "settings": config}
    trainer = Trainer(model, task, directory, config.trainer, config.optim, **options)
    with _explaining_memory("Training ran out of memory", _training_sizes(config, model)):
        resume = Path(config.resume).expanduser() if config.resume else None
        metrics = trainer.fit(resume, began=began)
    if not task.val_size():
        losses = [row["train/loss"] for row in read_metrics(directory) if "train/loss" in row]
        return losses[-1] if losses else math.nan
    if task.objective not in metrics:
        raise ConfigError(
            f"The objective of the task {config.task.name} is {task.objective!r}, but its metrics "
            f"are {', '.join(metrics)}; set `objective` to one of them. The run has been saved."
        )
    return metrics[task.objective]


def _prepare_for_weights(opened: OpenTask, length: int, world: World) -> None:
    """Refuses a pretrained model that cannot fit with rows of `length` tokens."""
    config, tokenizer = opened.config, opened.tokenizer
    config = replace(config, data=replace(config.data, seq_len=length))
    if hasattr(tokenizer, "unload"):  # a user's task may have put another in its place
        tokenizer.unload()
    world.on_each_rank(partial(Fitting.of(config, world, world.size).require, config))


@contextmanager
def _explaining_memory(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_known = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (is_known or re.search("allocate memory|size calculation overflowed", str(error))):
            raise
        request = re.search(r"[Tt]ried to allocate ([\d.]+ \w+)", str(error))
        asked = f" at a request for {request[1]}" if request else ""
        raise ConfigError(f"{what}{asked}. {advice}") from error


def _model_sizes(config: RunConfig) -> str:
    model = config.model
    if model.pretrained:
        return "Take a smaller one, or set model.lora_rank and model.base_dtype=nf4."
    sizes = {
        "dim": model.dim,
        "depth": model.depth,
        "vocab_size": model.vocab_size,
        "ff_dim": model.ff_dim,
        "head_dim": model.head_dim,
        "max_len": model.max_len if model.positions == "learned" else None,
    }
    return f"Lower one of {', '.join(f'model.{k}={size}' for k, size in sizes.items() if size)}."


def _training_sizes(config: RunConfig, model: nn.Module) -> str:
    weights = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    mode = config.model.memory
    deep = "" if mode == "reversible" else f", and with depth under model.memory={mode}"
    return (
        f"The weights take {weights:,.0f} MiB, and up to four times that with gradients and the "
        f"optimizer. The rest grows with data.seq_len={config.data.seq_len} and "
        f"trainer.micro_batch_size={config.trainer.micro_batch_size}{deep}. Try dry_run=true."
    )
