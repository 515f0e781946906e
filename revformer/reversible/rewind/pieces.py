"""Run a function of rows on a few rows at a time, with only one piece's activations in memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from revformer.reversible.auxiliary import on_share
from revformer.reversible.guards import Watch
from revformer.reversible.replay.recording import uncached_autocast
from revformer.reversible.replay.saved import is_storing, save
from revformer.reversible.rewind.calls import Call, Calls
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
