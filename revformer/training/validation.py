"""Score a task's validation examples, each exactly once, on any number of ranks."""

import math
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from revformer.models.decoding import evaluating
from revformer.reversible.widening import keeping_range
from revformer.training.checkpoints.format import as_json
from revformer.training.config import TrainerConfig
from revformer.training.distributed.sequence import sharing_sequences
from revformer.training.distributed.world import World
from revformer.training.micro_batches import micro_batches
from revformer.training.overflow import within_range
from revformer.training.task import Task


def validate(
    model: nn.Module,
    task: Task,
    world: World,
    config: TrainerConfig,
    precision: str,
    even: bool = False,
) -> dict[str, Any]:
    """`even` gives all ranks the same number of forward passes, as a sharded model needs."""
    if not task.val_size():
        return {}
    batches = micro_batches(task, config, range(task.val_size()), is_training=False)

    def measure() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, indices, is_real in world.own_batches(batches, even):
            torch.manual_seed(number)
            totals = task.measure(model, world.move(task.val_batch(indices)))
            if is_real and world.rank % world.sequence_ranks == 0:
                yield number, {k: x if isinstance(x, list) else float(x) for k, x in totals.items()}

    # A wider range lasts only for this validation, which must not change the training.
    with (
        evaluating(model),
        world.autocast(precision),
        keeping_range(model),
        sharing_sequences(model, world),
    ):
        measured, is_finite = within_range(model, world, lambda: list(measure()))
    each = [totals for _, totals in sorted(chain(*world.gather(measured)), key=itemgetter(0))]
    sums = {key: _sum([totals[key] for totals in each]) for key in each[0]}
    metrics = task.metrics(sums)
    return as_json(metrics if is_finite else dict.fromkeys(metrics, math.nan))


def _sum(values: list[Any]) -> Any:
    """Lists are joined, and numbers added exactly."""
    if isinstance(values[0], list):
        return [*chain(*values)]
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
