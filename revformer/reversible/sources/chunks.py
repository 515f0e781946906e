"""The source for a function of rows that runs on a few at a time: the whole input, held once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from revformer.reversible.auxiliary import on_share
from revformer.reversible.engine.call import Call
from revformer.reversible.engine.tape import Tape
from revformer.reversible.guards import Watch
from revformer.reversible.replay.recording import (
    Recording,
    run_plainly,
    set_gradients,
    uncache_autocast,
)
from revformer.reversible.replay.saved import SavedTensors, is_storing, save
from revformer.reversible.replay.undo import undoing
from revformer.torch_private import never_compiled


@never_compiled
def in_chunks(
    module: nn.Module,
    function: Callable[..., Tensor],
    tensors: Sequence[Tensor],
    count: int,
    watch: Watch | None,
) -> Tensor:
    """`function(*tensors)`, which uses `module`, on `count` chunks along dimension 0.

    The tensors are saved ahead of all chunks. So if the chunks come last in a rewound layer, its
    second run ends before them, and they too run only twice.
    """
    run = function if is_storing() else Chunks(module, function, tensors, count, watch).add
    chunks = zip(*(x.chunk(count) for x in tensors), strict=True)
    rows = len(tensors[0])
    return torch.cat([on_share(len(args[0]) / rows, run_plainly, run, *args) for args in chunks])


class Chunks(Tape):
    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Tensor],
        tensors: Sequence[Tensor],
        count: int,
        watch: Watch | None,
    ) -> None:
        super().__init__(watch)
        self._call = f"A chunk of {type(module).__name__}", module, function
        self._whole, self._count = [save(self._call[0], x) for x in tensors], count

    def add(self, *args: Tensor) -> Tensor:
        return self._record_and_hook(Call(*self._call), args, {}, args)

    def _restore(self, index: int) -> None:
        self._fill(index, [slot.unpack().chunk(self._count)[index] for slot in self._whole])


class FrozenLosses(torch.autograd.Function):
    """As `in_chunks`, for a function that gives one loss for each row, and has nothing to train.

    A row's gradient is then known at once, up to a factor. So no chunk needs a second run.
    """

    @staticmethod
    @undoing
    def forward(
        ctx: Any,
        module: nn.Module,
        function: Callable[[Tensor, Tensor], Tensor],
        rows: Tensor,
        targets: Tensor,
        count: int,
    ) -> Tensor:
        ctx.function, ctx.recording = function, Recording(module, [rows.device])
        losses, slopes = [], torch.empty_like(rows)
        uncache_autocast()
        set_gradients(True)
        # These brief graphs are hidden from any checkpointing around the model.
        SavedTensors(type(module).__name__).first_run(None)
        for chunk, target, slope in zip(
            *(x.chunk(count) for x in (rows.detach(), targets, slopes)), strict=True
        ):
            loss = function(chunk.requires_grad_(), target)
            with torch.autocast(rows.device.type, enabled=False):
                slope.copy_(torch.autograd.grad(loss, chunk, torch.ones_like(loss))[0])
            losses.append(loss.detach())
        ctx.save_for_backward(rows, targets, slopes)
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, targets, slopes = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, None, slopes * grad[:, None], None, None

        @undoing
        def whole_graph() -> Tensor:  # which a second derivative needs
            ctx.recording.restore()
            return ctx.function(rows, targets)

        return (
            None,
            None,
            *torch.autograd.grad(whole_graph(), rows, grad, create_graph=True),
            None,
            None,
        )
