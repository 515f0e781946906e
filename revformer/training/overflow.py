"""How all ranks react when a deferred check fails: they widen the range and retry, or raise."""

import math
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from revformer.errors import StreamOverflowError
from revformer.reversible.guards import DeferredChecks, deferring_checks
from revformer.reversible.widening import fraction_bits_for, read_inputs, widen
from revformer.training.distributed.world import World

T = TypeVar("T")


def within_range(model: nn.Module, world: World, work: Callable[[], T]) -> tuple[T, bool]:
    """Do `work`, again with a wider range if it needs one. Also says if all streams were finite."""
    while True:
        with deferring_checks(model) as deferred:
            result = work()
        (n_failed,) = world.sum([deferred.any_failed(world.device)])
        if not n_failed or not (
            refit(model, world, deferred)
            or handle_failed_checks(model, world, deferred) is not None
        ):
            return result, not n_failed


def refit(model: nn.Module, world: World, deferred: DeferredChecks) -> bool:
    """Whether an input was too small for its grid. If so, a retry will fit the grid to it."""
    if is_small := any(world.gather(deferred.has_small_input())):
        read_inputs(model)
    return is_small


def handle_failed_checks(model: nn.Module, world: World, deferred: DeferredChecks) -> int | None:
    """Widen the range on all ranks and return its `fraction_bits`, or None if a stream has become
    inf or NaN. If all streams are in range, raise the error of the check that failed.
    """
    peaks = world.gather(deferred.peak())
    if not all(map(math.isfinite, peaks)):
        return None
    if not (peak := max(peaks)):
        raise next(filter(None, world.gather(deferred.error())))
    if (fraction_bits := fraction_bits_for(peak)) < 0:
        raise StreamOverflowError(
            f"The model has diverged: a stream reached {peak:.3g}, beyond any range. Earlier "
            "checkpoints are intact; lower optim.lr or raise optim.warmup_steps."
        )
    widen(model, fraction_bits)
    return fraction_bits
