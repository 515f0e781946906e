"""The ranks' common answer to the guards' alarm: a wider range, or an error."""

import math
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from revformer.errors import StreamOverflowError
from revformer.reversible.guards import Watch, watching
from revformer.reversible.widening import fraction_bits_for, read_inputs, widen
from revformer.training.distributed.world import World

T = TypeVar("T")


def within_range(model: nn.Module, world: World, work: Callable[[], T]) -> tuple[T, bool]:
    """Do `work`, again with a wider range if it needs one. Also says if all streams were finite."""
    while True:
        with watching(model) as watch:
            result = work()
        (n_alarms,) = world.sum([watch.alarm(world.device)])
        if not n_alarms or not (
            refit(model, world, watch) or answer_alarm(model, world, watch) is not None
        ):
            return result, not n_alarms


def refit(model: nn.Module, world: World, watch: Watch) -> bool:
    """Whether an input was too small for its stream. Another try will then fit the grid to it."""
    if is_small := any(world.gather(watch.has_small_input())):
        read_inputs(model)
    return is_small


def answer_alarm(model: nn.Module, world: World, watch: Watch) -> int | None:
    """Widen the range on all ranks and return its `fraction_bits`, or None if a stream has
    become inf or NaN. If all streams are in range, raise the other guards' error."""
    peaks = world.gather(watch.peak())
    if not all(map(math.isfinite, peaks)):
        return None
    if not (peak := max(peaks)):
        raise next(filter(None, world.gather(watch.error())))
    if (fraction_bits := fraction_bits_for(peak)) < 0:
        raise StreamOverflowError(
            f"The model has diverged: a stream reached {peak:.3g}, beyond any range. Earlier "
            "checkpoints are intact; lower optim.lr or raise optim.warmup_steps."
        )
    widen(model, fraction_bits)
    return fraction_bits
