"""Keep the documents that are packed into a row from seeing each other.

There are two ways. With `Documents`, a layer gets each document as a row of its own. So any layer
serves, a user's too, and computes for a document just what it would compute for it alone. But the
host must know the lengths, and would wait for a GPU to tell them. So there, layers that can take
the rows as they are get `Packed`, and their kernels keep the documents apart.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from revformer.errors import InputError
from revformer.reversible.auxiliary import on_share
from revformer.torch_private import never_compiled

_USUAL_LIKENESS = 0.7


class Packed(NamedTuple):
    """Both are [batch, length]."""

    starts: Tensor  # the place in its row at which each token's document starts, in int32
    positions: Tensor  # within the document

    @classmethod
    def of(cls, ids: Tensor, mask: Tensor | None = None) -> "Packed":
        """A document is a run of equal `ids`. Padding must come last, and is a document too."""
        places = torch.arange(ids.shape[1], dtype=torch.int32, device=ids.device)
        is_first = ids != ids.roll(1, 1)
        if mask is not None:
            is_first |= mask != mask.roll(1, 1)
        starts = (places * is_first).cummax(1).values.contiguous()
        return cls(starts, places - starts)


class Documents(NamedTuple):
    """Documents of similar lengths share a batch, of which less than a third is padding.

    A nest of tensors, and so safe to replay. Indices count through all [batch, length].
    """

    tokens: Tensor  # the index of each token of each batch of documents
    masks: tuple[Tensor, ...]  # for each batch, [documents, longest]
    counts: tuple[int, ...]  # for each batch, its real tokens
    places: Tensor  # [batch, length]: where each token stands among `tokens`
    positions: Tensor  # [batch, length]: within its document

    def apart(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs, mask)` on each batch of documents, put back as [batch, length, ...].

        What it gives at padding is dropped. The rows' own padding gets arbitrary values.
        """
        sizes = [mask.numel() for mask in self.masks]
        parts = [x.flatten(0, 1)[self.tokens].split(sizes) for x in inputs]
        total, results = sum(self.counts), []
        for mask, count, *batch in zip(self.masks, self.counts, *parts, strict=True):
            rows = [x.unflatten(0, mask.shape) for x in batch]
            results.append(on_share(count / total, function, *rows, mask).flatten(0, 1))
        return torch.cat(results)[self.places]


@never_compiled
def find_documents(
    ids: Tensor, mask: Tensor | None, most_tokens: int | None = None, likeness: float | None = None
) -> Documents:
    """A document is a run of equal `ids` among a row's real tokens. This waits for the device.

    A batch has at most `most_tokens`, unless it is a single document. `likeness` is the least share
    of a batch's longest document that the others have: at 1, there is no padding.
    """
    real = np.arange(ids.numel()) if mask is None else np.flatnonzero(mask.cpu().numpy())
    real = real if len(real) else np.zeros(1, np.int64)  # a layer must still be called
    values, rows = ids.cpu().numpy().ravel()[real], real // ids.shape[1]
    starts = np.flatnonzero(np.r_[True, (values[1:] != values[:-1]) | (rows[1:] != rows[:-1])])
    lengths = np.diff(starts, append=len(real))
    order = np.argsort(-lengths, kind="stable")

    likeness = _USUAL_LIKENESS if likeness is None else likeness
    tokens: list[np.ndarray] = []
    masks, (places, positions) = [], np.zeros((2, ids.numel()), np.int64)
    while len(order):
        longest = lengths[order[0]]
        count = np.count_nonzero(lengths[order] >= likeness * longest)
        batch, order = np.split(order, [min(count, max(1, (most_tokens or 2**62) // longest))])
        within = np.broadcast_to(np.arange(longest), (len(batch), longest))
        is_real = within < lengths[batch, None]
        indices = real[starts[batch, None] + within * is_real]
        places[indices[is_real]] = sum(x.size for x in tokens) + np.flatnonzero(is_real)
        positions[indices[is_real]] = within[is_real]
        tokens.append(indices.ravel())
        masks.append(is_real)

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(ids.device)

    whole = (tensor(x).view(ids.shape) for x in (places, positions))
    counts = tuple(int(mask.sum()) for mask in masks)
    return Documents(tensor(np.concatenate(tokens)), tuple(map(tensor, masks)), counts, *whole)


def check_documents(ids: Tensor | None, shape: tuple[int, ...]) -> None:
    if ids is not None and (ids.shape != shape or ids.is_floating_point()):
        raise InputError(
            f"documents is {ids.dtype} of shape {tuple(ids.shape)}; pass integers of shape "
            f"{tuple(shape)}, equal within a document."
        )
