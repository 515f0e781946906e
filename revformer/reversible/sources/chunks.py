"""The source for a row-wise function that runs in chunks: it keeps the whole input once."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from revformer.reversible.auxiliary import on_share
from revformer.reversible.engine.call import Call
from revformer.reversible.engine.tape import Tape
from revformer.reversible.guards import DeferredChecks
from revformer.reversible.replay.recording import run_plainly
from revformer.reversible.replay.saved import is_storing, save
from revformer.reversible.replay.undo import defer
from revformer.torch_private import never_compiled


@dataclass
class ChunkTally:
    """The activations of the chunks in one layer's first run."""

    are_kept: bool
    size: int = 0  # in bytes


class _ThreadState(threading.local):
    tally: ChunkTally | None = None


_thread = _ThreadState()


def count_chunks_in(tally: ChunkTally | None) -> None:
    """Until `undoing` ends."""
    defer(setattr, _thread, "tally", _thread.tally)
    _thread.tally = tally


@never_compiled
def in_chunks(
    module: nn.Module,
    function: Callable[..., Tensor],
    tensors: Sequence[Tensor],
    count: int,
    deferred: DeferredChecks | None,
) -> Tensor:
    """`function(*tensors)`, which uses `module`, on `count` chunks along dimension 0.

    The tensors are saved ahead of all chunks. So if the chunks come last in a rewound layer, its
    second run ends before them, and they too run only twice.
    """
    run = function if is_storing() else Chunks(module, function, tensors, count, deferred).add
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
        deferred: DeferredChecks | None,
    ) -> None:
        super().__init__(deferred)
        self._call = f"A chunk of {type(module).__name__}", module, function
        self._whole, self._count = [save(self._call[0], x) for x in tensors], count

    def add(self, *args: Tensor) -> Tensor:
        is_kept = bool(_thread.tally and _thread.tally.are_kept)
        return self._record_and_hook(Call(*self._call), args, {}, args, is_kept)

    def _count_saved(self, call: Call) -> None:
        if _thread.tally:
            _thread.tally.size += call.saved.count_bytes(call.module)

    def _restore(self, index: int) -> None:
        self._fill(index, [slot.unpack().chunk(self._count)[index] for slot in self._whole])
