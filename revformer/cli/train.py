"""The Hydra application behind `python -m revformer.train`."""

import hashlib
import logging
import math
import os
import re
import secrets
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from revformer.cli.composition import as_yaml, register_schema, to_run_config
from revformer.cli.console import run_command, table
from revformer.cli.overrides import CONF, key_of, prepare_arguments, without_cfg_job
from revformer.cli.sweeps import (
    draws_its_jobs,
    gpus_for_a_job,
    keep_earlier_results,
    keep_visible_gpus,
)
from revformer.errors import ConfigError, RevformerError
from revformer.runs.dry_run import estimate
from revformer.runs.opening import preview
from revformer.runs.sweep import Job, job_labels, list_jobs, run_job
from revformer.runs.train import run
from revformer.training.checkpoints.format import is_checkpoint
from revformer.training.distributed.world import World, is_first_rank, is_launched
from revformer.training.reporting.metrics import printable

_tidying = ExitStack()


def main() -> None:
    run_command(_run_hydra)


def _run_hydra() -> None:
    sys.argv[1:] = prepare_arguments(sys.argv[1:])
    if shown := without_cfg_job(sys.argv[1:]):
        sys.argv[1:], package = shown
    register(sys.argv[1:])
    keep_visible_gpus()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, where it would print and exit
    try:
        with _tidying:
            hydra.main(str(CONF), "config", version_base="1.3")(
                _showing(package) if shown else job
            )()
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = str(error.__cause__ or "").partition("\n")[0]
        message = (
            str(error).partition("Config search path")[0].partition("\n    full_key")[0].strip()
        )
        raise ConfigError(message if cause in message else f"{message}: {cause}") from None


