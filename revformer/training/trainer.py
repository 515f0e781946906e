"""The training loop: where a run starts, and what happens between its steps."""

import logging
import math
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from revformer.allocator import return_free_memory
from revformer.drafts import replacing
from revformer.errors import InputTypeError
from revformer.models.causality import check_causal
from revformer.models.decoding import evaluating
from revformer.registry import find_part
from revformer.settings import Section, rules_of, unread_options
from revformer.torch_private import is_sharded
from revformer.training.callbacks import Session, callbacks_for, describe_size
from revformer.training.checkpoints.directory import RunDirectory
from revformer.training.checkpoints.format import (
    MODEL,
    OPTIMIZER,
    TOKENIZER,
    Checkpoint,
    as_json,
    checkpoint_path,
    find_checkpoint,
    list_checkpoints,
)
from revformer.training.checkpoints.identity import (
    identify,
    identify_optimizers,
    require_same_data,
    require_same_parts,
    require_same_settings,
)
from revformer.training.checkpoints.optimizer_state import (
    load_optimizers,
    optimizer_state,
    require_storable,
)
from revformer.training.checkpoints.shards import own_files
from revformer.training.checkpoints.tensors import load_weights, model_tensors
from revformer.training.compiling import compiling, uncompiled
from revformer.training.config import TrainerConfig
from revformer.training.distributed.launch import on_ranks
from revformer.training.distributed.sequence import check_sequence_ranks
from revformer.training.distributed.signals import Interrupted, StopSignals
from revformer.training.distributed.world import (
    World,
    explaining_timeouts,
    is_launched,
    tuned_process,
)
from revformer.training.limits import Limits, Progress
from revformer.training.optim.config import OptimConfig
from revformer.training.optim.optimizers import MakeOptimizers
from revformer.training.reporting.metrics import Reporter, Sink
from revformer.training.reporting.tensorboard import TensorBoardLogger, require_tensorboard
from revformer.training.reporting.wandb import WandbConfig, WandbLogger
from revformer.training.step import Stepper, diverged
from revformer.training.task import Task
from revformer.training.validation import validate

logger = logging.getLogger(__name__)

_WELL_ABOVE = 0.02  # of the best score, by which a run's last one is worth a remark


