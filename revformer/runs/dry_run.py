"""Say what a run would take, whether it fits, and which settings would."""

import gc
import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from revformer.allocator import return_free_memory
from revformer.data.download import places_of
from revformer.data.files import find_files
from revformer.errors import ConfigError, RevformerError
from revformer.free_memory import format_size, free_memory
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.need import Need
from revformer.runs.opening import preview
from revformer.runs.registry import backbone_for, task_class
from revformer.runs.tasks.base import JoinedTask
from revformer.training.distributed.launch import threads_of_a_rank
from revformer.training.distributed.world import World, pick_device, tuned_process

logger = logging.getLogger(__name__)

ERROR = 0.15  # that the docs state, and that the tests and benchmarks hold
_LARGEST_CORPUS = 1 << 26  # bytes that a dry run reads


@dataclass(frozen=True)
class Estimate:
    """For one rank, in bytes and seconds."""

    device: str
    parameters: str
    state: float  # weights, gradients and the optimizer's
    activations: float
    process: float  # on the CPU, all else that is resident
    free: float | None
    read: float  # in a step, of weights that stay on disk
    seconds: float
    steps: int  # at most, or 0 if that is unknown
    advice: str  # for a run that does not fit

    @property
    def total(self) -> float:
        return self.state + self.activations + self.process

    def __str__(self) -> str:
        fits = "DOES NOT FIT in" if self.advice else "fits in"
        verdict = f", which {fits} the {format_size(self.free)} that are free" if self.free else ""
        whole = f", so {_duration(self.seconds * self.steps)} for {self.steps:,} steps"
        rows = {
            "weights, gradients, optimizer": format_size(self.state),
            "activations": format_size(self.activations) if self.activations else "not measured",
            "PyTorch and other libraries": self.process and format_size(self.process),
            "memory": format_size(self.total) + verdict,
            "read from disk in a step": self.read and f"{format_size(self.read)}, unless cached",
            "step time": self.seconds and _duration(self.seconds) + whole * bool(self.steps),
        }
        title = f"Dry run: {self.parameters} on {self.device}. Expected for each rank:"
        lines = (f"  {name:<31}{value}" for name, value in rows.items() if value)
        return "\n".join([title, *lines, self.advice]).rstrip()


def estimate(config: RunConfig, directory: Path | None = None) -> Estimate:
    if not getattr(task_class(config), "random_loss", None):
        raise ConfigError(
            f"The task {config.task.name} has no dry run; give it a static method "
            "random_loss(model, config, batch_size, length), or try trainer.steps=1."
        )
    config, length, epoch = _with_data(config, directory)
    trainer, device = config.trainer, pick_device(config.trainer.device)
    need = Need(config, length, device, int(os.environ.get("WORLD_SIZE", trainer.nproc)))
    is_cpu, free = device.type == "cpu", free_memory(device)
    free, resident = free and free // (trainer.nproc if is_cpu else 1), _resident() * is_cpu
    with tuned_process(
        device, trainer.threads or threads_of_a_rank(trainer.nproc), trainer.deterministic
    ):
        need = _placed(need, free)
        is_measured = free is None or need.state <= free or need.stand_in_bytes() <= free / 4
        activations = need.activations() if is_measured else 0
        advice = _advice(need, free) if free and need.state + activations > free else ""
        seconds = 0 if advice else need.seconds()
        process = _resident() * is_cpu
    ends = (
        trainer.steps,
        epoch * (trainer.max_epochs or 0),
        seconds and 60 * (trainer.max_minutes or 0) / seconds,
    )
    return Estimate(
        f"{need.ranks} x {device.type}, {need.precision}",
        need.parameters,
        *(need.state, activations, process, free and free + resident, need.bytes_read, seconds),
        int(min(filter(None, ends), default=0)),
        advice,
    )