def register(arguments: list[str]) -> None:
    """Give Hydra the schema, the names of the default directories, and a count of GPUs."""
    register_schema()
    resolvers: dict[str, Any] = {
        "run_directory": partial(_run_directory, _fresh_directory()),
        "gpus": partial(gpus_for_a_job, arguments),
        "sweep_directory": partial(str, _sweep_directory(arguments)),
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(f"revformer.{name}", resolver, replace=True)


def job(composed: DictConfig) -> float:
    """Train, and return the validation metric, which Hydra's sweepers minimise."""
    context, (overrides, directory) = HydraConfig.get(), _command()
    if context.mode == RunMode.MULTIRUN and not composed.dry_run:
        keep_visible_gpus()
        earlier = Job.read(directory)
        if earlier and earlier.overrides != overrides and draws_its_jobs(context):
            directory = directory.with_name(f"{directory.name}-{_digest(overrides)}")
            directory.mkdir(exist_ok=True)
        configure = partial(to_run_config, composed, overrides, directory)
        return run_job(configure, Path(context.sweep.dir).absolute(), directory, overrides)
    try:
        config = to_run_config(composed, overrides, directory)
        if config.dry_run:
            if is_first_rank():
                print(estimate(config, directory), flush=True)
            return math.nan
        if not is_launched():
            return run(config, directory)
        world = World.join(config.trainer.device, config.trainer.timeout)
        return run(config, world.gather(directory)[0])
    except RevformerError as error:  # past Hydra, which would first print all the overrides
        raise SystemExit(f"error: {error}") from None
    finally:
        if context.mode == RunMode.MULTIRUN:
            _remove_if_empty(directory)


def _showing(package: str) -> Callable[[DictConfig], None]:
    """For `--cfg job`, where Hydra would print only what has been stated."""

    def show(composed: DictConfig) -> None:
        logging.disable()  # some libraries log to stdout when they are imported
        overrides, directory = _command()
        try:
            config, lines = to_run_config(composed, overrides, directory), []
            try:
                config = preview(config, directory).config
            except Exception as error:  # a user's task may raise anything
                lines = [f"# Without what follows from the data: {' '.join(str(error).split())}"]
            print(printable("\n".join([*lines, *as_yaml(config, package)])))
        except RevformerError as error:
            raise SystemExit(f"error: {error}") from None

    return show


def _command() -> tuple[Any, Path]:
    """The overrides of this job, and its directory."""
    context = HydraConfig.get()
    overrides = OmegaConf.to_container(context.overrides.task, resolve=False)
    return overrides, Path(context.runtime.output_dir)


class Directories(Callback):
    """Makes the directory that Hydra is about to make, and at the end removes what stayed empty.

    Hydra makes one for a dry run, for each rank of torchrun, and for a run that cannot start.
    """

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._make(Path(config.hydra.run.dir), "hydra.run.dir")

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        sweep = Path(config.hydra.sweep.dir).absolute()
        if self._make(sweep, "hydra.sweep.dir") and config.dry_run:
            _tidying.callback((sweep / "multirun.yaml").unlink, missing_ok=True)

    def _make(self, directory: Path, key: str) -> bool:
        """Returns whether it is new."""
        directory = directory.absolute()
        new = [path for path in (directory, *directory.parents) if not os.path.exists(path)]
        for path in reversed(new):
            _tidying.callback(_remove_if_empty, path)
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SystemExit(
                f"error: {str(directory)[:200]} cannot be written ({error.strerror}); choose "
                f"another {key}."
            ) from None
        return bool(new)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


class SweepReport(Callback):
    """Ends a sweep with its ranked table. Hydra turns a callback's errors into warnings."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if is_launched():
            raise SystemExit(
                "error: A sweep cannot run under torchrun or srun; use -m with trainer.nproc."
            )
        keep_earlier_results(Path(config.hydra.sweep.dir))

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        sweep = Path(config.hydra.sweep.dir)
        if not (jobs := list_jobs(sweep)):
            return
        rows = [
            [rank if job.score is not None else None, job.score, job.state, job.directory, label]
            for rank, (job, label) in enumerate(zip(jobs, job_labels(jobs), strict=True), 1)
        ]
        objective = jobs[0].objective or "loss"
        metric = objective if "/" in objective else f"val/{objective}"
        print(table(["rank", metric, "state", "directory", "overrides"], rows), flush=True)
        if jobs[0].score is None:
            raise SystemExit(f"error: No job in {sweep} has finished; see the errors above.")


def _run_directory(fresh: str, resume: str | None) -> str:
    if resume is None:
        return fresh
    path = Path(resume).expanduser().absolute()
    if not os.path.isdir(path):
        return fresh
    folder = path.parent if is_checkpoint(path) else path
    if folder.name == "checkpoints":
        return str(folder.parent)
    return fresh if is_checkpoint(path) else str(path)


def _fresh_directory() -> str:
    """A job that its scheduler starts again gets the same name, and so finds its checkpoints."""
    env = os.environ
    # In an interactive allocation, one job id covers many runs; only sbatch jobs are requeued.
    if "SLURM_JOB_ID" in env and env.get("ENVIRONMENT") == "BATCH":
        return f"outputs/slurm-{env['SLURM_JOB_ID']}-{_digest(sys.argv[1:])}"
    if int(env.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0 and "TORCHELASTIC_RUN_ID" in env:
        return f"outputs/torchrun-{_digest([env['TORCHELASTIC_RUN_ID'], *sys.argv[1:]])}"
    return f"outputs/{time.strftime('%Y-%m-%d/%H-%M-%S')}-{secrets.token_hex(2)}"


def _sweep_directory(arguments: list[str]) -> str:
    """The same command gives the same directory, so starting a sweep again continues it."""
    overrides = [a for a in arguments if "=" in a and not key_of(a).startswith("hydra/launcher")]
    overrides = [a for a in overrides if not key_of(a).startswith("hydra.launcher")]
    swept = [key_of(a).rpartition(".")[2] for a in overrides if "," in a]
    swept += [a.partition("=")[2] for a in overrides if key_of(a) == "sweep"]
    name = re.sub(r"[^\w-]", "_", "-".join(swept), flags=re.ASCII)[:40] or "sweep"
    return f"multirun/{name}-{_digest(overrides)}"


def _digest(arguments: list[str]) -> str:
    return hashlib.sha256(repr(arguments).encode()).hexdigest()[:8]
