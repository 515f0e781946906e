"""Runtime checks are computed on the device. They are read at once, or deferred to save a sync."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from revformer.errors import RevformerError, require_choice
from revformer.reversible.forwards import Forward, forwards_of
from revformer.torch_private import has_values

Explain = Callable[[list[bool]], RevformerError]  # makes the error from the failed flags


class DeferredChecks:
    """Collects the checks of many passes, so that a training loop reads them all in one GPU sync.

    No check raises meanwhile, so all ranks finish their passes together. If `any_failed` is true,
    the results of those passes are meaningless.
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

    def any_failed(self, device: torch.device) -> Tensor:
        """Whether any check has failed, as a tensor, so without a sync."""
        flags = [flags.to(device) for flags, _ in (*self._ranges, *self._checks)]
        flags += [small.to(device) for small in self._small]
        return torch.cat(flags).any() if flags else torch.zeros((), dtype=torch.bool, device=device)

    def peak(self) -> float:
        """The first value beyond a stream's range, or 0. Later ones may only follow from it."""
        return next((float(peaks[beyond][0]) for beyond, peaks in self._ranges if beyond.any()), 0)

    def error(self) -> RevformerError | None:
        """The error of the first check that has failed."""
        return next(filter(None, (_error(*check) for check in self._checks)), None)


class Guarded(nn.Module):
    """A module that hands its checks to `_deferred` if that is set, or else raises at once."""

    _deferred: DeferredChecks | None = None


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
def deferring_checks(model: nn.Module) -> Iterator[DeferredChecks]:
    parts = (part for module in model.modules() for part in (module, *forwards_of(module)))
    modules, deferred = (
        [part for part in parts if isinstance(part, Guarded | Forward)],
        DeferredChecks(),
    )
    before = [module._deferred for module in modules]
    for module in modules:
        module._deferred = deferred
    try:
        yield deferred
    finally:
        for module, outer in zip(modules, before, strict=True):
            module._deferred = outer


def check(failed: Tensor, explain: Explain, deferred: DeferredChecks | None) -> None:
    """Raise if any of the flags in `failed` is set, unless checks are deferred."""
    if deferred:
        deferred.note_check(failed, explain)
    elif error := _error(failed, explain):
        raise error


def _error(failed: Tensor, explain: Explain) -> RevformerError | None:
    return explain(failed.tolist()) if has_values(failed) and failed.any() else None
