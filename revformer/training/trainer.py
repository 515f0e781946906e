"""The training loop. The batch and the random numbers of a step depend on the seed and the step
alone, so neither the number of ranks nor validation nor a restart changes what is computed."""

import math
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from revformer.data.sampling import mix
from revformer.errors import DivergedError
from revformer.models.attention.favor import redraw_features
from revformer.models.decoding import evaluating
from revformer.torch_private import is_sharded, uncompiled_name
from revformer.training.checkpoints import tensors as state
from revformer.training.checkpoints.directory import RunDirectory
from revformer.training.checkpoints.format import (
    MODEL,
    OPTIMIZER,
    TOKENIZER,
    Checkpoint,
    checkpoint_path,
    find_checkpoint,
)
from revformer.training.config import TrainerConfig
from revformer.training.distributed.launch import launch
from revformer.training.distributed.parallel import ParallelModel
from revformer.training.distributed.signals import Interrupted, StopSignals
from revformer.training.distributed.world import World, is_launched, tuned_process
from revformer.training.optim import OptimConfig, build_optimizers
from revformer.training.reporting.metrics import Reporter
from revformer.training.reporting.wandb import WandbConfig, WandbLogger
from revformer.training.task import Task
from revformer.training.validation import validate


class Trainer:
    """Trains any model on any `Task`, on one process or many.

    Args:
        directory: Receives metrics.jsonl and checkpoints/. If it already holds checkpoints of
            this same run, training continues from the newest.
        settings: Further JSON values that define the run. They are saved and compared with it.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        directory: str | os.PathLike[str],
        config: TrainerConfig | None = None,
        optim: OptimConfig | None = None,
        *,
        seed: int = 0,
        wandb: WandbConfig | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.task, self.directory, self.seed = model, task, Path(directory), seed
        self.config, self.optim = config or TrainerConfig(), optim or OptimConfig()
        self._wandb, self._settings = wandb or WandbConfig(), dict(settings or {})

    def fit(self, resume: str | os.PathLike[str] | None = None) -> dict[str, float]:
        """Train up to `config.steps`, and return the last validation's metrics.

        On SIGTERM or Ctrl-C this saves a checkpoint and raises `SystemExit`.
        """
        if self.config.nproc > 1 and not is_launched():
            metrics = launch(partial(self.fit, resume), self.config.nproc, self.config.device)
            final = find_checkpoint(self.directory)
            state.load_model(self.model, final.tensors(MODEL), str(final.path))
            return metrics

        self._run, self._reporter = RunDirectory(self.directory), None
        self._world, finished = World.join(self.config.device), False
        with (
            tuned_process(self._world.device, self.config.threads, self.config.deterministic),
            StopSignals() as signals,
        ):
            try:
                self._set_up(None if resume is None else Path(resume))
                self._loop(signals)
                finished = True
            finally:
                if self._reporter:
                    self._reporter.close(failed=not finished)
                self._run.unlock()
        return self._metrics

    def _set_up(self, resume: Path | None) -> None:
        world = self._world
        self._precision = world.resolve_precision(self.config.precision)

        def claim() -> tuple[Checkpoint | None, float | None, str]:
            self._run.lock()
            start = self._run.starting_point(self._describe(), self.task.fingerprint, resume)
            self._run.clear_after(start.step if start else 0)
            return start, self._run.best_score(), self._run.run_id(start)

        start, self._best, self._run_id = world.on_first_rank(claim)
        self._step, self._metrics = (start.step, start.metrics) if start else (0, {})
        if self.optim.decay_steps is None:  # saved with the run, so that more steps make no jump
            end = start.config["optim"]["decay_steps"] if start else self.config.steps
            self.optim = replace(self.optim, decay_steps=end)

        if start:
            state.load_model(self.model, start.tensors(MODEL), str(start.path))
        self._parallel = ParallelModel(self.model.train(), world, self.config)
        self._optimizers = build_optimizers(self.model, self.optim, self._precision)
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=self._precision == "fp16")
        if start:
            state.load_optimizers(self.model, self._optimizers, start.tensors(OPTIMIZER))
            if start.scaler:
                self._scaler.load_state_dict(start.scaler)
        if self._parallel.needs_every_parameter and world.size > 2:
            self._settle_buckets()

        if world.rank == 0:
            done = self._step >= self.config.steps
            options = WandbConfig() if done else self._wandb
            wandb = WandbLogger(options, self.directory, self._run_id, self._describe())
            self._reporter = Reporter(self.directory, self._step, self.config.steps, wandb)
        size = sum(parameter.numel() for parameter in self.model.parameters())
        self._say(
            f"{self.directory}: {size:,} parameters, {world.size} x {world.device.type}, "
            f"{self._precision}" + (f", continuing from step {self._step}" if start else "")
        )

    def _loop(self, signals: StopSignals) -> None:
        config = self.config
        if self._step >= config.steps:
            self._metrics = self._metrics or self._validate()
            self._say(f"The run has finished at step {self._step}; raise trainer.steps to go on.")
        while self._step < config.steps:
            row, stop = self._train_step(signals)
            if self._reporter:
                self._reporter.progress(row)

            is_last = self._step == config.steps
            validating = is_last or self._is_due(config.eval_every)
            self._metrics = self._validate() if validating else {}
            score = self._metrics.get(self.task.objective)
            if score is not None and not math.isfinite(score):
                raise self._diverged(f"validation {self.task.objective} is {score}")
            sampling = is_last or (validating and self._wandb.mode != "disabled")
            sample = self._sample() if sampling else None
            row |= {f"val/{name}": value for name, value in self._metrics.items()}
            is_logged = validating or self._is_due(config.log_every) or row.get("train/skipped")
            if self._reporter and is_logged:
                self._reporter.log(row, sample)

            improved = score is not None and (self._best is None or score < self._best)
            self._best = score if improved else self._best
            if is_last or stop or improved or self._is_due(config.save_every):
                self._save(score)
            if is_last and sample:
                self._say(f"--- sample ---\n{sample}\n--------------")
            if stop:
                self._say(f"Saved step {self._step}; continue with resume={self.directory}")
                raise Interrupted(128 + stop)

    def _train_step(self, signals: StopSignals) -> tuple[dict[str, float], int]:
        """Return the row to log, and the number of a signal that any rank has received."""
        began, world = time.perf_counter(), self._world
        redraw_features(self.model, self._step)
        size = self.config.batch_size
        loss_sum, count = self._accumulate(range(self._step * size, (self._step + 1) * size))
        received = signals.received
        loss_sum, count, n_stopping, signal_sum = world.sum(
            [loss_sum, count, received > 0, received]
        )
        loss = loss_sum / max(count, 1)

        # The true count is known only now, so the backward passes divided by a nominal one.
        for optimizer in self._optimizers:
            self._scaler.unscale_(optimizer)
        grads = [p.grad for p in self.model.parameters() if p.grad is not None]
        factor = world.size * size * self.task.targets_per_example / max(count, 1)
        norm: Any = nn.utils.get_total_norm(grads)
        norm = float(norm.full_tensor() if is_sharded(norm) else norm) * factor
        lr = self.optim.learning_rate(self._step)
        self._step += 1

        is_finite = math.isfinite(loss) and math.isfinite(norm)
        if is_finite:
            factor *= min(1.0, self.optim.clip / (norm + 1e-6)) if self.optim.clip else 1.0
            for grad in grads if factor != 1 else ():
                grad.mul_(factor)
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
        elif not (math.isfinite(loss) and self._scaler.get_scale() > 1):
            raise self._diverged(f"the loss is {loss:.4g} and the gradient's norm {norm:.4g}")
        self.model.zero_grad()

        row = {"step": self._step, "train/loss": loss, "train/lr": lr, "train/grad_norm": norm}
        if self._scaler.is_enabled():
            row |= {
                "train/loss_scale": self._scaler.get_scale(),
                "train/skipped": int(not is_finite),
            }
            self._scaler.update()
            if not is_finite:
                self._say(f"step {self._step}: skipped, because the fp16 gradients overflowed")
        row["train/tokens_per_second"] = count / (time.perf_counter() - began)
        row["train/peak_memory_mib"] = world.peak_memory() / 2**20
        return row, round(signal_sum / max(n_stopping, 1))

    def _accumulate(self, examples: range) -> tuple[Any, Any]:
        """Run this rank's share of the examples forward and backward; return its loss and count."""
        world, parallel = self._world, self._parallel
        shares = list(world.deal(examples, self.config.micro_batch_size, parallel.is_sharded))
        nominal_count = self.config.batch_size * self.task.targets_per_example
        loss_sum = count_sum = torch.zeros((), dtype=torch.float64, device=world.device)
        for position, (number, indices, is_real) in enumerate(shares, 1):
            torch.manual_seed(mix(self.seed, self._step, number))
            batch = world.move(self.task.train_batch(indices))
            is_last = position == len(shares)
            with parallel.accumulating(is_last):
                with world.autocast(self._precision):
                    loss, count = self.task.loss(parallel.module, batch)
                if is_last:
                    parallel.check_all_used(loss)
                self._scaler.scale(loss * (is_real / nominal_count)).backward()
            if is_real:
                loss_sum, count_sum = loss_sum + loss.detach(), count_sum + count
        return loss_sum, count_sum

    def _settle_buckets(self) -> None:
        """DDP rearranges its buckets after one pass, and with them the order in which three or
        more ranks add up. A throwaway pass keeps the first step after a restart like any other."""
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        self._accumulate(range(1))
        self.model.zero_grad()
        for buffer, before in zip(self.model.buffers(), buffers, strict=True):
            buffer.copy_(before)

    def _validate(self) -> dict[str, float]:
        size, even = self.config.micro_batch_size, self._parallel.is_sharded
        return validate(self.model, self.task, self._world, size, self._precision, even)

    def _sample(self) -> str | None:
        if self._world.rank > 0 and not self._parallel.is_sharded:
            return None
        torch.manual_seed(self.seed)
        try:
            with evaluating(self.model):
                return self.task.sample(self.model)
        except Exception as error:  # the checkpoint that follows is worth more
            self._say(f"step {self._step}: no sample, because of {error!r}")
            return None

    def _save(self, score: float | None) -> None:
        keep = self._world.rank == 0
        tensors = {
            MODEL: state.gather(state.model_tensors(self.model), keep),
            OPTIMIZER: state.gather(state.optimizer_tensors(self.model, self._optimizers), keep),
        }

        def write() -> None:
            names = (uncompiled_name(name) for name, _ in self.model.named_parameters())
            if not all(tensors[MODEL][name].isfinite().all() for name in names):
                raise self._diverged("the weights are not finite")
            assert self._reporter is not None
            self._reporter.sync()
            tokenizer = getattr(getattr(self.model, "tokenizer", None), "definition", None)
            Checkpoint.write(
                checkpoint_path(self.directory, self._step),
                tensors,
                {TOKENIZER: tokenizer} if tokenizer else {},
                step=self._step,
                config=self._describe(),
                fingerprint=self.task.fingerprint,
                metrics=self._metrics,
                score=score,
                scaler=self._scaler.state_dict(),
                run_id=self._run_id,
            )
            self._run.prune(self.config.keep_last)

        self._world.on_first_rank(write)

    def _describe(self) -> dict[str, Any]:
        return self._settings | {
            "trainer": asdict(self.config),
            "optim": asdict(self.optim),
            "wandb": asdict(self._wandb),
            "seed": self.seed,
        }

    def _is_due(self, every: int) -> bool:
        return every > 0 and self._step % every == 0

    def _say(self, message: str) -> None:
        if self._reporter:
            self._reporter.say(message)

    def _diverged(self, symptom: str) -> DivergedError:
        return DivergedError(
            f"Training diverged at step {self._step}: {symptom}. Earlier checkpoints are intact; "
            "lower optim.lr or raise optim.warmup_steps."
        )
