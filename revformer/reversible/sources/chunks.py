"""The source for a function of rows that runs on a few at a time: the whole input, held once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from revformer.reversible.auxiliary import on_share
from revformer.reversible.engine.call import Call
from revformer.reversible.engine.tape import Tape
from revformer.reversible.guards import Watch
from revformer.reversible.replay.recording import (
    run_plainly,
)
from revformer.reversible.replay.saved import is_storing, save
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