def fitted(config: RunConfig, length: int, world: World) -> RunConfig:
    """`config`, with the weights on disk if rows of `length` tokens need that on any rank. A run
    that would not fit even so, and even if we err by `ERROR`, is refused."""
    precision = {"trainer.precision": world.resolve_precision(config.trainer.precision)}

    def check() -> bool:
        free = free_memory(world.device)
        need = Need(config.with_flags(precision), length, world.device, world.size)
        need = _placed(need, free)
        if free is not None and not _surely_fits(need, free):
            activations = need.activations() if need.state <= free else 0
            if need.state + (1 - ERROR) * activations > free:
                raise ConfigError(
                    f"This run needs about {format_size(need.state + activations)} on the "
                    f"{world.device.type}, and {format_size(free)} are free. " + _advice(need, free)
                )
        return need.config.model.weights == "disk"

    def check_if_possible() -> bool:
        """A stand-in may fail where the real model or a user's optimizer works."""
        try:
            return check()
        except RevformerError:
            raise
        except Exception:
            logger.debug("The run's memory could not be estimated.", exc_info=True)
            return config.model.weights == "disk"

    if not any(world.on_each_rank(check_if_possible)):
        return config.with_flags({"model.weights": "memory"})
    if config.model.weights == "auto" and world.rank == 0:
        logger.warning("This run would not fit in memory, so its frozen weights stay on disk.")
    return config.with_flags(backbone_for(config).on_disk())


def _placed(need: Need, free: float | None) -> Need:
    """Of the same run with its weights on disk, if that is asked for or needed."""
    if not (settings := backbone_for(need.config).on_disk()):
        return need
    if need.config.model.weights == "auto":
        if free is None or _surely_fits(need, free):
            return need
        room = free / (1 + ERROR) - need.state
        if room > 0 and need.activations() <= room:
            return need
    return need.given(settings)


def _surely_fits(need: Need, free: float) -> bool:
    """To measure would take longer than such a run needs to fail."""
    return need.state < free / 2 and math.prod(need.size) <= 4096


def _with_data(config: RunConfig, directory: Path | None) -> tuple[RunConfig, int, float]:
    """The config, the longest row, and the steps of an epoch. Our tasks read data that is small
    and at hand. Otherwise a large corpus is assumed."""
    if not issubclass(kind := task_class(config), JoinedTask):
        return config, config.data.seq_len, 0
    with suppress(RevformerError):
        files = find_files(config.data.path) if config.data.path else places_of(config.data)
        if sum(file.stat().st_size for file in files if file.is_file()) <= _LARGEST_CORPUS:
            task, config, *_ = preview(config, directory)
            assert isinstance(task, JoinedTask)
            return config, task.input.longest_row(), task.train_size() / config.trainer.batch_size
    return kind.completed(config, None, Scoring()), config.data.seq_len, 0


def _advice(need: Need, free: float) -> str:
    """For each way to hold the weights, the fewest further changes with which the run would fit."""
    config, (rows, length), offers = need.config, need.size, []
    keys, backbone = config.as_keys(), backbone_for(config)
    shorter = ((config.data.start_len or 256) * 2**n for n in reversed(range(23)))
    sizes = [(rows, length), (1, length), *((1, n) for n in shorter if n < length)]
    others = (way for way in backbone.leaner_weights() if not way.items() <= keys.items())
    for way in {}, *others:
        way = way | {"model.memory": "reversible"}
        lean = _placed(need.given(way), free)
        for size in sizes if (1 + ERROR) * lean.state < free else ():
            if (1 + ERROR) * (total := lean.state + lean.activations(size)) <= free:
                changes: dict[str, Any] = {k: x for k, x in way.items() if keys[k] != x}
                if keys["model.memory"] == "auto" and not keys["model.memory_budget"]:
                    del changes["model.memory"]  # which takes no more where memory is short
                changes |= {"trainer.micro_batch_size": 1} if size[0] < rows else {}
                changes |= {"data.seq_len": size[1]} if size[1] < length else {}
                typed = " ".join(f"{key}={value}" for key, value in changes.items())
                offers.append(f"\n  {typed}  ({format_size(total)})")
                break
    return f"These would fit:{''.join(offers)}" if offers else backbone.smaller_model()


def _resident() -> int:
    """What this process holds on the CPU while it has no tensors."""
    gc.collect()
    return_free_memory()
    return psutil.Process().memory_info().rss


def _duration(seconds: float) -> str:
    units = ("days", 86_400), ("h", 3600), ("min", 60), ("s", 0)
    name, length = next(unit for unit in units if seconds >= 2 * unit[1])
    return f"{seconds / (length or 1):.3g} {name}"
