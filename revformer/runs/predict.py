"""Apply a checkpoint to records, and write what it says of each as JSON Lines."""

import base64
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from revformer.data.config import DataConfig
from revformer.data.corpus import as_published, reading_of
from revformer.data.files import find_files
from revformer.data.formats.base import Reading
from revformer.data.formats.tokens import open_ids
from revformer.data.id_store import check_ids, id_files, id_records
from revformer.data.records import Record, read_records
from revformer.data.tokenizer import Tokenizer
from revformer.drafts import replacing
from revformer.errors import ConfigError, DataError, DivergedError, require_at_least
from revformer.models.decoding import evaluating
from revformer.runs.config import RunConfig
from revformer.runs.evaluate import slice_long_inputs
from revformer.runs.load import restore_model
from revformer.runs.options import CheckpointOptions
from revformer.runs.predictors import Item, Predictor, Results, batches, predictor_class
from revformer.runs.registry import import_modules
from revformer.runs.tokenizer import saved_tokenizer
from revformer.training.checkpoints.format import Checkpoint, find_checkpoint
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


@dataclass(frozen=True)
class _Input:
    """The records, which each rank reads for itself."""

    files: list[Path]
    reading: Reading
    token_dtype: str | None
    are_ids: bool

    def records(self) -> Iterator[Record]:
        if self.are_ids:
            return id_records(self.files, self.reading, dtype=self.token_dtype)
        return read_records(self.files, self.reading, wants_all=True)

    def item(self, record: Record, tokenizer: Tokenizer) -> Item:
        place = record.row.place
        dtype = np.min_scalar_type(tokenizer.base_size)
        parts, size = [np.empty(0, dtype)], 0
        for ids, widths in tokenizer.encode_document(record.documents[0], place):
            parts.append(ids.astype(dtype))
            size += int(widths.sum())
        return Item(place, np.concatenate(parts), size)


def predict(path: Path, options: PredictionOptions) -> int:
    """Returns the number of records. All are checked before the model sees the first."""
    checkpoint = find_checkpoint(path, options.best)
    import_modules(options.imports)
    config = _with_flags(RunConfig.from_checkpoint(checkpoint), options)
    kind, files = predictor_class(config, options.embeddings), find_files(options.data, "--data")
    _check_output(options.output, files)
    reading = as_published(files, config.data, reading_of(config.data, kind.reading(config)))
    ids = id_files(files, reading)
    for file in ids:
        check_ids(open_ids(file, config.data.token_dtype), saved_tokenizer(checkpoint).base_size)
    source = _Input(ids or files, reading, config.data.token_dtype, bool(ids))
    count, formats, tokenizer = 0, set(), saved_tokenizer(checkpoint)
    for record in tqdm(source.records(), "checking", unit=" records", delay=1):
        kind.check(source.item(record, tokenizer), config)
        count += 1
        formats.add(record.format)
    if not count:
        raise DataError(f"--data {options.data} holds no records; give some.")
    options.check_other_data(options.data, formats)
    on_ranks(partial(_predict, checkpoint, config, source, count, options), options.ranks)
    return count


def _with_flags(config: RunConfig, options: PredictionOptions) -> RunConfig:
    data = options.for_other_data(options.data, config.data)
    data = replace(data, name=DataConfig.name)  # or a file could pass for a benchmark's stand-in
    data = replace(data, start_len=None, growth_steps=None, seq_len=options.seq_len or data.seq_len)
    if field := options.text_field:
        data = replace(data, text_field=field)
        config = replace(config, task=replace(config.task, source_field=field))
    return replace(config, data=data)


def _predict(
    checkpoint: Checkpoint,
    config: RunConfig,
    source: _Input,
    count: int,
    options: PredictionOptions,
) -> None:
    import_modules(options.imports)  # on a rank, they are not loaded yet
    world, trainer = World.join(options.device), config.trainer
    model = restore_model(checkpoint, config, world.device)
    slice_long_inputs(model, world)
    size = options.batch_size or trainer.micro_batch_size
    predictor = predictor_class(config, options.embeddings)(model, config, world, size)
    precision = world.resolve_precision(options.precision or trainer.precision)

    def own_items() -> Iterator[tuple[dict[str, Any], Item] | None]:
        for number, record in enumerate(source.records()):
            is_own = number // size % world.size == world.rank
            yield (record.row.values, source.item(record, model.tokenizer)) if is_own else None

    with (
        tuned_process(world.device, deterministic=trainer.deterministic),
        evaluating(model),
        world.autocast(precision),
        _replacing(options.output) if world.rank == 0 else nullcontext() as file,
        tqdm(desc="predicting", total=count, unit=" records", disable=world.rank > 0) as bar,
    ):
        for turn in batches(own_items(), size * world.size):  # a batch for each rank
            own = [pair for pair in turn if pair]
            work = partial(_results, predictor, [item for _, item in own], options.embeddings)
            results, is_finite = within_range(model, world, work)
            if not is_finite:
                raise DivergedError(
                    f"The model in {checkpoint.path} gives values that are not finite, from record "
                    f"{bar.n + 1} on; try an earlier checkpoint, or --precision fp32."
                )
            lines = [_line(values, new) for (values, _), new in zip(own, results, strict=True)]
            for part in world.gather(lines):
                if file:
                    file.writelines(part)
            bar.update(len(turn))


def _results(predictor: Predictor, items: list[Item], embeddings: bool) -> Results:
    results = predictor.predict(items) if items else []
    if embeddings:
        results = [a | b for a, b in zip(results, predictor.embed(items), strict=True)]
    return results


def _line(values: dict[str, Any], results: dict[str, Any]) -> str:
    """A field that has the name of a result stays, with "input_" before it."""
    kept = {}
    for key, value in values.items():
        name = key
        while name in results or (name != key and (name in values or name in kept)):
            name = f"input_{name}"
        kept[name] = value
    return json.dumps(_plain(kept | results), allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    """JSON has no NaN, dates or bytes."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if isinstance(value, int | str | None) else str(value)


def _check_output(output: Path, inputs: list[Path]) -> None:
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise ConfigError(
            f"--output {output} cannot be written; name a file in an existing folder."
        )
    if output.exists() and any(map(output.samefile, inputs)):
        raise ConfigError(f"--output {output} is part of --data; write it elsewhere.")


@contextmanager
def _replacing(output: Path) -> Iterator[IO[str]]:
    """Whatever is at `output` stays until the new file is whole.

    Until then the rows go to a file without a name, so not even a kill leaves anything behind.
    """
    output = output.resolve()
    try:
        with tempfile.TemporaryFile(
            "w+", encoding="ascii", newline="\n", dir=output.parent
        ) as rows:
            yield rows
            rows.seek(0)
            with (
                replacing(output) as draft,
                draft.open("w", encoding="ascii", newline="\n") as file,
            ):
                shutil.copyfileobj(rows, file)
    except OSError as error:
        raise ConfigError(
            f"--output {output} cannot be written ({error.strerror}); free some space, or name "
            "another."
        ) from None
