"""A run's directory: who may write to it, where it continues from, and which checkpoints stay."""

import logging
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from revformer.errors import CheckpointError
from revformer.training.checkpoints.files import set_aside, writing
from revformer.training.checkpoints.format import (
    Checkpoint,
    find_checkpoint,
    list_checkpoints,
    ranked_checkpoints,
    step_of,
)

logger = logging.getLogger(__name__)

METRICS = "metrics.jsonl"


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

    def starting_point(self, resume: Path | None) -> Checkpoint | None:
        """The checkpoint to continue from: the one named, or else this directory's newest."""
        own = list_checkpoints(self.path)
        if resume is None and not own:
            return None
        checkpoint = find_checkpoint(resume or self.path, needs="all")
        if own and not self.owns(checkpoint):
            source, checkpoint = checkpoint, find_checkpoint(self.path, needs="all")
            if not checkpoint.run_id.startswith(f"{source.run_id}-"):  # or it is this same branch
                raise CheckpointError(
                    f"{self.path} holds the checkpoints of another run; choose another directory."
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
        """Make room for the steps to come. What is in the way is set aside, never deleted."""
        metrics = self.path / METRICS
        with writing(self.path):
            for leftover in (self.path / "checkpoints").glob(".partial-*"):
                shutil.rmtree(leftover)
            if not list_checkpoints(self.path) and metrics.exists() and metrics.stat().st_size:
                logger.warning("Moved an earlier run's %s to %s.", metrics, set_aside(metrics).name)
            for path in list_checkpoints(self.path):
                if step_of(path) > step:
                    aside = set_aside(path)
                    with suppress(FileNotFoundError):  # its rows are about to be dropped
                        shutil.copy(metrics, aside / "metrics-so-far.jsonl")
                    logger.warning(
                        "Moved %s, which is past step %d, to %s.", path, step, aside.name
                    )

    def best(self, validation: dict[str, Any]) -> Checkpoint | None:
        alike = (c for c in ranked_checkpoints(self.path) if c.is_scored_like(validation))
        return next(alike, None)

    def prune(self, keep_last: int) -> None:
        """Keeps the best too: one for each set of examples that checkpoints were scored on."""
        best: list[Checkpoint] = []
        for checkpoint in ranked_checkpoints(self.path):
            if not any(checkpoint.is_scored_like(other.validation) for other in best):
                best.append(checkpoint)
        for path in set(list_checkpoints(self.path)[:-keep_last]) - {c.path for c in best}:
            with writing(path):  # renamed first, so that a kill leaves no half of it in sight
                shutil.rmtree(path.rename(path.with_name(f".partial-{path.name}")))
