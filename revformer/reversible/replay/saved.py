"""Take the tensors that autograd saves out of a graph, and put them back from a second run."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from revformer.errors import ReplayError
from revformer.reversible.replay.recipes import Recipes, following
from revformer.reversible.replay.repetition import Samples
from revformer.torch_private import after_backward, backward_id, graph_is_retained, version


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

    __slots__ = ("__weakref__", "name", "rebuild", "refill", "tensor", "version")

    def __init__(self, name: str, refill: Callable[[], None] | None) -> None:
        self.name, self.refill = name, refill
        self.tensor: Tensor | None = None
        self.rebuild: Callable[[], Tensor] | None = None  # stands in for the tensor
        self.version = 0

    def fill(self, tensor: Tensor, recipes: Recipes | None) -> None:
        self.rebuild = recipes.find(tensor) if recipes else None
        self.tensor, self.version = None if self.rebuild else tensor.detach(), version(tensor)

    def unpack(self) -> Tensor:
        if self.tensor is None and self.rebuild is None and self.refill is not None:
            self.refill()
        if self.rebuild is not None:
            return self.rebuild()
        assert self.tensor is not None
        if version(self.tensor) != self.version:  # hooks switch off autograd's own check
            raise ReplayError(
                f"In {self.name}, a tensor of shape {tuple(self.tensor.shape)} that the gradient "
                "needs has been modified by an inplace operation; use the out-of-place form."
            )
        return self.tensor


class SavedTensors:
    """The slots of one run of a module, in the order in which autograd saved them."""

    __slots__ = ("__weakref__", "_layout", "_name", "_slots", "is_filled")

    def __init__(self, name: str) -> None:
        self._name = name
        self._slots: list[weakref.ref[_Slot]] = []
        self._layout = 0  # a hash of all shapes and dtypes
        self.is_filled = False

    @property
    def is_empty(self) -> bool:
        return not self._slots

    def tensors(self) -> list[Tensor]:
        slots = (reference() for reference in self._slots)
        return [slot.tensor for slot in slots if slot and slot.tensor is not None]

    @contextmanager
    def first_run(
        self,
        refill: Callable[[], None],
        recipes: Recipes | None = None,
        samples: Samples | None = None,
    ) -> Iterator[None]:
        """Once the caller has cleared the slots, a backward pass that misses one calls `refill`."""

        def pack(tensor: Tensor) -> _Slot:
            slot = _Slot(self._name, refill)
            slot.fill(tensor, recipes)  # held while the run lasts, which may take gradients itself
            if samples:
                samples.note(tensor)
            self._slots.append(weakref.ref(slot))
            self._layout = hash((self._layout, tensor.shape, tensor.dtype))
            return slot

        with _hooks(pack), following(recipes):
            yield
        self.is_filled = True
        recipes = samples = None  # the graph keeps `pack`, and all that it refers to

    @contextmanager
    def dropping(self, refill: Callable[[], None]) -> Iterator[None]:
        with self.first_run(refill):
            yield
        self.clear()

    @contextmanager
    def second_run(
        self, recipes: Recipes | None = None, samples: Samples | None = None
    ) -> Iterator[None]:
        """Afterwards, `is_filled` says whether this run saved what the first did."""
        self.is_filled = False
        slots, layout = iter(self._slots), 0

        def pack(tensor: Tensor) -> _Slot:
            nonlocal layout
            if (reference := next(slots, None)) and (slot := reference()):
                slot.fill(tensor, recipes)
            if samples:
                samples.note(tensor)
            layout = hash((layout, tensor.shape, tensor.dtype))
            own = _Slot(self._name, None)
            own.fill(tensor, recipes)
            return own

        # A retained graph frees no slots by itself, so each refill empties the one before.
        if _thread.retained and (previous := _thread.retained()):
            previous.clear()
        _thread.retained = weakref.ref(self) if graph_is_retained() else None
        if _thread.retained and backward_id() is not None:
            after_backward(self.clear)
        try:
            with _hooks(pack), following(recipes):
                yield
            self.is_filled = layout == self._layout
        finally:
            if not self.is_filled:
                self.clear()

    def clear(self) -> None:
        self.is_filled = False
        for reference in self._slots:
            if slot := reference():
                slot.tensor = slot.rebuild = None


@contextmanager
def _hooks(pack: Callable[[Tensor], _Slot]) -> Iterator[None]:
    with storing(), saved_tensors_hooks(pack, _Slot.unpack):
        yield
