"""Open a run's data, and so decide the last of its settings."""

import json
import os
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

from revformer.data.config import BPE
from revformer.data.download import is_to_be_downloaded
from revformer.errors import ConfigError, DataError
from revformer.runs.config import RULES, RunConfig, Scoring
from revformer.runs.layers import Rank
from revformer.runs.registry import OpenTask, backbone_for, construct_task
from revformer.runs.resolve import DEFAULTS
from revformer.runs.tasks.base import JoinedTask
from revformer.training.checkpoints.format import as_json, find_checkpoint, newest_manifest

_SHOWN = Rank.OPTIMIZER, Rank.TASK, Rank.BACKBONE, Rank.DATA, Rank.TUNING, Rank.FACT, Rank.EDIT
_IN_DESCRIPTION = "task.labels", "task.scaling", "task.means", "model.scaling", "model.template"


def open_task(config: RunConfig, directory: Path | None = None) -> OpenTask:
    """`directory` may hold checkpoints of this very run, which then goes on."""
    began, start = time.monotonic(), newest_manifest(directory) if directory else None
    if config.resume:
        start = find_checkpoint(Path(config.resume).expanduser(), needs="settings")
    scoring = Scoring(
        limit=config.trainer.eval_tokens, trained_on=start.fingerprint if start else ""
    )
    opened = construct_task(config, backbone_for(config).tokenizer(start), scoring)
    if config.data.tokenizer == BPE and not opened.tokenizer.definition:
        raise ConfigError(
            f"task={config.task.name} reads no corpus on which data.tokenizer=bpe could be "
            "trained; set that to null."
        )
    if isinstance(opened.task, JoinedTask):
        opened.task.input.check_trainable()
    return opened._replace(seconds=time.monotonic() - began)


def preview(config: RunConfig, directory: Path | None = None) -> OpenTask:
    """As `open_task`, for a run that is not to start: it downloads no data, and makes no folder."""
    if is_to_be_downloaded(config.data):
        raise DataError(f"The corpus {config.data.name} has not been downloaded yet.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = config.data.dir if os.path.isdir(config.data.dir) else scratch
        quiet = config.with_flags({"data.dir": folder})
        opened = open_task(quiet, directory)
    return opened._replace(config=config.given(*opened.config.layers_beyond(quiet)))


def describe(opened: OpenTask) -> Iterator[str]:
    """What has been read, and the values that were derived, by what they were derived from."""
    if isinstance(opened.task, JoinedTask) and (data := opened.task.describe()):
        yield data
    derived: dict[str, list[str]] = {}
    for key, (value, origin) in opened.config.settings().items():
        is_news = (as_json(value) or None) != (DEFAULTS.values.get(key, RULES[key].default) or None)
        if origin.rank in _SHOWN and is_news and key not in _IN_DESCRIPTION:
            derived.setdefault(origin.reason, []).append(f"{key}={_as_typed(value)}")
    for reason, settings in derived.items():
        yield textwrap.fill(
            f"From {reason}: {' '.join(settings)}",
            100,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )


def _as_typed(value: object) -> str:
    return json.dumps(as_json(value), separators=(",", ":"), ensure_ascii=False).replace('"', "")
