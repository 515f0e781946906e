"""The ranks' common answer to the guards' alarm: a wider range, or an error."""

import math

from torch import nn

from revformer.errors import StreamOverflowError
from revformer.reversible.guards import Watch
from revformer.reversible.widening import fraction_bits_for, widen
from revformer.training.distributed.world import World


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
