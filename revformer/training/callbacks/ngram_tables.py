"""What the trainer does for n-gram tables: it makes their gradients sparse, and clears them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from revformer.models.stack import Stack
from revformer.training.config import TrainerConfig
from revformer.training.distributed.world import World
from revformer.training.limits import Limits
from revformer.training.optim.row_adagrad import RowAdagrad, ngram_tables

_UNSETTLED, _ENOUGH_FOR_A_PACE = 4, 10  # steps


def can_be_sparse(model: nn.Module, world: World, config: TrainerConfig, kind: Any) -> bool:
    """`kind` makes the optimizers.

    A user's may take no sparse gradients, and FSDP, NCCL and graphs take none. The host would wait
    for a GPU to count their rows, and in slices they would grow with the length of the sequence.
    """
    is_ours = getattr(kind, "__module__", "").startswith("revformer.")
    is_sharded = world.size > 1 and config.strategy == "fsdp"
    is_sliced = any(isinstance(module, Stack) and module.slice_len for module in model.modules())
    is_plain = not (is_sharded or is_sliced or config.cuda_graphs)
    return is_ours and is_plain and world.device.type == "cpu"


@contextmanager
def sparse_gradients(model: nn.Module) -> Iterator[None]:
    """Inside, the tables get gradients only for the rows that have been read.

    Each is coalesced as it arrives. Otherwise their sum would grow with the batch. And its values
    would be the very tensor that the other tables are still to get, which clipping scales in place.
    """
    with ExitStack() as undo:
        for table in ngram_tables(model):
            undo.callback(setattr, table, "sparse", table.sparse)
            undo.enter_context(table.weight.register_hook(Tensor.coalesce))
            table.sparse = True
        yield


class Clearing:
    """Clears the tables whenever a whole number of epochs is left, so they end with just one.

    A rare n-gram's row holds the very token that followed it. On meeting that text again, the rest
    of the model would learn to trust such rows, which is wrong for all other text. Fan et al. 2024
    found the same in recommenders. Any stretch of an epoch's length must hold no example twice,
    so the task should keep its order.
    """

    def __init__(
        self, model: nn.Module, optimizers: Iterable[Optimizer], limits: Limits, epoch: float
    ) -> None:
        """`epoch` is in steps."""
        self._model, self._optimizers, self._limits, self._epoch = model, optimizers, limits, epoch
        self._calls, self._settled = 0, 0.0  # the seconds after the first steps of this start
        self._left: float | None = None

    def is_due(self, step: int, seconds: float, cleared_at: int) -> bool:
        """Ask before each step, with the same `seconds` on all ranks."""
        limits, self._calls = self._limits, self._calls + 1
        left = limits.steps - step if limits.steps else math.inf
        if (timed := self._calls - _UNSETTLED) <= 0:
            self._settled = seconds
        if limits.seconds and timed >= _ENOUGH_FOR_A_PACE:
            pace = max(seconds - self._settled, 1e-9) / timed
            left = min(left, (limits.seconds - seconds) / pace)
            self._left = None if timed == _ENOUGH_FOR_A_PACE else self._left  # of the steps alone
        if left == math.inf:
            return False
        before, self._left = self._left or left + 1, left
        # As when a finished run is given more steps. Half-filled tables do about as much harm.
        is_overdue = step - cleared_at > math.ceil(self._epoch) and left > self._epoch / 2
        return is_overdue or 0 < math.ceil(left / self._epoch) < math.ceil(before / self._epoch)

    @torch.no_grad()
    def clear(self) -> None:
        for table in ngram_tables(self._model):
            table.weight.zero_()
        for optimizer in (o for o in self._optimizers if isinstance(o, RowAdagrad)):
            for state in optimizer.state.values():
                state["sum"].zero_()
