"""Take the tensors that autograd saves out of a graph, and put them back from a second run."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from revformer.errors import ReplayError
from revformer.reversible.internals import after_backward, backward_id, graph_is_retained, version


class _ThreadState(threading.local):
    depth = 0
    retained: "weakref.ref[SavedTensors] | None" = None


_thread = _ThreadState()


def effective_memory(memory: str) -> str:
    """There is nothing to free without gradients, or where an enclosing module frees it all."""
    return memory if torch.is_grad_enabled() and not _thread.depth else "store"


@contextmanager
def storing() -> Iterator[None]:
    """Make the reversible modules that are called inside save tensors as any other module does."""
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1


class _Slot:
    """Stands in the graph for one saved tensor.

    The graph owns its slots, and the slots own whatever can refill them. So all is freed with
    the graph, and a refilled tensor is freed as soon as its node has run.
    """

    __slots__ = ("__weakref__", "name", "refill", "tensor", "version")

    def __init__(self, name: str, refill: Callable[[], None] | None) -> None:
        self.name, self.refill = name, refill
        self.tensor: Tensor | None = None
        self.version = 0

    def fill(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), version(tensor)

    def unpack(self) -> Tensor:
        if self.tensor is None and self.refill is not None:
            self.refill()
        assert self.tensor is not None
        if version(self.tensor) != self.version:  # hooks switch off autograd's own check
            raise ReplayError(
                f"In {self.name}, a tensor of shape {tuple(self.tensor.shape)} that the gradient "
                "needs has been modified by an inplace operation; use the out-of-place form."
            )
        return self.tensor


class SavedTensors:
    """The slots of one run of a module, in the order in which autograd saved them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._slots: list[weakref.ref[_Slot]] = []
        self.layout: list[tuple[torch.Size, torch.dtype]] = []
        self.is_filled = False

    @contextmanager
    def dropping(self, refill: Callable[[], None]) -> Iterator[None]:
        """Wrap the first run. `refill` is called when the backward pass misses a tensor."""

        def pack(tensor: Tensor) -> _Slot:
            slot = _Slot(self._name, refill)
            slot.fill(tensor)  # held until the run ends, which may take gradients of its own
            self._slots.append(weakref.ref(slot))
            self.layout.append((tensor.shape, tensor.dtype))
            return slot

        with _hooks(pack):
            yield
        self.clear()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Wrap the second run. Afterwards, `is_filled` says whether it saved what the first did."""
        self.is_filled = False
        layout: list[tuple[torch.Size, torch.dtype]] = []

        def pack(tensor: Tensor) -> _Slot:
            if len(layout) < len(self._slots) and (slot := self._slots[len(layout)]()):
                slot.fill(tensor)
            layout.append((tensor.shape, tensor.dtype))
            own = _Slot(self._name, None)
            own.fill(tensor)
            return own

        # A retained graph frees no slots by itself, so each refill empties the one before.
        if _thread.retained and (previous := _thread.retained()):
            previous.clear()
        _thread.retained = weakref.ref(self) if graph_is_retained() else None
        if _thread.retained and backward_id() is not None:
            after_backward(self.clear)
        try:
            with _hooks(pack):
                yield
            self.is_filled = layout == self.layout
        finally:
            if not self.is_filled:
                self.clear()

    def clear(self) -> None:
        self.is_filled = False
        for reference in self._slots:
            if slot := reference():
                slot.tensor = None


@contextmanager
def _hooks(pack: Callable[[Tensor], _Slot]) -> Iterator[None]:
    with storing(), saved_tensors_hooks(pack, _Slot.unpack):
        yield
