"""The ranks' common answer to a stream that has left its range."""

from torch import nn

from revformer.errors import StreamOverflowError
from revformer.reversible.widening import RangeWatch, fraction_bits_for, widen
from revformer.training.distributed.world import World


def widen_on_all_ranks(model: nn.Module, world: World, watch: RangeWatch) -> int | None:
    """If a stream has overflowed on any rank, widen the range and return its `fraction_bits`."""
    if not (peak := max(world.gather(watch.peak))):
        return None
    if (fraction_bits := fraction_bits_for(peak)) < 0:
        raise StreamOverflowError(
            f"The model has diverged: a stream reached {peak:.3g}, beyond any range. Earlier "
            "checkpoints are intact; lower optim.lr or raise optim.warmup_steps."
        )
    widen(model, fraction_bits)
    return fraction_bits
