"""Take a sequence slice by slice, in memory that does not grow with its length.

All that a causal recurrent or local layer needs of earlier slices is a small carry (SLiM,
Likhosherstov et al. 2021). So the slices are a loop over the model, which is rewound like any
other: its snapshots are the carries.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from revformer.attention.padding import Packing
from revformer.free_memory import default_budget
from revformer.kernels.layout import zero_padding
from revformer.models.documents import check_documents, find_documents
from revformer.models.head import IGNORED
from revformer.reversible.auxiliary import on_share
from revformer.reversible.engine.call import Call
from revformer.reversible.replay.recording import run_plainly
from revformer.reversible.replay.saved import effective_memory
from revformer.reversible.replay.undo import defer, undoing
from revformer.reversible.sources.chain import Allowance, Chain
from revformer.torch_private import is_sharded, never_compiled

SNAPSHOTS = 16

Carries = list[dict[str, Tensor]]  # for each layer


class Slices:
    """Each call of `read` goes on where the last one ended."""

    def __init__(self, model: Any) -> None:
        model.stack._check_sliceable()
        self._model, self._start = model, 0
        self._before: Carries = [{} for _ in model.stack.layers]

    def read(self, tokens: Tensor, targets: Tensor | None = None) -> Iterator[Tensor]:
        """The hidden states of each slice or, given `targets`, the loss at each of its tokens."""
        model, size = self._model, self._model.config.slice_len
        parts = [x.split(size, 1) for x in (tokens, targets) if x is not None]
        chain = Chain(Allowance(SNAPSHOTS + 1), len(parts[0]), model.stack.layers._deferred)
        is_rewound = effective_memory("reversible") != "store"
        run = partial(model._on_slice, model.stack._sequence_group)
        for part in zip(*parts, strict=True):
            args, share = (
                (part[0], self._start, self._before, *part[1:]),
                part[0].shape[1] / tokens.shape[1],
            )
            if is_rewound:
                call = Call(f"The slice from token {self._start}", model, run, is_deep=True)
                result, self._before = on_share(share, chain.extend, call, args, {})
            else:
                result, self._before = on_share(share, run_plainly, run, *args)
            self._start += part[0].shape[1]
            yield result


@never_compiled
@undoing
def in_slices(
    model: Any,
    tokens: Tensor,
    mask: Tensor | None,
    documents: Tensor | None,
    targets: Tensor | None,
) -> Tensor:
    """The hidden states or, given `targets`, the loss at each token.

    Slices know neither masks nor documents. So each row is made to start with one whole document,
    and causality hides whatever follows it.
    """
    layers = model.stack.layers
    defer(vars(layers).update, {"_skips": None, "_budget_bytes": layers._budget_bytes})
    layers._skips = layers._draw_skips()  # a block is skipped for the whole sequence
    if layers.memory == "auto":  # every run of a slice must keep the same activations
        layers._budget_bytes = layers._budget_bytes or default_budget(tokens.device)
    mesh = next((p.device_mesh for p in model.parameters() if is_sharded(p)), None)

    def read(tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        length = tokens.shape[1]
        if mesh is not None:  # each slice gathers weights, so all ranks need as many
            dist.all_reduce(
                longest := tokens.new_tensor(length), dist.ReduceOp.MAX, mesh.get_group()
            )
            tokens = F.pad(tokens, (0, int(longest) - length))
            targets = (
                None
                if targets is None
                else F.pad(targets, (0, int(longest) - length), value=IGNORED)
            )
        return torch.cat([*Slices(model).read(tokens, targets)], 1)[:, :length]

    inputs = [tokens.long()] if targets is None else [tokens.long(), targets]
    if documents is not None:
        check_documents(documents, tokens.shape)
        found = find_documents(
            documents, mask, *(model.config.slice_len, None) if mesh is None else (None, 0)
        )
        inputs = [zero_padding(x, mask) for x in inputs]
        return zero_padding(found.apart(lambda *rows: read(*rows[:-1]), *inputs), mask)
    if mask is None:
        return read(*inputs)
    packing = Packing(mask)
    return packing.unpack(read(*map(packing.pack, inputs)))


def continuing(model: Any, prompt_mask: Tensor | None) -> Callable[[Tensor, Tensor | None], Tensor]:
    """A function from further tokens to the hidden state of the last one. Padded prompts go one
    by one, since all rows of a slice start at the same position."""
    readers = [Slices(model) for _ in range(1 if prompt_mask is None else len(prompt_mask))]

    def last(tokens: Tensor, mask: Tensor | None) -> Tensor:
        rows = list(tokens.chunk(len(readers)))
        if mask is not None:
            rows = [row[:, real] for row, real in zip(rows, mask, strict=True)]
        pairs = zip(readers, rows, strict=True)
        return torch.cat([deque(reader.read(row), 1)[0][:, -1] for reader, row in pairs])

    return last
