"""What one rank of a run needs in memory and time, for any backbone and task.

Weights, gradients and the optimizer's state are counted on the meta device. Activations and
operations are measured on stand-ins of two small depths, and extended from there.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from revformer.free_memory import default_budget
from revformer.models.slices import SNAPSHOTS
from revformer.registry import find_part
from revformer.reversible.auxiliary import auxiliary_losses
from revformer.reversible.budget import parse_budget
from revformer.reversible.snapshots import extra_passes
from revformer.runs.config import RunConfig
from revformer.runs.registry import backbone_for, construct_model, task_class
from revformer.training import probing
from revformer.training.callbacks import Callback, Session, callbacks_for, describe_size
from revformer.training.distributed.world import World
from revformer.training.optim.optimizers import Optimizers
from revformer.training.probing import Cost, Curve, Size

ENOUGH = {"cpu": 1 << 28, "cuda": 1 << 30}  # bytes of activations, from which to extend
_TIMED_FLOPS = 1e11  # in the pass that is really computed


class Need:
    """`length` is that of the run's longest rows. Sizes are in bytes."""

    def __init__(self, config: RunConfig, length: int, device: torch.device, ranks: int) -> None:
        self.config, self.device, self.ranks = config, device, ranks
        self._world, self._backbone = World(0, 1, device), backbone_for(config)
        trainer = config.trainer
        self._optimizer = find_part("optimizer", config.optim.name, "optim.name")
        self.precision = self._world.resolve_precision(trainer.precision)
        fitting = max(1, (trainer.micro_batch_tokens or 2**62) // length)
        self.size = min(trainer.micro_batch_size, trainer.batch_size, fitting), length
        self._passes = math.ceil(trainer.batch_size / self.size[0] / ranks)
        self.skeleton = self._backbone.skeleton(construct_model)
        self._moments = probing.optimizer_bytes(self.skeleton, self._optimizers, device)
        with self._training(self.skeleton) as callbacks:
            self.parameters = describe_size(self.skeleton, callbacks)
            sparse = (
                m for m in self.skeleton.modules() if isinstance(m, nn.Embedding) and m.sparse
            )
            self._gradients = _trained_bytes(self.skeleton) - sum(map(_trained_bytes, sparse))
        self._curves: dict[tuple[str, int | None], Curve] = {}

    @cached_property
    def state(self) -> float:
        """The weights, their gradients and the optimizer's state."""
        weights = self._backbone.weight_bytes(self.skeleton)
        whole = weights + self._gradients + self._moments
        if self.ranks == 1 or self.config.trainer.strategy == "ddp":
            return whole + self._gradients * (self.ranks > 1)  # DDP's buckets
        # Two layers and all outside the layers are gathered at once, each with its gradients.
        gathered = 2 * self._backbone.weight_bytes(self._backbone.skeleton(construct_model, 2))
        return whole / self.ranks + gathered

    @property
    def bytes_read(self) -> float:
        """In a step, of weights that stay on disk."""
        return self._passes * self._backbone.bytes_read(self.skeleton)

    def given(self, settings: dict[str, Any]) -> "Need":
        keys = self.config.as_keys()
        if all(keys[key] == value for key, value in settings.items()):
            return self
        return Need(self.config.with_flags(settings), self.size[1], self.device, self.ranks)

    def stand_in_bytes(self) -> float:
        """The memory that measuring needs: two sets of gradients of a stand-in, and on a GPU its
        weights.
        """
        skeleton = self._backbone.skeleton(construct_model, self._depths[-1])
        weights = sum(p.nbytes for p in skeleton.parameters()) * (self.device.type != "cpu")
        return weights + 2 * _trained_bytes(skeleton)

    def activations(self, size: Size | None = None) -> float:
        shallow, whole = self._costs(size or self.size)
        # In a step's only pass, the gradients arrive as what the layers have kept goes.
        spared = min(self._gradients, whole.bytes - shallow.bytes) if self._passes == 1 else 0
        return whole.bytes - max(0, spared)

    def seconds(self) -> float:
        """The time of a step, extrapolated from a timed pass of a stand-in."""
        flops, depth = self._costs(self.size)[1].flops, self._depths[-1]
        costs = next(curve for (_, n), curve in self._curves.items() if n == depth).measured
        size = max((s for s in costs if costs[s].flops <= _TIMED_FLOPS), default=min(costs))
        with self._stand_in(self.config, depth) as model:
            for weight in () if self.bytes_read else model.parameters():  # which may not fit
                weight.detach().mul_(1)  # so that its pages exist
            optimizers = self._optimizers(model)
            share = _trained_bytes(model) / _trained_bytes(self.skeleton)
            a_pass = probing.least_seconds(
                partial(self._pass, model, size, lambda: None), self.device
            )
            update = probing.least_seconds(lambda: [o.step() for o in optimizers], self.device)
        return self._passes * a_pass * (flops / costs[size].flops if flops else 1) + update / share

    @cached_property
    def _depths(self) -> list[int | None]:
        """The depths of the stand-ins; None is the whole model. Each has two layers or more, since
        the first layer saves less if its input needs no gradient.
        """
        layers, period, *_ = self._backbone.depth(self.skeleton)
        first = max(2, period)
        return [None] if layers <= 2 * first + period else [first, first + period]

    def _costs(self, size: Size) -> tuple[Cost, Cost]:
        """The cost of a forward and backward pass through the first stand-in, and through the whole
        model.
        """
        if (model := self.config.model).memory != "auto":
            return self._costs_under(self.config, size)
        spare = default_budget(self.device) - self.state / 2 * self._backbone.has_weights
        budget = parse_budget(model.memory_budget) or spare
        stages = map(self.config.with_flags, self._backbone.stages_of_budget())
        costs = [self._costs_under(config, size) for config in stages]
        reached = sum(whole.bytes <= budget for _, whole in costs[1:-1])
        (shallow, lean), (_, full) = costs[reached : reached + 2]
        share = min(1, max(0, budget - lean.bytes) / max(1, full.bytes - lean.bytes))
        share = self._backbone.spent(share, self._backbone.depth(self.skeleton).layers)
        flops = lean.flops + share * (full.flops - lean.flops)
        return shallow, lean.towards(full, share)._replace(flops=flops)

    def _costs_under(self, config: RunConfig, size: Size) -> tuple[Cost, Cost]:
        shallow, *others = (self._cost_at(config, depth, size) for depth in self._depths)
        if not others:
            return shallow, shallow
        first, second = filter(None, self._depths)
        layers, _, held, passes = backbone_for(config).depth(self.skeleton)
        whole, kept = (
            shallow.towards(others[0], (n - first) / (second - first)) for n in (layers, held)
        )
        return shallow, whole._replace(bytes=kept.bytes).with_forward_passes(passes)

    def _cost_at(self, config: RunConfig, depth: int | None, size: Size) -> Cost:
        (rows, length), slice_len = self.size, config.model.slice_len or math.inf
        # A pretrained model's stand-in holds each layer's input under both.
        is_alike = self._backbone.has_weights and config.model.memory == "checkpoint"
        if (key := ("reversible" if is_alike else config.model.memory, depth)) not in self._curves:
            sizes = [*probing.doubling_sizes(rows, length)]
            sizes = (
                [(rows, n * int(slice_len)) for n in (3, 6)] if length > 6 * slice_len else sizes
            )
            with self._stand_in(config, depth) as model:
                self._curves[key] = Curve(
                    partial(self._pass, model), sizes, ENOUGH[self.device.type]
                )
        curve, (rows, length) = self._curves[key], size
        # Slices beyond the snapshots take only time.
        held = curve.at(rows, int(min(length, (SNAPSHOTS + 1) * slice_len)))
        passes = extra_passes(math.ceil(length / slice_len) or 1, SNAPSHOTS)
        return curve.at(rows, length)._replace(bytes=held.bytes).with_forward_passes(passes)

    def _pass(self, model: nn.Module, size: Size, between: Callable[[], Any]) -> None:
        with self._world.autocast(self.precision), auxiliary_losses() as extra:
            loss = task_class(self.config).random_loss(model, self.config, *size)
        between()
        sum(extra, loss).backward()

    @contextmanager
    def _stand_in(self, config: RunConfig, depth: int | None) -> Iterator[nn.Module]:
        with probing.ZeroWeights():
            model = backbone_for(config).stand_in(construct_model, self.device, depth)
        with self._training(model.train()):
            yield model

    @contextmanager
    def _training(self, model: nn.Module) -> Iterator[list[Callback]]:
        world, config = World(0, self.ranks, self.device), self.config
        session = Session(model, world, config.trainer, config.optim, self._optimizer)
        with ExitStack() as scopes:
            for callback in (callbacks := [*callbacks_for(session).values()]):
                scopes.enter_context(callback.training())
            yield callbacks

    def _optimizers(self, model: nn.Module) -> Optimizers:
        with self._world.autocast(self.precision):
            return Optimizers(model, lambda model: self._optimizer(model, self.config.optim))


def _trained_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
