"""The guards' verdicts arise on the device. They are read at once, or left for a `Watch`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from revformer.errors import RevformerError, require_choice
from revformer.reversible.forwards import Forward, forwards_of
from revformer.torch_private import has_values

Explain = Callable[[list[bool]], RevformerError]  # from the flags, of which some are set


class Watch:
    """Collects the verdicts of many passes, so that a training loop reads them all in one wait.

    No guard raises meanwhile, so all ranks finish their passes together. Once `alarm` is set, the
    results of those passes are meaningless.
    """

    def __init__(self) -> None:
        self._ranges: list[tuple[Tensor, Tensor]] = []
        self._small: list[Tensor] = []
        self._checks: list[tuple[Tensor, Explain]] = []

    def note_range(self, peaks: Tensor, limit: float) -> None:
        self._ranges.append((~(peaks <= limit), peaks))

    def note_small(self, flags: Tensor) -> None:
        """Where set, the input of a stream was too small for its grid."""
        self._small.append(flags)

    def has_small_input(self) -> bool:
        return any(flags.any() for flags in self._small)

    def note_check(self, failed: Tensor, explain: Explain) -> None:
        self._checks.append((failed, explain))

    def alarm(self, device: torch.device) -> Tensor:
        """Whether any guard has a complaint, without waiting for the answer."""
        flags = [flags.to(device) for flags, _ in (*self._ranges, *self._checks)]
        flags += [small.to(device) for small in self._small]
        return torch.cat(flags).any() if flags else torch.zeros((), dtype=torch.bool, device=device)

    def peak(self) -> float:
        """The first value beyond a stream's range, from which later ones may follow; or 0."""
        return next((float(peaks[beyond][0]) for beyond, peaks in self._ranges if beyond.any()), 0)

    def error(self) -> RevformerError | None:
        """Of the first check that has failed."""
        return next(filter(None, (_error(*check) for check in self._checks)), None)


class Guarded(nn.Module):
    """A module whose guards report to the watch that it has during a call, if any."""

    _watch: Watch | None = None


class MemoryMode(Guarded):
    """A module with a choice of what it keeps for the backward pass."""

    memory_modes: tuple[str, ...] = "reversible", "checkpoint", "store"

    @property
    def memory(self) -> str:
        return self._memory

    @memory.setter
    def memory(self, memory: str) -> None:
        require_choice(self.memory_modes, memory=memory)
        self._memory = memory


@contextmanager
def watching(model: nn.Module) -> Iterator[Watch]:
    parts = (part for module in model.modules() for part in (module, *forwards_of(module)))
    modules, watch = [part for part in parts if isinstance(part, Guarded | Forward)], Watch()
    before = [module._watch for module in modules]
    for module in modules:
        module._watch = watch
    try:
        yield watch
    finally:
        for module, outer in zip(modules, before, strict=True):
            module._watch = outer


def check(failed: Tensor, explain: Explain, watch: Watch | None) -> None:
    """Raise if any of the flags in `failed` is set, unless there is a watch to leave that to."""
    if watch:
        watch.note_check(failed, explain)
    elif error := _error(failed, explain):
        raise error


def _error(failed: Tensor, explain: Explain) -> RevformerError | None:
    return explain(failed.tolist()) if has_values(failed) and failed.any() else None
