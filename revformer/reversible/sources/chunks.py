"""Run a function of rows on a few rows at a time, with only one piece's activations in memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from revformer.reversible.auxiliary import on_share
from revformer.reversible.engine.tape import Call, Calls
from revformer.reversible.guards import Watch
from revformer.reversible.replay.recording import Recording, uncached_autocast
from revformer.reversible.replay.saved import is_storing, save
from revformer.torch_private import never_compiled


@never_compiled
def in_pieces(
    module: nn.Module,
    function: Callable[..., Tensor],
    tensors: Sequence[Tensor],
    count: int,
    watch: Watch | None,
) -> Tensor:
    """`function(*tensors)`, which uses `module`, on `count` pieces along dimension 0.

    The first tensor is saved once, ahead of all pieces. So if they come last in a rewound layer,
    its second run ends before them, and they too run only twice.
    """
    name, rows = f"A piece of {type(module).__name__}", len(tensors[0])
    pieces = None if is_storing() else _Pieces(save(name, tensors[0]), count, watch)
    results = []
    for args in zip(*(x.chunk(count) for x in tensors), strict=True):
        with on_share(len(args[0]) / rows), uncached_autocast():
            results.append(
                pieces.add(Call(name, module, function), args) if pieces else function(*args)
            )
    return torch.cat(results)


class _Pieces(Calls):
    def __init__(self, whole: Callable[[], Tensor], count: int, watch: Watch | None) -> None:
        super().__init__(watch)
        self._whole, self._count = whole, count

    def add(self, call: Call, args: tuple) -> Any:
        return self._run(call, args, {}, args[:1])

    def _inputs_of(self, index: int) -> Sequence[Tensor]:
        return [self._whole().chunk(self._count)[index]]


class FrozenLosses(torch.autograd.Function):
    """As `in_pieces`, for a function that gives one loss for each row, and has nothing to train.

    A row's gradient is then known at once, up to a factor. So no piece needs a second run.
    """

    @staticmethod
    def forward(
        ctx: Any,
        module: nn.Module,
        function: Callable[[Tensor, Tensor], Tensor],
        rows: Tensor,
        targets: Tensor,
        count: int,
    ) -> Tensor:
        ctx.function, losses, slopes = function, [], torch.empty_like(rows)
        pieces = (x.chunk(count) for x in (rows.detach(), targets, slopes))
        with Recording.first_run(module, [rows.device], alone=False) as ctx.recording:
            for piece, target, slope in zip(*pieces, strict=True):
                # The hooks hide this brief graph from any checkpointing around the model.
                with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda x: x):
                    loss = function(piece.requires_grad_(), target)
                with torch.autocast(rows.device.type, enabled=False):
                    slope.copy_(torch.autograd.grad(loss, piece, torch.ones_like(loss))[0])
                losses.append(loss.detach())
        ctx.save_for_backward(rows, targets, slopes)
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, targets, slopes = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, None, slopes * grad[:, None], None, None
        with ctx.recording.second_run():  # a second derivative needs the whole graph
            losses = ctx.function(rows, targets)
        return None, None, *torch.autograd.grad(losses, rows, grad, create_graph=True), None, None