class Trainer:
    """Trains any model on any `Task`, on one process or many, and resumes exactly.

    Args:
        model: Any module. It has the trained weights afterwards.
        task: Supplies the batches and the loss.
        directory: Receives metrics.jsonl and checkpoints/. If it already holds checkpoints of this
            same run, training continues from the newest.
        config: The run's length, batch sizes and devices.
        optim: The optimizer and the schedule of its learning rate.
        optimizers: Makes one torch optimizer, or a list, from the model on its device. It replaces
            `optim.name`. Each group's own learning rate is the peak of the schedule in `optim`.
        seed: Decides the order of the examples and the random numbers of each step.
        wandb: Whether and where to log to wandb.
        settings: Further JSON values that define the run. They are saved and compared with it.

    Examples:
        >>> def loss(model, batch):
        ...     errors = model(batch[0]) - batch[1]
        ...     return errors.square().sum(), errors.numel()
        >>> data = torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randn(64, 1))
        >>> task = revformer.DatasetTask(data, data, loss)
        >>> config = revformer.TrainerConfig(steps=10)
        >>> metrics = revformer.Trainer(nn.Linear(8, 1), task, "linear", config).fit()
        linear: 9 parameters...
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        directory: str | os.PathLike[str],
        config: TrainerConfig | None = None,
        optim: OptimConfig | None = None,
        *,
        optimizers: MakeOptimizers | None = None,
        seed: int = 0,
        wandb: WandbConfig | None = None,
        settings: Mapping[str, Any] | Section | None = None,
    ) -> None:
        self.model, self.task, self.directory, self.seed = model, task, Path(directory), seed
        self.config, self.optim = config or TrainerConfig(), optim or OptimConfig()
        if optimizers is not None and not callable(optimizers):
            raise InputTypeError(
                "optimizers must be a function of the model, since ranks and devices have "
                "parameters of their own: lambda model: torch.optim.SGD(model.parameters(), 0.1)."
            )
        self._make_optimizers, self._wandb = optimizers, wandb or WandbConfig()
        # A whole config defines the model and the task too. Otherwise they speak for themselves.
        self._run_config = settings if isinstance(settings, Section) else None
        self._settings = asdict(settings) if isinstance(settings, Section) else dict(settings or {})

    def fit(
        self, resume: str | os.PathLike[str] | None = None, *, began: float | None = None
    ) -> dict[str, float]:
        """Train to the first of the config's limits, and return the last validation's metrics.

        On SIGTERM or Ctrl-C this saves a checkpoint and raises `SystemExit`.

        Args:
            resume: A run or a checkpoint to continue, if it is not in the directory.
            began: The `time.time()` from which `max_minutes` counts, if that is before this call.
        """
        self._began, self._limits = began or time.time(), Limits(self.config, self.task)
        if self.config.tensorboard:
            require_tensorboard()
        check_sequence_ranks(self.model, self.config.sequence_ranks)
        named = None if resume is None else Path(resume)
        fit = partial(self._fit, named, find_part("optimizer", self.optim.name, "optim.name"))
        metrics = on_ranks(fit, self.config)
        if self.config.nproc > 1 and not is_launched():  # other processes have trained copies
            last = named if named and not list_checkpoints(self.directory) else self.directory
            load_weights(self.model, find_checkpoint(last))
        return metrics

    @property
    def best_score(self) -> float | None:
        """The objective of the run's best checkpoint, which `revformer.load` opens."""
        has_checkpoints = list_checkpoints(self.directory)
        return find_checkpoint(self.directory, True, "settings").score if has_checkpoints else None

    def _fit(self, resume: Path | None, optimizer_kind: Any) -> dict[str, float]:
        config, self._run = self.config, RunDirectory(self.directory)
        world = World.join(config.device, config.timeout)
        self._world = world.with_sequence_ranks(config.sequence_ranks, config.timeout)
        self._reporter: Reporter | None = None
        kind, finished = self._make_optimizers or optimizer_kind, False
        self._callbacks = callbacks_for(Session(self.model, self._world, config, self.optim, kind))
        self._identity = self._identify()
        with (
            tuned_process(self._world.device, self.config.threads, self.config.deterministic),
            compiling(self.config.compile),
            StopSignals() as signals,
            explaining_timeouts(config.timeout),
            ExitStack() as scopes,
        ):
            try:
                for callback in self._callbacks.values():
                    scopes.enter_context(callback.training())
                self._set_up(resume, optimizer_kind)
                with self.task._planned(self.seed, self._stepper.upcoming(self._progress)):
                    self._loop(signals)
                finished = True
            finally:
                if self._reporter:
                    self._reporter.close(failed=not finished)
                self._run.unlock()
        return self._metrics

    def _set_up(self, resume: Path | None, optimizer_kind: Any) -> None:
        """Nothing in the directory changes before it is known to be this run's."""
        world, is_named = self._world, resume is not None
        model_tensors(self.model)  # these two refuse what could not be saved
        self._describe()
        check_causal(self.model)
        self._validation = {
            "eval_tokens": self.config.eval_tokens,
            "examples": self.task.val_size(),
            "objective": self.task.objective,
        }

        def claim() -> Checkpoint | None:
            self._run.lock()
            if start := self._run.starting_point(resume):
                sections = filter(None, [self._run_config, self.config, self.optim, self._wandb])
                rules = {k: r for s in sections for k, r in rules_of(type(s)).items()}
                require_same_settings(start, self._describe(), rules, is_named)
                require_same_data(start, self.task.fingerprint)
                require_same_parts(start, self._identity, is_named)
            return start

        start = world.on_first_rank(claim)
        done = (start.step, start.seconds) if start else (0, 0.0)
        self._progress = Progress(self._limits, *done, self._began)
        self._metrics = start.metrics if start else {}
        self._saved = start if start and self._run.owns(start) else None  # of the current step
        load = partial(load_weights, self.model, start) if start else lambda: None
        make = self._make_optimizers or (lambda model: optimizer_kind(model, self.optim))
        parts = self.model, self.task, world, self.config, self.optim
        self._stepper = stepper = Stepper(*parts, make, self.seed, load)
        self._optimizer_identity = {"optimizers": "own" if self._make_optimizers else "optim.name"}
        if self._make_optimizers:  # the config says nothing of them
            self._optimizer_identity |= identify_optimizers(stepper.optimizers.as_built)
        require_storable(self.model, stepper.optimizers)
        if start:
            require_same_parts(start, {} if is_named else self._optimizer_identity, is_named)
            load_optimizers(self.model, stepper.optimizers, start)
            stepper.fraction_bits = start.fraction_bits
            for name, state in start.callbacks.items():
                self._callbacks[name].state = dict(state)
            if start.scaler:
                stepper.scaler.load_state_dict(start.scaler)

        def open_directory() -> tuple[Checkpoint | None, str]:
            self._run.clear_after(self._step)
            options = WandbConfig() if self._progress.reached else self._wandb
            run_id = self._run.run_id(start)
            sinks: list[Sink] = [WandbLogger(options, self.directory, run_id, self._describe())]
            if self.config.tensorboard:
                sinks.append(TensorBoardLogger(self.directory))
            self._reporter = Reporter(self.directory, self._progress, sinks)
            return self._run.best(self._validation), run_id

        best, self._run_id = world.on_first_rank(open_directory)
        self._best = best.score if best else None
        self._progress.best_step = best.step if best else None
        self._progress.validated_step = self._step if self._metrics else 0
        size = describe_size(self.model, self._callbacks.values())
        self._say(
            f"{self.directory}: {size}, {world.size} x {world.device.type}, "
            f"{stepper.precision}" + (f", continuing from step {self._step}" if start else "")
        )
        if world.rank == 0:
            _warn_of_idle_ranks(self.config, world)

    def _loop(self, signals: StopSignals) -> None:
        config, first = self.config, self._step + 1
        if self._step and not self._metrics and self._is_validated():
            self._validate()  # the run ended between its save and its validation
        elif config.eval_at_start and not self._step and self._best is None:
            self._validate()  # so that the run cannot end worse than it began
        if limit := self._progress.reached:
            self._say(f"The run has finished at step {self._step}; raise {limit} to go on.")
            return
        self._stepper.settle_buckets(self._step)
        while not self._progress.reached:
            moment = self._progress, self._stepper.optimizers
            done = [*filter(None, (c.before_step(*moment) for c in self._callbacks.values()))]
            row, stop = self._stepper.take(self._progress, signals)
            row |= {event.key: 1 for event in done}
            self._metrics, self._saved = {}, None
            events = [*(event.message for event in done), *_events(row)]
            if self._step == 1 and self._progress.reached == "trainer.max_minutes":
                events.append("the start has used up trainer.max_minutes; raise it to go on")
            if self._step == first:  # most optimizers make their state in their first step
                require_storable(self.model, self._stepper.optimizers)
            if self._reporter and (
                events or stop or self._is_validated() or self._is_due(config.log_every)
            ):
                self._reporter.log(row)
            # The save comes first, so that no trouble with anything else can cost it.
            if self._progress.reached or stop or self._is_due(config.save_every):
                self._save()
            for event in events:
                self._say(f"step {self._step}: {event}")
            if self._reporter:
                self._reporter.progress(row, self.task.progress_unit)
                if self._step == first:
                    self._warn_of_unread_options()
            if stop:
                self._say(f"Saved step {self._step}; continue with resume={self.directory}")
            if stop or self._is_validated():
                self._validate()
            if (is_last := bool(self._progress.reached)) and not self._saved:  # out of patience
                self._save(**self._scores())
            if self._saved:
                self._world.on_first_rank(partial(self._run.prune, config.keep_last))

            is_shown = is_last or (self._is_validated() and self._wandb.mode != "disabled")
            sample = self._sample() if is_shown and config.sample else None
            if self._reporter:
                self._reporter.publish(sample)
            if is_last and sample:
                self._say(f"--- sample ---\n{sample}\n--------------")
            if stop:
                raise Interrupted(128 + stop)
        if self._reporter:
            self._say(self._summary())

    def _summary(self) -> str:
        ending = f"Reached {self._progress.reached} at step {self._step}."
        score, objective = self._metrics.get(self.task.objective), self.task.objective
        if score is None or self._best is None:
            return ending
        if score - self._best <= _WELL_ABOVE * abs(self._best):
            return ending
        return (
            f"{ending} It ends at val/{objective} {score:.4g}, well above the {self._best:.4g} of "
            f"step {self._progress.best_step}. The commands open that step, unless you add --last."
        )

    def _validate(self) -> None:
        """Score this step, and give the scores to its row and its checkpoint."""
        stepper, world = self._stepper, self._world
        how = self.config, stepper.precision, stepper.parallel.is_sharded
        with uncompiled(self.config.compile):
            found = validate(self.model, self.task, world, *how)
        self._metrics = metrics = {k: x for k, x in found.items() if isinstance(x, int | float)}
        score = metrics.get(self.task.objective)
        if score is not None and not math.isfinite(score):
            if self._saved:  # so that `resume` takes the last good one
                world.on_first_rank(partial(self._run.clear_after, self._step - 1))
            raise diverged(
                self._step, f"validation {self.task.objective} is {score}", stepper.precision
            )
        if self._reporter and metrics:
            self._reporter.log({"step": self._step} | {f"val/{k}": v for k, v in metrics.items()})
            self._reporter.sync()
        is_best = score is not None and (self._best is None or score <= self._best)
        if is_best:
            self._best, self._progress.best_step = score, self._step
        self._progress.validated_step = self._step
        if (saved := self._saved) and metrics:
            world.on_first_rank(partial(saved.add_scores, **self._scores()))
        elif is_best:
            self._save(**self._scores())

    def _scores(self) -> dict[str, Any]:
        """Of the current step, as its checkpoint holds them."""
        score = self._metrics.get(self.task.objective)
        return {"metrics": self._metrics, "score": score, "validation": self._validation}

    def _sample(self) -> str | None:
        if self._world.rank > 0 and not self._stepper.parallel.is_sharded:
            return None
        if self._world.device.type == "cpu":
            return_free_memory()
        try:
            torch.manual_seed(self.seed % 2**64)
            with evaluating(self.model), uncompiled(self.config.compile):
                sample = self.task.sample(self.model)
            if hasattr(sample, "save") and self._world.rank == 0:  # an image
                with replacing(path := self.directory / "sample.png") as draft:
                    sample.save(draft, "PNG")
                return str(path)
            return sample if isinstance(sample, str) else None
        except Exception as error:  # the run is worth more
            self._say(f"step {self._step}: no sample, because of {error!r}")
            return None

    def _save(self, **scores: Any) -> None:
        stepper, world = self._stepper, self._world
        optimizer_tensors, optimizer = optimizer_state(self.model, stepper.optimizers)
        tensors = {MODEL: model_tensors(self.model), OPTIMIZER: optimizer_tensors}

        def prepare() -> None:
            parameters: Any = stepper.optimizers.parameters
            weights = (p.to_local() if is_sharded(p) else p for p in parameters)
            if not all(map(_is_finite, weights)):
                raise diverged(self._step, "the weights are not finite")
            if self._reporter:
                self._reporter.sync()

        world.on_each_rank(prepare)
        tokenizer = getattr(self.model, "tokenizer", None)
        is_named = self._run_config and getattr(tokenizer, "comes_with_model", False)
        definition = None if is_named else getattr(tokenizer, "definition", None)
        # Attributes that training changes, such as counters, do not identify a run.
        identity = dict(sorted(self._identity.items() & self._identify().items()))
        self._saved = Checkpoint.write(
            checkpoint_path(self.directory, self._step),
            world,
            own_files(tensors, world, stepper.parallel.is_sharded),
            {TOKENIZER: definition} if definition else {},
            step=self._step,
            seconds=self._progress.seconds,
            callbacks={name: dict(c.state) for name, c in self._callbacks.items() if c.state},
            config=self._describe(),
            origins=self._run_config.origins() if self._run_config else {},
            fingerprint=self.task.fingerprint,
            identity=identity | self._optimizer_identity,
            scaler=stepper.scaler.state_dict(),
            optimizer=optimizer,
            fraction_bits=stepper.fraction_bits,
            run_id=self._run_id,
            **{"metrics": {}, "score": None} | scores,
        )
        require_storable(self.model, stepper.optimizers)  # only now, so that the weights are kept

    def _identify(self) -> dict[str, str]:
        if self._run_config:
            return {"source": "a config"}
        return {"source": "Python"} | identify(self.model, self.task)

    def _describe(self) -> dict[str, Any]:
        sections = {"trainer": self.config, "optim": self.optim, "wandb": self._wandb}
        own = {name: asdict(section) for name, section in sections.items()}
        return as_json(self._settings | own | {"seed": self.seed})

    def _warn_of_unread_options(self) -> None:
        if unread := ", ".join(unread_options(self._run_config or self.optim)):
            logger.warning("No part has read %s so far; is that spelt right?", unread)

    def _is_due(self, every: int) -> bool:
        return every > 0 and self._step % every == 0

    @property
    def _step(self) -> int:
        return self._progress.step

    def _is_validated(self) -> bool:
        is_due = bool(self._progress.reached) or self._is_due(self.config.eval_every)
        return is_due or any(c.needs_validation(self._progress) for c in self._callbacks.values())

    def _say(self, message: str) -> None:
        if self._reporter:
            self._reporter.say(message)


