"""The jobs of a sweep: each in its own processes, with its outcome in job.json."""

import json
import logging
import math
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from revformer.errors import CheckpointError, DivergedError, RevformerError, StreamOverflowError
from revformer.migrate import lift_job
from revformer.runs.config import RULES, RunConfig
from revformer.runs.layers import SWEEP, Layer, Rank
from revformer.runs.opening import open_task
from revformer.runs.registry import OpenTask
from revformer.runs.train import objective_of, run_task
from revformer.settings import flatten
from revformer.training.checkpoints.files import write_atomically
from revformer.training.checkpoints.format import as_json, list_checkpoints, newest_manifest
from revformer.training.checkpoints.identity import changed_settings
from revformer.training.distributed.slots import own_devices
from revformer.training.limits import Limits

logger = logging.getLogger(__name__)

FORMAT = 2
_MOST_IN_LABEL = 4  # settings


@dataclass(frozen=True)
class Job:
    directory: Path
    overrides: list[str]
    state: str = "interrupted"  # until it is finished, diverged or failed
    objective: str = ""
    score: float | None = None
    error: str | None = None

    @classmethod
    def read(cls, directory: Path) -> "Job | None":
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = lift_job(json.loads((directory / "job.json").read_text("utf-8")))
            if record.pop("format") == FORMAT:
                return cls(directory, **record)
        return None

    def write(self) -> None:
        record = {key: value for key, value in asdict(self).items() if key != "directory"}
        write_atomically(self.directory / "job.json", json.dumps({"format": FORMAT, **record}))


def run_job(
    configure: Callable[[], RunConfig], sweep: Path, directory: Path, overrides: list[str]
) -> float:
    """Return the job's objective, or inf if it fails: sweepers take that, but not NaN."""
    job, earlier = Job(directory, overrides), Job.read(directory)
    is_taken = earlier is not None and earlier.state == "finished"
    try:
        config = configure()
        opened = open_task(config, directory)
        job = replace(job, objective=objective_of(opened))
        if earlier and earlier.score is not None and _is_same(earlier, job, opened):
            print(f"{directory}: finished before, skipping", flush=True)
            return earlier.score
        if not is_taken:
            job.write()
        names = {
            "wandb.group": config.wandb.group or sweep.name,
            "wandb.name": config.wandb.name or f"{sweep.name}/{directory.name}",
        }
        with own_devices(config.trainer, sweep) as device:
            placed = opened.config.given(
                Layer(Rank.FACT, SWEEP, names | {"trainer.device": device})
            )
            score = run_task(opened._replace(config=placed), directory, isolated=True)
        replace(job, state="finished", score=score).write()
    except Exception as error:
        message = str(error) if isinstance(error, RevformerError) else traceback.format_exc()
        state = "diverged" if isinstance(error, DivergedError | StreamOverflowError) else "failed"
        logger.error("%s %s: %s", directory, state, message)
        if not is_taken:
            with suppress(CheckpointError):
                replace(job, state=state, error=message).write()
        return math.inf
    return score


def _is_same(earlier: Job, job: Job, opened: OpenTask) -> bool:
    """By the earlier job's last checkpoint or, if those have been deleted, by its overrides."""
    if (last := newest_manifest(job.directory)) is None:
        return earlier.overrides == job.overrides
    config = opened.config
    changes = changed_settings(last.config, as_json(asdict(config)), RULES, is_named=False)
    is_done = bool(Limits(config.trainer, opened.task).reached(last.step, last.seconds))
    return is_done and last.fingerprint == opened.task.fingerprint and not any(changes)


def list_jobs(sweep: Path) -> list[Job]:
    """Best first, and those without a score last."""
    jobs = filter(None, (Job.read(path.parent) for path in sweep.rglob("job.json")))
    return sorted(jobs, key=lambda job: (job.score is None, job.score, job.directory))


def job_labels(jobs: list[Job]) -> list[str]:
    """The overrides in which each job differs from another."""
    shared = set.intersection(*(set(job.overrides) for job in jobs)) if jobs else set()
    own = ([o for o in job.overrides if o not in shared] for job in jobs)
    return [" ".join(o[1:] if o.startswith("++") else o for o in overrides) for overrides in own]


def labels_by_settings(runs: list[Path]) -> dict[Path, str]:
    """The settings in which each run differs from another, or its path where they do not tell."""
    last = {run: newest_manifest(run) for run in runs}
    settings = {run: flatten(found.config, RULES) for run, found in last.items() if found}
    keys = sorted({key for own in settings.values() for key in own} - {"resume"})
    differing = [key for key in keys if len({str(own.get(key)) for own in settings.values()}) > 1]
    labels = {
        run: " ".join(f"{key}={own.get(key)}" for key in differing) for run, own in settings.items()
    }
    tell = len(differing) <= _MOST_IN_LABEL and len({*labels.values()}) == len(runs) > 1
    return labels if tell else {run: str(run) for run in runs}


def runs_in(path: Path) -> dict[Path, str]:
    """The runs below a sweep's or any other folder, each with a label. Empty for a run itself."""
    if (path / "metrics.jsonl").exists() or list_checkpoints(path):
        return {}
    jobs = list_jobs(path)
    labels = {job.directory: label for job, label in zip(jobs, job_labels(jobs), strict=True)}
    runs = sorted(file.parent for file in path.rglob("metrics.jsonl"))
    return {run: labels.get(run) or str(run.relative_to(path)) for run in runs}
