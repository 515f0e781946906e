"""A run's directory: who may write to it, where it continues from, and which checkpoints stay."""

import itertools
import json
import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from revformer.errors import CheckpointError
from revformer.training.checkpoints.format import (
    Checkpoint,
    find_checkpoint,
    list_checkpoints,
    ranked_checkpoints,
    step_of,
    sync,
)

logger = logging.getLogger(__name__)

# These say how or where a run goes on, not which run it is. The fingerprint guards the data.
_FREE = (
    "trainer.* wandb.* resume model.memory* model.*_chunks model.slice_len model.fraction_bits "
    "data.path data.val_path data.dir data.url data.checksum data.tokenizer"
)
_FIXED = ["trainer.batch_size", "optim.name"]
# Whoever names the run to resume may change these. Otherwise they tell two runs apart.
_BY_REQUEST = ["optim.*", "trainer.precision", "trainer.micro_batch_size", "init_from"]


class RunDirectory:
    """Used by rank 0 alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: Any = None

    def lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / ".lock")
            self._lock.acquire(timeout=5)  # the ranks of a killed launcher take a moment to go
        except Timeout:
            raise CheckpointError(
                f"Another run is writing to {self.path}; stop it, or choose another directory."
            ) from None
        except OSError as error:
            raise CheckpointError(
                f"{self.path} cannot be written ({error.strerror}); choose another run directory."
            ) from None

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def starting_point(
        self, config: dict[str, Any], fingerprint: str, resume: Path | None
    ) -> Checkpoint | None:
        """The checkpoint to continue from: the one named, or else this directory's newest."""
        own = list_checkpoints(self.path)
        if resume is None and not own:
            return None
        checkpoint = find_checkpoint(resume or self.path, with_optimizer=True)
        if own and not self.owns(checkpoint):
            source, checkpoint = checkpoint, find_checkpoint(self.path, with_optimizer=True)
            if not checkpoint.run_id.startswith(f"{source.run_id}-"):  # or it is this same branch
                raise CheckpointError(
                    f"{self.path} holds the checkpoints of another run; choose another directory."
                )
        if changes := list(_changes(checkpoint.config, config, explicit=resume is not None)):
            advice = (
                "use init_from to start a new run from its weights"
                if resume
                else (f"choose another directory, or continue that run with resume={self.path}")
            )
            raise CheckpointError(
                f"{checkpoint.path} belongs to a run with {', '.join(changes)}; {advice}."
            )
        if checkpoint.fingerprint != fingerprint:
            raise CheckpointError(
                f"The data has changed since {checkpoint.path} was saved. Restore it, or use "
                "init_from in another directory to start a new run from these weights."
            )
        return checkpoint

    def owns(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.path.resolve().parent == (self.path / "checkpoints").resolve()

    def run_id(self, start: Checkpoint | None) -> str:
        """A run that continues in another directory is a branch, with an id of its own."""
        if start is not None:
            return start.run_id if self.owns(start) else f"{start.run_id}-{secrets.token_hex(2)}"
        return secrets.token_hex(6)

    def clear_after(self, step: int) -> None:
        """Make room for the steps to come. Later checkpoints are set aside, never deleted."""
        for leftover in (self.path / "checkpoints").glob(".partial-*"):
            shutil.rmtree(leftover)
        for path in list_checkpoints(self.path):
            if step_of(path) > step:
                names = (path.with_name(f"{path.name}.unused-{n}") for n in itertools.count(1))
                aside = path.rename(next(name for name in names if not name.exists()))
                with suppress(FileNotFoundError):  # its rows are about to be dropped
                    shutil.copy(self.path / "metrics.jsonl", aside / "metrics-so-far.jsonl")
                logger.warning("Continuing from step %d; moved %s to %s.", step, path, aside.name)

    def best_score(self) -> float | None:
        return next((checkpoint.score for checkpoint in ranked_checkpoints(self.path)), None)

    def prune(self, keep_last: int) -> None:
        best = [checkpoint.path for checkpoint in ranked_checkpoints(self.path)[:1]]
        for path in list_checkpoints(self.path)[:-keep_last]:
            if path not in best:  # renamed first, so that a kill leaves no half of it in sight
                shutil.rmtree(path.rename(path.with_name(f".partial-{path.name}")))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be written ({error.strerror}); free some space, then continue with "
            f"resume={path.parent}."
        ) from None


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        partial.write_text(text, "utf-8")
        sync(partial)
        partial.replace(path)


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        name = prefix + key
        flat.update(flatten(value, f"{name}.") if isinstance(value, dict) else {name: value})
    return flat


def _changes(saved: dict[str, Any], config: dict[str, Any], explicit: bool) -> Iterator[str]:
    def matches(key: str, patterns: list[str]) -> bool:
        return any(fnmatch(key, pattern) for pattern in patterns)

    before, now = flatten(saved), flatten(json.loads(json.dumps(config)))
    for key in before:
        if key not in now or before[key] == now[key]:
            continue
        if (key, now[key]) == ("optim.decay_steps", None) or (
            key == "init_from" and saved.get("resume")
        ):
            continue
        is_free = explicit if matches(key, _BY_REQUEST) else matches(key, _FREE.split())
        if key in _FIXED or not is_free:
            yield f"{key}={before[key]} (not {now[key]})"
