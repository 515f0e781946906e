"""What n-gram tables need in training: sparse gradients, and to be cleared between epochs."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from revformer.models.stack import Stack
from revformer.training.callbacks.base import Callback
from revformer.training.limits import Progress
from revformer.training.optim.row_adagrad import RowAdagrad, ngram_tables


class NgramTables(Callback):
    """Clears the tables whenever a whole number of epochs is left, so they end with just one.

    A rare n-gram's row holds the very token that followed it. On meeting that text again, the rest
    of the model would learn to trust such rows, which is wrong for all other text. Fan et al. 2024
    found the same in recommenders. Any stretch of an epoch's length must hold no example twice,
    so the task should keep its order.
    """

    _epochs_left: int | None = None  # before the last step, rounded up
    _has_pace = False  # whether that count went by the clock

    @contextmanager
    def training(self) -> Iterator[None]:
        """Inside, the tables get gradients only for the rows that have been read, where that works.

        Each is coalesced as it arrives. Otherwise their sum would grow with the batch. And its
        values would be the very tensor that the other tables are still to get, which clipping
        scales in place.
        """
        with ExitStack() as undo:
            for table in ngram_tables(self.session.model) if self._can_be_sparse() else ():
                undo.callback(setattr, table, "sparse", table.sparse)
                undo.enter_context(table.weight.register_hook(Tensor.coalesce))
                table.sparse = True
            yield

    def before_step(self, progress: Progress, optimizers: Iterable[Optimizer]) -> None:
        if self.session.optim.clear_ngrams and progress.limits.epoch and self._is_due(progress):
            self._clear(optimizers)
            self.state["cleared_at"] = progress.step

    def _can_be_sparse(self) -> bool:
        """FSDP, NCCL and graphs take no sparse gradients. The host would wait for a GPU to count
        their rows, and in slices they would grow with the length of the sequence."""
        model, world, config, _, make_optimizers = self.session
        is_sharded = world.size > 1 and config.strategy == "fsdp"
        is_sliced = any(isinstance(m, Stack) and m.slice_len for m in model.modules())
        is_plain = world.device.type == "cpu" and not (
            is_sharded or is_sliced or config.cuda_graphs
        )
        return is_plain and getattr(make_optimizers, "takes_sparse_gradients", False)

    def _is_due(self, progress: Progress) -> bool:
        left, epoch = progress.steps_left, progress.limits.epoch
        if left == math.inf:
            return False
        if progress.has_steady_pace != self._has_pace:  # a count by other means is no progress
            self._epochs_left, self._has_pace = None, progress.has_steady_pace
        before = self._epochs_left or math.ceil((left + 1) / epoch)
        self._epochs_left = math.ceil(left / epoch)
        # As when a finished run is given more steps. Half-filled tables do about as much harm.
        is_overdue = progress.step - self.state.get("cleared_at", 0) > math.ceil(epoch)
        return (is_overdue and left > epoch / 2) or 0 < self._epochs_left < before

    @torch.no_grad()
    def _clear(self, optimizers: Iterable[Optimizer]) -> None:
        for table in ngram_tables(self.session.model):
            table.weight.zero_()
        for optimizer in (o for o in optimizers if isinstance(o, RowAdagrad)):
            for state in optimizer.state.values():
                state["sum"].zero_()
