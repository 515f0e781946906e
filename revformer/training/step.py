"""One optimizer step. Its batch and its random numbers depend on the seed and its number alone,
so neither the number of ranks nor validation nor a restart changes its gradients."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from revformer.data.sampling import mix
from revformer.errors import DivergedError
from revformer.models.head import skipping_no_rows
from revformer.reversible.auxiliary import auxiliary_losses
from revformer.reversible.guards import DeferredChecks, deferring_checks
from revformer.torch_private import foreach, is_sharded
from revformer.training.config import TrainerConfig
from revformer.training.distributed.parallel import ParallelModel
from revformer.training.distributed.sequence import agree_on_budget, sharing_sequences
from revformer.training.distributed.signals import StopSignals
from revformer.training.distributed.world import World
from revformer.training.graphs import GraphedPass, uses_graphs
from revformer.training.limits import Progress
from revformer.training.micro_batches import micro_batches
from revformer.training.optim.config import OptimConfig
from revformer.training.optim.optimizers import MakeOptimizers, Optimizers
from revformer.training.overflow import handle_failed_checks, refit
from revformer.training.rollback import mark
from revformer.training.task import Task, loss_and_count


class _Totals(NamedTuple):
    """Sums over the micro-batches of a step."""

    loss: Any = 0
    terms: Any = 0
    auxiliary: Any = 0  # each micro-batch's, times its count
    n_auxiliary: Any = 0


class Stepper:
    """Holds what steps need on one rank: the wrapped model, the optimizers and the fp16 scaler."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        world: World,
        config: TrainerConfig,
        optim: OptimConfig,
        make_optimizers: MakeOptimizers,
        seed: int,
        load: Callable[[], None] = lambda: None,
    ) -> None:
        """`load` fills in the weights, once each rank holds only its own."""
        self._model, self._task, self._world = model, task, world
        self._config, self._optim, self._seed = config, optim, seed
        self.precision = world.resolve_precision(config.precision)
        is_narrow = any(p.itemsize < 4 for p in model.parameters() if p.requires_grad)
        if is_narrow and (config.precision, self.precision) == ("auto", "fp16"):
            self.precision = "fp32"  # such weights run as they are, since loss scaling refuses them
        is_graphed = uses_graphs(model, world, config)
        self.parallel = ParallelModel(
            model.train(), world, config, self.precision, is_graphed, load
        )
        agree_on_budget(model, world)
        self._graph = GraphedPass(model, world.device, self._pass) if is_graphed else None
        with world.autocast(self.precision):  # from which an optimizer reads the precision
            self.optimizers = Optimizers(model, make_optimizers)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=self.precision == "fp16")
        self.fraction_bits: int | None = None  # once the range of the streams has been widened

    def upcoming(self, progress: Progress) -> Iterator[range]:
        """The examples of this rank's micro-batches, from the next step to the end."""
        for step in itertools.islice(itertools.count(), progress.step, progress.limits.steps):
            yield from (indices for _, indices, _ in self._own_batches(self._examples(step)))

    def settle_buckets(self, step: int) -> None:
        """DDP rebuilds its buckets after the first backward pass, which changes the summation order
        for three or more ranks. A throwaway pass makes the first step after a restart match an
        unbroken run.
        """
        if self.parallel.needs_every_parameter and self._world.size > 2:
            start_over = mark(self._model)
            with deferring_checks(self._model) as deferred:
                self._accumulate(step, range(1), deferred)
            start_over()

    def take(self, progress: Progress, signals: StopSignals) -> tuple[dict[str, float], int]:
        """Take the next step, and count it in `progress`.

        Returns the row to log, and the number of a signal that any rank has received.
        """
        began, world = time.perf_counter(), self._world
        step, clock = progress.step, progress.read_clock() * (world.rank == 0)
        row: dict[str, Any] = {}
        start_over, graph = mark(self._model), self._graph
        while True:
            with deferring_checks(self._model) as deferred:
                own = self._accumulate(step, self._examples(step), deferred, graph)
            shared = self._gradient_norm(), self.scaler.scale(world.scalar(1))
            flags = deferred.any_failed(world.device), (received := signals.received) > 0, received
            # The step's only sync with the GPU.
            *sums, norm, scale, n_failed, n_stopping, signal_sum, agreed_clock = world.sum(
                [*own, *shared, *flags, clock]
            )
            if not n_failed:
                break
            start_over()
            if graph:  # it cannot say which check failed, and has the old range built in
                graph.discard()
                graph = None
                continue
            if refit(self._model, world, deferred):
                continue
            if (fraction_bits := handle_failed_checks(self._model, world, deferred)) is None:
                raise diverged(step + 1, "a stream holds inf or nan", self.precision)
            self.fraction_bits = row["train/fraction_bits"] = fraction_bits
        totals = _Totals(*sums)
        progress.count_step(agreed_clock)
        lr = self.optimizers.schedule(
            self._optim.share_of_peak(step, progress.limits.steps, progress.share_of_time_left)
        )
        row = self._update(step, totals, norm / scale, scale / world.size) | row
        row |= {"train/lr": lr, "train/seconds": progress.seconds}
        terms = totals.terms / world.sequence_ranks  # each of which has counted all, and its loss
        row["train/tokens_per_second"] = terms / (time.perf_counter() - began)
        row["train/peak_memory_mib"] = self._world.peak_memory() / 2**20
        return row, round(signal_sum / max(n_stopping, 1))

    def _examples(self, step: int) -> range:
        return range(step * self._config.batch_size, (step + 1) * self._config.batch_size)

    def _own_batches(self, examples: range) -> list[tuple[int, range, bool]]:
        batches = micro_batches(self._task, self._config, examples, is_training=True)
        return list(self._world.own_batches(batches, self.parallel.is_sharded))

    def _accumulate(
        self, step: int, examples: range, deferred: DeferredChecks, graph: GraphedPass | None = None
    ) -> _Totals:
        """Run this rank's share of the examples forward and backward."""
        world, shares = self._world, self._own_batches(examples)
        totals = _Totals(*[world.scalar(0)] * 4)
        for position, (number, indices, is_real) in enumerate(shares, 1):
            torch.manual_seed(mix(self._seed, step, number))
            batch = world.move(self._task.train_batch(indices))
            if graph and is_real:
                terms = graph(batch, deferred)
            else:
                terms = self._pass(batch, is_real, is_last=position == len(shares))
            if is_real:
                totals = _Totals(*(total + term for total, term in zip(totals, terms, strict=True)))
        self.parallel.finish_accumulating()
        return totals

    def _pass(self, batch: Any, is_real: bool = True, is_last: bool = False) -> _Totals:
        parallel = self.parallel
        with (
            auxiliary_losses() as extra,
            parallel.accumulating(is_last, extra),
            skipping_no_rows() if self._graph else nullcontext(),
        ):
            with self._world.autocast(self.precision), sharing_sequences(self._model, self._world):
                loss, count = loss_and_count(self._task, parallel.module, batch)
            # An auxiliary loss is a mean, so it weighs as much as its micro-batch has terms.
            auxiliary: Any = sum(extra) * count if extra else 0
            objective = loss + auxiliary if extra else loss
            if is_last:
                parallel.check_all_used(objective)
            self.scaler.scale(objective * (is_real / self._nominal_count())).backward()
        terms = loss.reshape(()), count, auxiliary, len(extra)
        return _Totals(*(x.detach() if isinstance(x, Tensor) else x for x in terms))

    def _nominal_count(self) -> int:
        """The divisor of each micro-batch's loss. A step's true count of terms is known only at its
        end.
        """
        return self._config.batch_size * self._task.targets_per_example

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self.optimizers.parameters if p.grad is not None]

    def _gradient_norm(self) -> Tensor:
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in self._gradients()]
        norm: Any = nn.utils.get_total_norm(dense)
        return norm.full_tensor() if is_sharded(norm) else norm

    def _update(self, step: int, totals: _Totals, norm: float, scale: float) -> dict[str, Any]:
        """`norm` is that of the gradients without `scale`, the factor of the fp16 loss."""
        count, clip = max(totals.terms, 1), self._optim.clip
        loss = totals.loss / count
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        factor = self._world.size * self._nominal_count() / count
        norm *= factor

        is_finite = math.isfinite(loss) and math.isfinite(norm)
        if is_finite:
            factor *= min(1.0, clip / (norm + 1e-6)) if clip else 1.0
            if factor != 1 and (grads := self._gradients()):
                foreach.mul_(grads, factor)
            for optimizer in self.optimizers:
                optimizer.step()
        elif not (math.isfinite(loss) and scale > 1):
            symptom = f"the loss is {loss:.4g} and the gradient's norm {norm:.4g}"
            raise diverged(step + 1, symptom, self.precision)
        self._model.zero_grad()

        row = {"step": step + 1, "train/loss": loss, "train/grad_norm": norm}
        if totals.n_auxiliary:
            row["train/auxiliary_loss"] = totals.auxiliary / count
        if self.scaler.is_enabled():
            row |= {"train/loss_scale": scale, "train/skipped": int(not is_finite)}
            self.scaler.update()
        return row


def diverged(step: int, symptom: str, precision: str | None = None) -> DivergedError:
    return DivergedError(
        f"Training diverged at step {step}: {symptom}. Earlier checkpoints are intact; "
        "lower optim.lr or raise optim.warmup_steps."
        + " If the model needs more range than fp16 has, set trainer.precision=fp32."
        * (precision == "fp16")
    )
