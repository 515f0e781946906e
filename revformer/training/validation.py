"""Score a task's validation examples, each exactly once, on any number of ranks."""

import math
from collections.abc import Iterator

import torch
from torch import nn

from revformer.models.decoding import evaluating
from revformer.reversible.widening import keeping_range
from revformer.training.checkpoints.format import as_json
from revformer.training.distributed.sequence import sharing_sequences
from revformer.training.distributed.world import World
from revformer.training.overflow import within_range
from revformer.training.task import Task


def validate(
    model: nn.Module, task: Task, world: World, batch_size: int, precision: str, even: bool = False
) -> dict[str, float]:
    """`even` gives all ranks the same number of forward passes, as a sharded model needs."""
    if not task.val_size():
        return {}

    def measure() -> Iterator[dict[str, float]]:
        for number, indices, is_real in world.deal(range(task.val_size()), batch_size, even):
            torch.manual_seed(number)
            totals = task.measure(model, world.move(task.val_batch(indices)))
            if is_real and world.rank % world.sequence_ranks == 0:
                yield {key: float(value) for key, value in totals.items()}

    # A wider range lasts only for this validation, which must not change the training.
    with (
        evaluating(model),
        world.autocast(precision),
        keeping_range(model),
        sharing_sequences(model, world),
    ):
        measured, is_finite = within_range(model, world, lambda: list(measure()))
    batches = [totals for part in world.gather(measured) for totals in part]
    sums = {key: _sum([batch[key] for batch in batches]) for key in batches[0]}
    metrics = task.metrics(sums)
    return as_json(metrics if is_finite else dict.fromkeys(metrics, math.nan))


def _sum(values: list[float]) -> float:
    """Exact, so that it does not matter which rank scored which batch."""
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
