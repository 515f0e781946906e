"""`memory="auto"`: the first sublayers keep their activations, for as long as a budget lasts."""

import re
import warnings
from collections.abc import Sequence

from torch import Tensor, nn

from revformer.errors import ConfigError
from revformer.free_memory import default_budget
from revformer.reversible.replay.saved import SavedTensors, is_nested

_UNITS = {"": 1, "b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_budget(budget: float | str | None, name: str = "memory_budget") -> int | None:
    """Bytes, from a number of them or from a text such as "512MiB" or "1.5 GB"."""
    if budget is None:
        return None
    found = re.fullmatch(
        r"\s*((?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*([a-z]*)\s*", str(budget).lower()
    )
    # A small bare number is more likely meant as gigabytes than as bytes.
    if not found or found[2] not in _UNITS or (not found[2] and float(found[1]) < 1024):
        raise ConfigError(f"{name}={budget} is not a size with a unit, as in 512MiB or 8GB.")
    return max(1, int(float(found[1]) * _UNITS[found[2]]))


class ActivationBudget:
    """Decides which calls of a tape keep their activations, by the bytes that they really saved.

    The first calls keep them. So the backward pass stops inverting where those begin, and needs no
    copy of the streams.
    """

    def __init__(self, budget: int | None) -> None:
        self._budget, self._is_given = budget, budget is not None
        self._kept: list[tuple[SavedTensors, int]] = []
        self._total = self._largest = 0
        self.is_open = True  # until the budget is used up

    def enter(self, saved: SavedTensors, sublayer: nn.Module, streams: Sequence[Tensor]) -> None:
        if self._budget is None:
            self._budget = default_budget(streams[0].device)
        size = saved.count_bytes(sublayer)
        self._largest = max(self._largest, size)
        if self.is_open:
            self._kept.append((saved, size))
            self._total += size
        # Room for the streams, their gradients, the stack's input and output, and the largest
        # sublayer with gradients as large as its activations.
        reserve = 3 * sum(stream.nbytes for stream in streams) + 2 * self._largest
        while self._kept and self._total + reserve > self._budget:
            dropped, size = self._kept.pop()
            dropped.clear()
            self._total, self.is_open = self._total - size, False

    def close(self, streams: Sequence[Tensor]) -> bool:
        """Returns whether any call has to be rewound."""
        for saved, _ in self._kept if is_nested() else ():
            saved.hand_over()
        self._kept.clear()
        least = 5 * sum(stream.nbytes for stream in streams)
        if self._is_given and self._budget is not None and self._budget < least:
            warnings.warn(
                f"memory_budget={self._budget / 2**20:.4g}MiB is too small for this input, even "
                "with every sublayer rewound; use fewer or shorter sequences in a pass.",
                stacklevel=1,
            )
        return not self.is_open
