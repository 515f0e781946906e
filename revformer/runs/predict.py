"""Apply a checkpoint to records, and write what it says of each as JSON Lines."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from inspect import getattr_static
from pathlib import Path
from typing import Any

from tqdm import tqdm

from revformer.data.config import DataConfig
from revformer.data.examples import Example, read_examples
from revformer.data.files import find_files
from revformer.data.output import check_output, json_line, writing_lines
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError, DataError, DivergedError, InputTypeError, require_at_least
from revformer.models.decoding import evaluating
from revformer.runs.config import RunConfig
from revformer.runs.load import restore_model, saved_tokenizer
from revformer.runs.options import CheckpointOptions
from revformer.runs.registry import backbone_for, call_with, import_modules, task_class
from revformer.runs.tasks.rows import Results, batches
from revformer.training.checkpoints.format import Checkpoint, open_checkpoint
from revformer.training.distributed.launch import on_ranks
from revformer.training.distributed.world import World, tuned_process
from revformer.training.overflow import within_range


@dataclass(frozen=True)
class PredictionOptions(CheckpointOptions):
    """The flags of `python -m revformer.predict`."""

    data: str
    output: Path
    embeddings: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, seq_len=self.seq_len)


def predict(path: Path, options: PredictionOptions) -> int:
    """Returns the number of records. All are read and checked before the model sees the first."""
    checkpoint = open_checkpoint(path, options.best)
    import_modules(options.imports)
    config = _with_flags(RunConfig.from_checkpoint(checkpoint), options)
    _parts_of(config, options)
    check_output(options.output, find_files(options.data, "--data"))
    count, formats = 0, set()
    examples = _examples(config, saved_tokenizer(checkpoint), lambda _: True)
    for example in tqdm(examples, "checking", unit=" records", delay=1):
        count += 1
        formats |= {example.format} if isinstance(example, Example) else set()
    if not count:
        raise DataError(f"--data {options.data} holds no records; give some.")
    if formats:
        options.check_other_data(options.data, formats)
    on_ranks(partial(_predict, checkpoint, config, count, options), options.ranks)
    return count


def _examples(
    config: RunConfig, tokenizer: Tokenizer, is_wanted: Callable[[int], bool]
) -> Iterable[Any]:
    if read := getattr(task_class(config), "read_inputs", None):
        return call_with(read, config, tokenizer, is_wanted=is_wanted)
    data = config.data
    return read_examples(data.path or "", format=data.format, encoding=data.encoding)


def _parts_of(config: RunConfig, options: PredictionOptions) -> list[Callable[..., Any]]:
    """The task's methods that each give some fields of a row."""
    kind, names = task_class(config), ["predict", "embed"][: 1 + options.embeddings]
    for name in names:
        if not isinstance(getattr_static(kind, name, None), staticmethod | classmethod):
            raise ConfigError(
                f"The task {config.task.name} has no static method {name}(model, config, "
                "examples); give it one, or call the model that revformer.load returns."
            )
    is_left_out = options.embeddings and not getattr(kind, "predicts_beside_embeddings", True)
    return [getattr(kind, name) for name in names[is_left_out:]]


def _with_flags(config: RunConfig, options: PredictionOptions) -> RunConfig:
    flags = options.for_other_data(options.data, config.data)
    flags["data.name"] = DataConfig.name  # or a file could pass for a benchmark's stand-in
    flags["task.source_field"] = options.text_field or config.task.source_field
    return config.with_flags(flags)


def _predict(
    checkpoint: Checkpoint,
    config: RunConfig,
    count: int,
    options: PredictionOptions,
) -> None:
    import_modules(options.imports)  # on a rank, they are not loaded yet
    world, trainer = World.join(options.device), config.trainer
    model = restore_model(checkpoint, config, world.device)
    backbone_for(config).prepare_for_scoring(model, world.device)
    size, parts = trainer.micro_batch_size, _parts_of(config, options)
    precision = world.resolve_precision(options.precision or trainer.precision)

    def is_own(number: int) -> bool:
        return number // size % world.size == world.rank

    examples = enumerate(_examples(config, model.tokenizer, is_own))
    with (
        tuned_process(world.device, deterministic=trainer.deterministic),
        evaluating(model),
        world.autocast(precision),
        writing_lines(options.output) if world.rank == 0 else nullcontext() as file,
        tqdm(desc="predicting", total=count, unit=" records", disable=world.rank > 0) as bar,
    ):
        for turn in batches(examples, size * world.size):  # a batch for each rank
            own = [example for number, example in turn if is_own(number)]
            work = partial(_results, parts, model, config, own)
            results, is_finite = within_range(model, world, work)
            if not is_finite:
                raise DivergedError(
                    f"The model in {checkpoint.path} gives values that are not finite, from record "
                    f"{bar.n + 1} on; try an earlier checkpoint, or --precision fp32."
                )
            lines = [json_line(example, new) for example, new in zip(own, results, strict=True)]
            for part in world.gather(lines):
                if file:
                    file.writelines(part)
            bar.update(len(turn))


def _results(parts: list[Any], model: Any, config: RunConfig, examples: list[Any]) -> Results:
    results: Results = [{} for _ in examples]
    for part in parts if examples else ():
        rows = [*part(model, config, examples)]
        if len(rows) != len(examples) or not all(isinstance(row, dict) for row in rows):
            raise InputTypeError(f"{part.__qualname__} must return one dict for each example.")
        results = [a | b for a, b in zip(results, rows, strict=True)]
    return results
