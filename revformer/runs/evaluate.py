"""Score a checkpoint, on its own data or on other data."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from revformer.errors import ConfigError, DataError, require_at_least
from revformer.runs.config import RunConfig
from revformer.runs.load import restore_model, saved_tokenizer
from revformer.runs.registry import TASKS
from revformer.runs.tasks.base import ConfiguredTask
from revformer.runs.tasks.config import Scoring
from revformer.training.checkpoints.format import Checkpoint, find_checkpoint
from revformer.training.distributed.launch import launch
from revformer.training.distributed.world import World, is_launched, tuned_process
from revformer.training.validation import validate


@dataclass(frozen=True)
class EvaluationOptions:
    """The flags of `python -m revformer.evaluate`. None means: as in training."""

    best: bool = False
    split: str | None = None
    data: str | None = None
    text_field: str | None = None
    encoding: str | None = None
    tokens: int | None = None
    seq_len: int | None = None
    stride: int | None = None
    n_hashes: int | None = None
    batch_size: int | None = None
    precision: str | None = None
    device: str = "auto"
    nproc: int = 1

    def __post_init__(self) -> None:
        require_at_least(1, batch_size=self.batch_size, nproc=self.nproc)


def evaluate(path: Path, options: EvaluationOptions) -> dict[str, Any]:
    checkpoint = find_checkpoint(path, options.best)
    task = _open_task(checkpoint, options)
    score = partial(_score, checkpoint, task, options)
    launching = options.nproc > 1 and not is_launched()
    metrics = launch(score, options.nproc, options.device) if launching else score()
    where = {
        "split": task.scoring.split,
        "step": checkpoint.step,
        "checkpoint": str(checkpoint.path),
    }
    return metrics | where


def _open_task(checkpoint: Checkpoint, options: EvaluationOptions) -> ConfiguredTask:
    config = RunConfig.from_checkpoint(checkpoint)
    data = replace(config.data, **_given(options, "seq_len", "text_field", "encoding"))
    if not Path(data.dir).is_dir():  # the checkpoint has come from another machine
        data = replace(data, dir="data")
    if options.n_hashes is not None and "lsh" not in config.model.pattern:
        raise ConfigError(f"{checkpoint.path} has no LSH attention; leave out --n-hashes.")
    model = replace(config.model, **_given(options, "n_hashes"))

    def open_split(split: str, **changes: Any) -> ConfiguredTask:
        changed = replace(config, model=model, data=replace(data, **changes)).with_absolute_paths()
        scoring = Scoring(split, options.tokens, options.stride)
        return TASKS[config.task.name](changed, saved_tokenizer(checkpoint), scoring)

    if options.data is None:
        try:
            task = open_split(options.split or "val")
        except DataError as error:
            raise DataError(f"{error} (If the corpus has moved, name it with --data.)") from None
        if task.fingerprint != checkpoint.fingerprint:
            raise DataError(
                f"The corpus has changed since {checkpoint.path} was saved; to score it as it is "
                "now, name it with --data."
            )
        return task
    # The training corpus at a new place is read and split as in training.
    with suppress(DataError):
        moved = open_split(options.split or "val", path=options.data)
        if moved.fingerprint == checkpoint.fingerprint:
            return moved
    form = "bytes" if data.format == "bytes" else "auto"
    other = {"val_path": None, "encoding": options.encoding, "format": form}
    return open_split(options.split or "all", path=options.data, **other)


def _score(checkpoint: Checkpoint, task: ConfiguredTask, options: EvaluationOptions) -> dict:
    trainer, world = task.config.trainer, World.join(options.device)
    model = restore_model(checkpoint, task.config).to(world.device)
    precision = world.resolve_precision(options.precision or trainer.precision)
    with tuned_process(world.device, deterministic=trainer.deterministic):
        return validate(
            model, task, world, options.batch_size or trainer.micro_batch_size, precision
        )


def _given(options: EvaluationOptions, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}
