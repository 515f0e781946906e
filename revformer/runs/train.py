"""One training run, from its `RunConfig` to its final metric."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from revformer.data.sampling import mix
from revformer.errors import ConfigError
from revformer.runs.config import RunConfig, saved_keys
from revformer.runs.dry_run import fitted
from revformer.runs.load import attach_tokenizer
from revformer.runs.opening import describe, open_task
from revformer.runs.registry import OpenTask, backbone_for, construct_model, import_modules
from revformer.runs.tasks.base import JoinedTask
from revformer.torch_private import is_streamed
from revformer.training.checkpoints.format import open_checkpoint
from revformer.training.checkpoints.transfer import start_from
from revformer.training.distributed.launch import on_ranks
from revformer.training.distributed.sharding import sharding_blocks
from revformer.training.distributed.world import World, is_first_rank
from revformer.training.reporting.metrics import printable, read_metrics
from revformer.training.trainer import Trainer


def run(config: RunConfig, directory: Path) -> float:
    """Train, and return the best score. Bad data stops the run before any rank starts."""
    return run_task(open_task(config, directory), directory)


def run_task(opened: OpenTask, directory: Path, isolated: bool = False) -> float:
    """`isolated` takes a fresh process even for one rank."""
    for line in describe(opened) if is_first_rank() else ():
        print(printable(line), flush=True)
    began = time.time() - opened.seconds
    return on_ranks(partial(_train, opened, directory, began), opened.config.trainer, isolated)


def objective_of(opened: OpenTask) -> str:
    """The name of what `run` returns. A task without validation has only its training loss."""
    return opened.task.objective if opened.task.val_size() else "train/loss"


def build_model(
    opened: OpenTask, world: World | None = None, draft: RunConfig | None = None
) -> Any:
    config, world = opened.config, world or World(0, 1, torch.device("cpu"))
    with ExitStack() as stack:
        # A user's task may go on to change the blocks that it has built, so those stay whole.
        is_sharded = world.size > 1 and config.trainer.strategy == "fsdp"
        if is_sharded and isinstance(opened.task, JoinedTask):
            precision = world.resolve_precision(config.trainer.precision)
            stack.enter_context(sharding_blocks(world, precision))
        torch.manual_seed(mix(config.seed))
        model = construct_model(config, draft)
    attach_tokenizer(model, opened.tokenizer)
    if config.init_from and not config.resume:
        find = partial(open_checkpoint, Path(config.init_from))
        saved = saved_keys(source := world.on_first_rank(find))
        is_other = (saved["task.name"], saved["task.labels"]) != (
            config.task.name,
            config.task.labels,
        )
        start_from(source, model, is_other, saved["model.causal"] and not config.model.causal)
    return model


def _train(opened: OpenTask, directory: Path, began: float) -> float:
    task, config = opened.task, opened.config
    import_modules(config.imports)  # on a rank, they are not loaded yet
    world = World.join(config.trainer.device, config.trainer.timeout)
    opened.tokenizer.unload()
    if backbone_for(config).has_weights and isinstance(task, JoinedTask):
        # Checkpoints keep `config`, since the next machine may have more memory, or less.
        opened = opened._replace(config=fitted(config, task.input.longest_row(), world))
    backbone = backbone_for(opened.config)
    with _explaining_memory("The model does not fit in memory", backbone.smaller_model()):
        model = build_model(opened, world, draft := opened.config.draft())
    config = config if isinstance(task, JoinedTask) else config.with_edits(draft)
    config = config.given(*backbone.prepare_for_training(model, world.device))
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
    return metrics[task.objective] if trainer.best_score is None else trainer.best_score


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


def _training_sizes(config: RunConfig, model: nn.Module) -> str:
    weights = sum(p.nbytes for p in model.parameters() if not is_streamed(p)) / 2**20
    mode = config.model.memory
    deep = "" if mode == "reversible" else f", and with depth under model.memory={mode}"
    return (
        f"The weights take {weights:,.0f} MiB, and up to four times that with gradients and the "
        f"optimizer. The rest grows with data.seq_len={config.data.seq_len} and "
        f"trainer.micro_batch_size={config.trainer.micro_batch_size}{deep}. Try dry_run=true."
    )
