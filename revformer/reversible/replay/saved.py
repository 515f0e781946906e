"""Take the tensors that autograd saves out of a graph, and put them back from a second run."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from revformer.errors import ReplayError
from revformer.reversible.replay.recipes import Recipes, follow
from revformer.reversible.replay.repetition import Samples
from revformer.torch_private import (
    after_backward,
    backward_id,
    graph_is_retained,
    is_traced,
    version,
)


class _ThreadState(threading.local):
    depth = 0
    retained: "weakref.ref[SavedTensors] | None" = None


_thread = _ThreadState()


def effective_memory(memory: str) -> str:
    """Nothing is freed without gradients, in a trace, or where an enclosing module frees it all."""
    return memory if torch.is_grad_enabled() and not (_thread.depth or is_traced()) else "store"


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

    __slots__ = ("__weakref__", "content", "name", "refill", "version")

    content: Tensor | Callable[[], Tensor] | None  # the tensor, or its recipe
    name: str
    refill: Callable[[], None] | None
    version: int

    def unpack(self) -> Tensor:
        if self.content is None and self.refill is not None:
            self.refill()
        if not isinstance(content := self.content, Tensor):
            assert content is not None
            return content()
        if version(content) != self.version:  # hooks switch off autograd's own check
            raise ReplayError(
                f"In {self.name}, a tensor of shape {tuple(content.shape)} that the gradient "
                "needs has been modified by an inplace operation; use the out-of-place form."
            )
        return content


class _Run:
    """A context in which all that autograd saves goes into `slots`, or new ones past their end."""

    def __init__(
        self,
        name: str,
        slots: Iterable["weakref.ref[_Slot]"],
        refill: Callable[[], None] | None,
        recipes: Recipes | None,
        samples: Samples | None,
        is_brief: bool = False,
    ) -> None:
        self._is_brief = is_brief
        self._name, self._slots, self._refill = name, iter(slots), refill
        self._recipes, self._samples = recipes, samples
        self.made: list[weakref.ref[_Slot]] = []
        self.layout: list[tuple[torch.Size, torch.dtype]] = []

    def __enter__(self) -> "_Run":
        saved_tensors_hooks(self._pack, _Slot.unpack).__enter__()
        self._outer = follow(self._recipes)
        _thread.depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        _thread.depth -= 1
        follow(self._outer)
        saved_tensors_hooks(self._pack, _Slot.unpack).__exit__()
        self._recipes = self._samples = self._outer = None  # the graph keeps this object

    def _pack(self, tensor: Tensor) -> _Slot:
        reference = next(self._slots, None)
        if (slot := reference() if reference else None) is None:
            slot = _Slot()
            slot.name, slot.refill = self._name, self._refill
            self.made.append(weakref.ref(slot))
        # Filled in a first run too, which may take gradients itself.
        if self._recipes and (recipe := self._recipes.find(tensor)):
            slot.content = recipe
        else:  # with its graph, a tensor closes a cycle that only emptying the slot breaks
            slot.content = tensor if self._is_brief or tensor.is_leaf else tensor.detach()
        slot.version = version(tensor)
        self.layout.append((tensor.shape, tensor.dtype))
        if self._samples:
            self._samples.note(tensor)
        return slot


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
        return [slot.content for slot in slots if slot and isinstance(slot.content, Tensor)]

    @contextmanager
    def first_run(
        self,
        refill: Callable[[], None],
        recipes: Recipes | None = None,
        samples: Samples | None = None,
        drop: bool = True,
    ) -> Iterator[None]:
        """Empties the slots on exit if `drop`. A backward pass that misses one calls `refill`."""
        run = _Run(self._name, (), refill, recipes, samples, drop)
        try:
            with run:
                yield
        finally:
            self._slots, self._layout, self.is_filled = run.made, hash((*run.layout,)), True
            run.layout.clear()
            if drop:
                self.clear()

    @contextmanager
    def second_run(
        self, recipes: Recipes | None = None, samples: Samples | None = None
    ) -> Iterator[None]:
        """Afterwards, `is_filled` says whether this run saved what the first did."""
        self.is_filled = False
        # A retained graph frees no slots by itself, so each refill empties the one before.
        if _thread.retained and (previous := _thread.retained()):
            previous.clear()
        _thread.retained = weakref.ref(self) if graph_is_retained() else None
        if _thread.retained and backward_id() is not None:
            after_backward(self.clear)
        try:
            with _Run(self._name, self._slots, None, recipes, samples) as run:
                yield
            self.is_filled = hash((*run.layout,)) == self._layout
        finally:
            if not self.is_filled:
                self.clear()

    def clear(self) -> None:
        self.is_filled = False
        for reference in self._slots:
            if slot := reference():
                slot.content = None
