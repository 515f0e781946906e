"""Go forward through a sequence slice by slice: for hidden states, evaluation and prompts."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from revformer.attention.padding import Packing
from revformer.kernels.layout import zero_padding
from revformer.models.caches import Carry
from revformer.models.documents import check_documents, find_documents
from revformer.torch_private import never_compiled

Carries = list[dict[str, Tensor]]  # for each layer


def one_slice(model: Any, tokens: Tensor, start: int, before: Carries) -> tuple[Tensor, Carries]:
    """Its hidden states, and what it leaves to the next."""
    carries = [Carry(start, tensors, {}) for tensors in before]
    return model.stack(model.embed(tokens), None, carries), [carry.after for carry in carries]


class SliceReader:
    """Each call of `read` goes on where the last one ended."""

    def __init__(self, model: Any) -> None:
        model.stack._check_sliceable()
        self._model, self._size, self._start = model, model.config.slice_len, 0
        self._before: Carries = [{} for _ in model.stack.layers]

    def read(self, tokens: Tensor) -> Iterator[Tensor]:
        """The hidden states of each slice."""
        for part in tokens.split(self._size, 1):
            hidden, self._before = one_slice(self._model, part, self._start, self._before)
            self._start += part.shape[1]
            yield hidden


def without_gaps(
    function: Callable[..., Tensor],
    inputs: list[Tensor],
    mask: Tensor | None,
    documents: Tensor | None,
    slice_len: int,
) -> Tensor:
    """`function(*inputs)` on rows that each start with one whole document, since slices know
    neither masks nor documents. Whatever follows it in its row is hidden by causality."""
    if documents is not None:
        check_documents(documents, inputs[0].shape)
        found = find_documents(documents, mask, slice_len)
        inputs = [zero_padding(x, mask) for x in inputs]
        return zero_padding(found.apart(lambda *rows: function(*rows[:-1]), *inputs), mask)
    if mask is None:
        return function(*inputs)
    packing = Packing(mask)
    return packing.unpack(function(*map(packing.pack, inputs)))


@never_compiled
def sliced_hidden_states(
    model: Any, tokens: Tensor, mask: Tensor | None, documents: Tensor | None
) -> Tensor:
    def read(tokens: Tensor) -> Tensor:
        return torch.cat([*SliceReader(model).read(tokens)], 1)

    return without_gaps(read, [tokens], mask, documents, model.config.slice_len)


def continuing(model: Any, prompt_mask: Tensor | None) -> Callable[[Tensor, Tensor | None], Tensor]:
    """A function from further tokens to the hidden state of the last one. Padded prompts go one
    by one, since all rows of a slice start at the same position."""
    readers = [SliceReader(model) for _ in range(1 if prompt_mask is None else len(prompt_mask))]

    def last(tokens: Tensor, mask: Tensor | None) -> Tensor:
        rows = list(tokens.chunk(len(readers)))
        if mask is not None:
            rows = [row[:, real] for row, real in zip(rows, mask, strict=True)]
        pairs = zip(readers, rows, strict=True)
        return torch.cat([deque(reader.read(row), 1)[0][:, -1] for reader, row in pairs])

    return last