def _warn_of_idle_ranks(config: TrainerConfig, world: World) -> None:
    if config.nproc not in (1, world.size, int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
        logger.warning(
            "trainer.nproc=%d has no effect: this process was started as one of %d ranks. To have "
            "them started for you, run it without torchrun or srun, and unset RANK.",
            *(config.nproc, world.size),
        )
    if (count := -(-config.batch_size // config.micro_batch_size)) < world.replicas:
        fitting = config.batch_size // world.replicas
        logger.warning(
            "A step has %d micro-batches, so %d of %d ranks are idle; set %s.",
            *(count, world.size - count * world.sequence_ranks, world.size),
            f"trainer.micro_batch_size={fitting}" if fitting else "a larger trainer.batch_size",
        )


def _is_finite(weight: Tensor) -> bool:
    """Without a temporary of its size."""
    values = torch.view_as_real(weight) if weight.is_complex() else weight
    return not values.numel() or all(x.isfinite() for x in values.detach().aminmax())


def _events(row: dict[str, float]) -> list[str]:
    """What was unusual about a step. Such a step is always logged."""
    events = ["skipped, because the fp16 gradients overflowed"] if row.get("train/skipped") else []
    if (bits := row.get("train/fraction_bits")) is not None:
        events.append(
            f"a stream overflowed, so the step was taken again with fraction_bits={bits}, which "
            f"widens the range to ±{2 ** (31 - bits):,}"
        )
    return events
