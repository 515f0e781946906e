"""What n-gram tables need in training: sparse gradients, and to be cleared between epochs."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from revformer.models.stack import Stack
from revformer.training.callbacks.base import Callback, Event
from revformer.training.limits import Progress
from revformer.training.optim.row_adagrad import RowAdagrad, ngram_tables

CLEARED = "train/cleared_ngrams"


class NgramTables(Callback):
    """Clears the tables whenever a whole number of epochs is left, so they end with just one.

    A rare n-gram's row holds the very token that followed it. On meeting that text again, the rest
    of the model would learn to trust such rows, which is wrong for all other text. Fan et al. 2024
    found the same in recommenders. Any stretch of an epoch's length must hold no example twice,
    so the task should keep its order.
    """

    _epochs_left: int | None = None  # before the last step, rounded up
    _decision = -1, False  # a step, and whether the tables are cleared before the next
    _has_pace = False  # whether `_epochs_left` was estimated from the time limit

    @contextmanager
    def training(self) -> Iterator[None]:
        """While this is active, the tables get sparse gradients, wherever those are supported.

        Each gradient is coalesced as it arrives, for two reasons. Their sum would otherwise grow
        with the batch. And all tables would share one tensor of values, which clipping scales in
        place.
        """
        with ExitStack() as undo:
            for table in self._tables if self._can_be_sparse() else ():
                undo.callback(setattr, table, "sparse", table.sparse)
                undo.enter_context(table.weight.register_hook(Tensor.coalesce))
                table.sparse = True
            yield

    def counted_apart(self) -> dict[str, int]:
        return {"n-gram tables": sum(table.weight.numel() for table in self._tables)}

    def before_step(self, progress: Progress, optimizers: Iterable[Optimizer]) -> Event | None:
        if not self._will_clear(progress):
            return None
        self._clear(optimizers)
        self.state["cleared_at"] = progress.step
        return Event(CLEARED, "cleared the n-gram tables for a new epoch, so the loss jumps")

    def needs_validation(self, progress: Progress) -> bool:
        """True just before the tables are cleared or, if they never are, before each new epoch."""
        epoch, step = progress.limits.epoch, progress.step
        has_patience = self.session.config.patience  # so that validation is frequent anyway
        if self.session.optim.clear_ngrams or has_patience or not (self._tables and epoch >= 1):
            return self._will_clear(progress)
        return step // epoch < (step + 1) // epoch

    @cached_property
    def _tables(self) -> list[nn.Embedding]:
        return ngram_tables(self.session.model)

    def _will_clear(self, progress: Progress) -> bool:
        if self._decision[0] != progress.step:
            clears = self.session.optim.clear_ngrams and self._tables and progress.limits.epoch
            self._decision = (
                progress.step,
                bool(clears and self._is_due(progress) and progress.step),
            )
        return self._decision[1]

    def _can_be_sparse(self) -> bool:
        """FSDP, NCCL and CUDA graphs take no sparse gradients. On a GPU, counting their rows would
        need a sync, and in slices they would grow with the length of the sequence.
        """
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
        if progress.has_steady_pace != self._has_pace:  # the two estimates cannot be compared
            self._epochs_left, self._has_pace = None, progress.has_steady_pace
        before = self._epochs_left or math.ceil((left + 1) / epoch)
        self._epochs_left = math.ceil(left / epoch)
        # A finished run that gets more steps is overdue. With under half an epoch left, clearing
        # would do as much harm as it prevents.
        is_overdue = progress.step - self.state.get("cleared_at", 0) > math.ceil(epoch)
        return (is_overdue and left > epoch / 2) or 0 < self._epochs_left < before

    @torch.no_grad()
    def _clear(self, optimizers: Iterable[Optimizer]) -> None:
        for table in self._tables:
            table.weight.zero_()
        for optimizer in (o for o in optimizers if isinstance(o, RowAdagrad)):
            for state in optimizer.state.values():
                state["sum"].zero_()
