"""What the trainer does for n-gram tables: it makes their gradients sparse, and clears them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer

from revformer.models.stack import Stack
from revformer.training.config import TrainerConfig
from revformer.training.distributed.world import World
from revformer.training.limits import Limits
from revformer.training.optim.row_adagrad import RowAdagrad, ngram_tables

_UNSETTLED, _ENOUGH_FOR_A_PACE = 4, 10  # steps


def can_be_sparse(model: nn.Module, world: World, config: TrainerConfig) -> bool:
    """FSDP, NCCL and graphs take no sparse gradients, and the host would wait for a GPU to count
    their rows. In slices they would grow with the length of the sequence."""
    is_sharded = world.size > 1 and config.strategy == "fsdp"
    is_sliced = any(isinstance(module, Stack) and module.slice_len for module in model.modules())
    return world.device.type == "cpu" and not (is_sharded or is_sliced or config.cuda_graphs)


@contextmanager
def sparse_gradients(model: nn.Module) -> Iterator[None]:
    """Inside, the tables get gradients only for the rows that have been read."""
    tables = [table for table in ngram_tables(model) if not table.sparse]
    for table in tables:
        table.sparse = True
    try:
        yield
    finally:
        for table in tables:
            table.sparse = False


class Clearing:
    """Clears the tables whenever a whole number of epochs is left, so they end with just one.

    A rare n-gram's row holds the very token that followed it. On meeting that text again, the rest
    of the model would learn to trust such rows, which is wrong for all other text. Fan et al. 2024
    found the same in recommenders. Any stretch of an epoch's length must hold no example twice,
    so the task should keep its order.
    """

    def __init__(self, optimizers: Iterable[Optimizer], limits: Limits, epoch: float) -> None:
        """`epoch` is in steps."""
        self._optimizers = [o for o in optimizers if isinstance(o, RowAdagrad)]
        self._limits, self._epoch = limits, epoch
        self._calls, self._settled = 0, 0.0  # the seconds after the first steps of this start
        self._left: float | None = None

    def before_step(self, step: int, seconds: float) -> None:
        """All ranks must pass the same `seconds`."""
        if (left := self._steps_left(step, seconds)) is None:
            return
        before, self._left = self._left or left + 1, left
        if 0 < math.ceil(left / self._epoch) < math.ceil(before / self._epoch):
            for optimizer in self._optimizers:
                optimizer.clear()

    def _steps_left(self, step: int, seconds: float) -> float | None:
        """None until the pace is known."""
        limits = self._limits
        left = limits.steps - step if limits.steps else math.inf
        if not limits.seconds:
            return left
        self._calls += 1
        if (timed := self._calls - _UNSETTLED) <= 0:
            self._settled = seconds
        if timed < _ENOUGH_FOR_A_PACE:
            return None
        pace = max(seconds - self._settled, 1e-9) / timed
        return min(left, (limits.seconds - seconds) / pace)
