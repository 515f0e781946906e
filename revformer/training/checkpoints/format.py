"""A checkpoint on disk: JSON and safetensors, which run no code. See docs/formats.md."""

import json
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from revformer.data.files import file_digest, json_digest
from revformer.drafts import publish, sync
from revformer.errors import CheckpointError, InputTypeError
from revformer.migrate import checksummed, lift_checkpoint
from revformer.training.checkpoints.files import write_atomically
from revformer.training.checkpoints.shards import StoredTensor, stored_tensors
from revformer.training.distributed.world import World

logger = logging.getLogger(__name__)

FORMAT = 4
MANIFEST, MODEL, OPTIMIZER = "checkpoint.json", "model.safetensors", "optimizer.safetensors"
TOKENIZER = "tokenizer.json"

Needs = Literal["settings", "model", "all"]


class DamagedCheckpointError(CheckpointError):
    """Another checkpoint of the same run may still be whole."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    config: dict[str, Any]
    fingerprint: str
    metrics: dict[str, float]  # of the validation at this step, if there was one
    score: float | None  # the task's objective among them
    scaler: dict[str, Any]
    run_id: str
    files: dict[str, str]  # the SHA-256 of each
    identity: dict[str, str]  # of a model and task from Python
    optimizer: dict[str, Any]  # its state, apart from tensors
    fraction_bits: int | None  # if training has widened the streams
    validation: dict[str, Any] = field(default_factory=dict)  # what decides the scored examples
    seconds: float = 0.0  # that the run has taken, over all its starts
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)  # the state of each
    origins: dict[str, str] = field(default_factory=dict)  # of the values in `config`, by key

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        def optimizer_tensors() -> Collection[str]:
            with suppress(OSError, SafetensorError):  # only a resume needs the file, and checks it
                return stored_tensors([path / OPTIMIZER])
            return ()

        try:
            manifest = json.loads((path / MANIFEST).read_text("utf-8"))
            is_newer = type(version := manifest["format"]) is int and version > FORMAT
            if manifest["sha256"] != json_digest(checksummed(manifest)):
                doubt = f"; if it really has format {version}, upgrade revformer" * is_newer
                raise ValueError(f"its checksum is wrong{doubt}")
            if not is_newer:
                manifest = lift_checkpoint(manifest, optimizer_tensors)
                return cls(path, **{k: manifest[k] for k in manifest.keys() - {"format", "sha256"}})
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise _damaged(path, f"{MANIFEST} cannot be read ({error})") from None
        raise CheckpointError(
            f"{path} has format {version}, and this revformer reads up to {FORMAT}; upgrade it."
        )

    @property
    def is_from_config(self) -> bool:
        """Otherwise its model and task were built in Python, and `config` does not define them."""
        return self.identity["source"] == "a config"

    @classmethod
    def write(
        cls,
        path: Path,
        world: World,
        tensors: Mapping[str, dict[str, Tensor]],
        texts: Mapping[str, str],
        **manifest: Any,
    ) -> "Checkpoint":
        """All ranks call this, each with the files of `tensors` that are its own.

        They write aside and sync, and then rank 0 renames, so `path` is either absent or whole.
        """
        draft = path.with_name(f".partial-{path.name}")

        def write_own() -> dict[str, str]:
            own = texts if world.rank == 0 else {}
            with _writing(path):
                draft.mkdir(parents=True, exist_ok=True)
                for name, text in own.items():
                    (draft / name).write_bytes(text.encode())
                for name, contents in tensors.items():
                    save_file(contents, draft / name)
                for name in *tensors, *own:
                    sync(draft / name)
                return {name: file_digest(draft / name) for name in (*tensors, *own)}

        def finish() -> None:
            with _writing(path):
                (draft / MANIFEST).write_text(_manifest_text(manifest), "utf-8")
                for name in manifest["files"]:  # safetensors makes its own private to the user
                    shutil.copymode(draft / MANIFEST, draft / name)
                publish(draft, path)

        try:
            parts = world.on_each_rank(write_own)
            manifest["files"] = {name: digest for part in parts for name, digest in part.items()}
            world.on_first_rank(finish)
        except CheckpointError:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        return cls(path, **manifest)

    def add_scores(self, **scores: Any) -> None:
        """A step is saved before it is validated, so that no trouble there can cost it."""
        manifest = {name: value for name, value in vars(self).items() if name != "path"}
        write_atomically(self.path / MANIFEST, _manifest_text(manifest | scores))

    def is_scored_like(self, validation: Mapping[str, Any]) -> bool:
        shared = self.validation.keys() & validation.keys()
        return all(self.validation[key] == validation[key] for key in shared)

    def verify(self, needs: Needs) -> "Checkpoint":
        skipped = {"settings": ("model", "optimizer"), "model": ("optimizer",), "all": ()}[needs]
        for name, digest in self.files.items():
            if name.startswith(skipped):
                continue
            if not (self.path / name).is_file():
                raise _damaged(self.path, f"{name} is missing")
            if file_digest(self.path / name) != digest:
                raise _damaged(self.path, f"{name} does not match its checksum")
        return self

    def tensors(self, name: str) -> dict[str, StoredTensor]:
        """Those of `MODEL` or of `OPTIMIZER`, none of which is read yet."""
        files = sorted(file for file in self.files if file.startswith(name.partition(".")[0]))
        return stored_tensors([self.path / file for file in files])


def as_json(values: Any) -> Any:
    """As they come back from a checkpoint: arrays as numbers or lists, and paths as text."""

    def convert(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if not hasattr(value, "tolist"):
            raise InputTypeError(
                f"A {type(value).__name__} cannot be saved with a run; make settings and metrics "
                "of numbers, strings, lists and dicts."
            )
        return value.tolist()

    return json.loads(json.dumps(values, default=convert))


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    paths = (run / "checkpoints").glob("step-*")
    return sorted((p for p in paths if re.fullmatch(r"step-\d+", p.name)), key=step_of)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def ranked_checkpoints(run: Path) -> list[Checkpoint]:
    """The validated ones, best first. Not all need have been scored on the same examples."""
    scored = []
    for path in list_checkpoints(run):
        with suppress(DamagedCheckpointError):
            if (checkpoint := Checkpoint.read(path)).score is not None:
                scored.append(checkpoint)
    return sorted(scored, key=lambda checkpoint: (checkpoint.score, -checkpoint.step))


def newest_manifest(run: Path) -> Checkpoint | None:
    """The newest checkpoint whose settings can be read. Its other files are not checked."""
    for path in reversed(list_checkpoints(run)):
        with suppress(DamagedCheckpointError):
            return Checkpoint.read(path)
    return None


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).exists() or (path / MODEL).exists()


def find_checkpoint(path: Path, best: bool = False, needs: Needs = "model") -> Checkpoint:
    """The checkpoint at `path` or, in a run directory, the newest or `best` one that is whole.

    If none has been validated, the newest counts as the best. Only the files that the caller
    `needs` are read and checked.
    """
    if is_checkpoint(path):
        return Checkpoint.read(path).verify(needs)
    run = path.parent if path.name == "checkpoints" and not list_checkpoints(path) else path
    candidates = list_checkpoints(run)[::-1]
    if not candidates:
        state = "holds no checkpoint" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {state}; give a run directory or one of its checkpoints.")
    if best and (ranked := ranked_checkpoints(run)):
        newest = max(ranked, key=lambda checkpoint: checkpoint.step)
        scored = [c.path for c in ranked if c.is_scored_like(newest.validation)]
        candidates = scored + [other for other in candidates if other not in scored]
    for candidate in candidates[:-1]:
        try:
            return Checkpoint.read(candidate).verify(needs)
        except DamagedCheckpointError as error:
            logger.warning("%s Trying the one before it.", error)
    return Checkpoint.read(candidates[-1]).verify(needs)


def open_checkpoint(path: Path, best: bool = True, needs: Needs = "model") -> Checkpoint:
    """As `find_checkpoint`, and logs which it is. That is a warning if a newer one exists."""
    found = find_checkpoint(path := path.expanduser(), best, needs)
    if found.path != path:
        last = list_checkpoints(found.path.parents[1])[-1]
        objective = found.validation.get("objective", "score")
        which = (
            f"the best by val/{objective} ({found.score:.6g})"
            if best and found.score is not None
            else "the newest"
        )
        other = f" The newest is step {step_of(last)}." * (last != found.path)
        logger.log(
            logging.WARNING if other else logging.INFO, "Opened %s, %s.%s", found.path, which, other
        )
    return found


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"The checkpoint {path} cannot be written ({error}). Earlier ones are intact: free "
            f"some space, then continue with resume={path.parent.parent}."
        ) from None


def _damaged(path: Path, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {path} is damaged: {reason}.")


def _manifest_text(manifest: dict[str, Any]) -> str:
    manifest = as_json({"format": FORMAT} | manifest)
    return json.dumps(manifest | {"sha256": json_digest(manifest)}, indent=2)
