"""Score a checkpoint, on its own data or on other data."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from revformer.data.corpus import Corpus
from revformer.errors import ConfigError, DataError, require_at_least
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.load import restore_model, saved_tokenizer
from revformer.runs.options import CheckpointOptions
from revformer.runs.registry import (
    OpenTask,
    backbone_for,
    construct_task,
    import_modules,
    takes_scoring,
)
from revformer.training.checkpoints.format import Checkpoint, open_checkpoint
from revformer.training.distributed.launch import on_ranks
from revformer.training.distributed.world import World, tuned_process
from revformer.training.validation import validate


@dataclass(frozen=True)
class EvaluationOptions(CheckpointOptions):
    """The flags of `python -m revformer.evaluate`."""

    split: str | None = None
    data: str | None = None
    tokens: int | None = None
    stride: int | None = None
    n_hashes: int | None = None
    contexts: Sequence[int] = ()  # of which `seq_len` is one
    by_position: bool = False


class Scores(dict[str, Any]):
    """A task's metrics, and what they were taken on."""

    objective: str


def evaluate(path: Path, options: EvaluationOptions) -> Scores:
    checkpoint = open_checkpoint(path, options.best)
    import_modules(options.imports)
    opened, split = _open_task(checkpoint, options)
    if not opened.task.val_size():
        raise DataError(f"The task of {checkpoint.path} has no examples to score; give it some.")
    metrics = on_ranks(partial(_score, checkpoint, opened, options), options.ranks)
    scores = Scores(metrics, split=split, step=checkpoint.step, checkpoint=str(checkpoint.path))
    scores.objective = opened.task.objective
    return scores


def evaluate_contexts(path: Path, options: EvaluationOptions) -> list[Scores]:
    """The scores of the same tokens in windows of each of `options.contexts`."""
    if options.seq_len:
        raise ConfigError("--context gives the lengths; leave out --seq-len.")
    require_at_least(1, context=min(options.contexts))
    checkpoint = open_checkpoint(path, options.best, "settings")  # one, though the run may go on
    each = [replace(options, seq_len=n) for n in sorted(set(options.contexts))]
    import_modules(options.imports)
    for one in each:  # so that a length is refused before any time is spent
        _open_task(checkpoint, one)
    return [Scores({"context": one.seq_len} | evaluate(checkpoint.path, one)) for one in each]


def _open_task(checkpoint: Checkpoint, options: EvaluationOptions) -> tuple[OpenTask, str]:
    flags = options.as_settings() | (
        {} if options.n_hashes is None else {"model.n_hashes": options.n_hashes}
    )
    config = RunConfig.from_checkpoint(checkpoint).with_flags(flags)
    if not Path(config.data.dir).is_dir():  # the checkpoint has come from another machine
        config = config.with_flags({"data.dir": "data"})
    can_choose = takes_scoring(config)
    if not can_choose and (options.split not in (None, "val") or options.tokens or options.stride):
        raise ConfigError(
            f"The task {config.task.name} scores only its validation examples; leave out --split, "
            "--tokens and --stride, or give its constructor an argument `scoring`."
        )

    if (options.contexts or options.by_position) and config.task.name != "lm":
        raise ConfigError(f"--context and --plot need task=lm, and this is {config.task.name}.")

    def open_split(split: str, changes: dict[str, Any]) -> tuple[OpenTask, str]:
        how = options.tokens, options.stride, tuple(options.contexts), options.by_position
        scoring = Scoring(split if can_choose else "val", *how, checkpoint.fingerprint)
        tokenizer = saved_tokenizer(checkpoint)
        return construct_task(config.with_flags(changes), tokenizer, scoring), scoring.split

    def is_known(found: tuple[OpenTask, str], changes: dict[str, Any]) -> bool:
        """A user's fingerprint may cover the scored examples, and then only "val" can match."""
        if found[0].task.fingerprint != checkpoint.fingerprint and found[1] != "val":
            found = open_split("val", changes)
        return found[0].task.fingerprint == checkpoint.fingerprint

    if options.data is None:
        try:
            found = open_split(options.split or "val", {})
        except DataError as error:
            raise DataError(f"{error} (If the corpus has moved, name it with --data.)") from None
        if not is_known(found, {}):
            raise DataError(
                f"The corpus has changed since {checkpoint.path} was saved, or is read differently "
                "now (see CHANGELOG.md). Read it as then with --format or --encoding, or name it "
                "with --data to score it as it is."
            )
        return found
    # The training corpus at a new place is read and split as in training.
    with suppress(DataError):
        moved = open_split(options.split or "val", {"data.path": options.data})
        if is_known(moved, {"data.path": options.data}):
            return moved
    other = options.for_other_data(options.data, config.data)
    if options.split in (None, "all"):  # whatever it is named, and in its own order
        other |= {"data.split_by": "position", "data.split_seed": None, "data.split_field": None}
    found = open_split(options.split or "all", other)
    if isinstance(corpus := getattr(found[0].task, "corpus", None), Corpus):
        options.check_other_data(options.data, corpus.formats)
    return found


def _score(checkpoint: Checkpoint, opened: OpenTask, options: EvaluationOptions) -> dict:
    import_modules(options.imports)  # on a rank, they are not loaded yet
    trainer, world = opened.config.trainer, World.join(options.device)
    model = restore_model(checkpoint, opened.config, world.device)
    if options.n_hashes and not any(hasattr(module, "n_hashes") for module in model.modules()):
        raise ConfigError(f"{checkpoint.path} has no LSH attention; leave out --n-hashes.")
    backbone_for(opened.config).prepare_for_scoring(model, world.device)
    precision = world.resolve_precision(options.precision or trainer.precision)
    with tuned_process(world.device, deterministic=trainer.deterministic):
        return validate(model, opened.task, world, trainer, precision)
