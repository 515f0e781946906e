"""Have the system read the next layer into its file cache while this one computes."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from revformer.streaming.files import Stored, reading

_BLOCK, _PIECE = 1 << 21, 1 << 24  # bytes that Linux reads at a touch; that are mapped at a time


def read_ahead(layers: Sequence[Sequence[Stored]]) -> None:
    """From now on, the use of a layer's weight asks for the layers on either side of it."""
    reader = _Reader(layers)
    for index, layer in enumerate(layers):
        for stored in layer:
            stored.on_use = partial(reader.reach, index)


class _Reader:
    def __init__(self, layers: Sequence[Sequence[Stored]]) -> None:
        self._layers, self._current = layers, -1
        self._thread = ThreadPoolExecutor(1, "revformer-read-ahead")
        self._recent: deque[tuple[int, Future[None]]] = deque(maxlen=4)

    def reach(self, index: int) -> None:
        """Both sides, since a backward pass runs forward too, from a snapshot."""
        if index == self._current:
            return
        step, self._current = 1 if index > self._current else -1, index
        wanted = [n for n in (index, index + step, index - step) if 0 <= n < len(self._layers)]
        for _, task in self._recent:
            if task.done() and not task.cancelled():
                task.result()  # raises what went wrong there
        asked = {n for n, task in self._recent if n in wanted or not task.cancel()}
        for n in (n for n in wanted if n not in asked):
            self._recent.append((n, self._thread.submit(_ask_for, self._layers[n])))


def _ask_for(layer: Sequence[Stored]) -> None:
    """Touching one byte of a block makes the system read all of it."""
    for stored in layer:
        piece = _PIECE // stored.dtype.itemsize
        for first in range(0, stored.count, piece):
            with reading([stored.file]):
                data = stored.mapped(first, min(piece, stored.count - first)).view(torch.uint8)
                data[::_BLOCK].sum()
                data[-1:].sum()
