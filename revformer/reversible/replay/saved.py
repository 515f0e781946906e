"""Take the tensors that autograd saves out of a graph, and put them back from a second run."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from revformer.errors import ReplayError
from revformer.reversible.replay.recipes import Recipes, follow
from revformer.reversible.replay.repetition import Samples
from revformer.torch_private import (
    after_backward,
    backward_id,
    graph_is_retained,
    is_traced,
    storages_in,
    version,
)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.runs: list[_Run | None] = []  # those under way, and None for each `storing`
        self.retained: dict[int, weakref.ref[SavedTensors]] = {}  # by the runs around their own


_thread = _ThreadState()


def effective_memory(memory: str) -> str:
    """Nothing is freed without gradients, in a trace, or where an enclosing module frees it all."""
    return memory if torch.is_grad_enabled() and not (_thread.runs or is_traced()) else "store"


def is_storing() -> bool:
    """Whether even a module that drops tensors inside another's run should save them as usual."""
    return not torch.is_grad_enabled() or is_traced() or _thread.runs[-1:] == [None]


@contextmanager
def storing() -> Iterator[None]:
    """Make the reversible modules that are called inside save tensors as any other module does."""
    _thread.runs.append(None)
    try:
        yield
    finally:
        _thread.runs.pop()


def save(name: str, tensor: Tensor) -> Callable[[], Tensor]:
    """Save a tensor as autograd would, so inside a run it is dropped. Returns how to get it back.

    A second run that is only there to fill slots ends here if this was the last one.
    """
    run = _thread.runs[-1] if _thread.runs else None
    with torch.no_grad():
        slot = (run or _Run(name, (), None, None, None)).pack(tensor)
    if run and len(run.layout) == run.enough:
        raise _FilledError
    return slot.unpack


class _FilledError(Exception):
    """Ends a second run."""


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
        self.enough: int | None = None  # slots, after which `save` ends the run
        self._name, self._slots, self._refill = name, iter(slots), refill
        self._recipes, self._samples = recipes, samples
        self.made: list[weakref.ref[_Slot]] = []
        self.layout: list[tuple[torch.Size, torch.dtype]] = []

    def __enter__(self) -> "_Run":
        saved_tensors_hooks(self.pack, _Slot.unpack).__enter__()
        self._outer = follow(self._recipes)
        _thread.runs.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _thread.runs.pop()
        follow(self._outer)
        saved_tensors_hooks(self.pack, _Slot.unpack).__exit__()
        self._recipes = self._samples = self._outer = None  # the graph keeps this object

    def pack(self, tensor: Tensor) -> _Slot:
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

    __slots__ = ("__weakref__", "_layout", "_level", "_name", "_slots", "is_filled")

    def __init__(self, name: str) -> None:
        self._name, self._level = name, len(_thread.runs)
        self._slots: list[weakref.ref[_Slot]] = []
        self._layout = 0  # a hash of all shapes and dtypes
        self.is_filled = False

    @property
    def is_empty(self) -> bool:
        return not self._slots

    def count_bytes(self, module: nn.Module) -> int:
        """What the slots hold now, beyond the weights and buffers of `module`."""
        slots = (reference() for reference in self._slots)
        storages = storages_in([slot.content for slot in slots if slot])
        held_anyway = storages_in([*module.parameters(), *module.buffers()])
        return sum(storages[key].nbytes() for key in storages.keys() - held_anyway.keys())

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
        self, recipes: Recipes | None = None, samples: Samples | None = None, may_end: bool = False
    ) -> Iterator[None]:
        """Afterwards, `is_filled` says whether this run saved what the first did.

        With `may_end`, the body may be left early: see `save`.
        """
        self.is_filled = False
        # A retained graph frees no slots by itself, so each refill empties the one before.
        if (before := _thread.retained.pop(self._level, None)) and (previous := before()):
            previous.clear()
        if graph_is_retained():
            _thread.retained[self._level] = weakref.ref(self)
            if backward_id() is not None:
                after_backward(self.clear)
        run = _Run(self._name, self._slots, None, recipes, samples)
        run.enough = len(self._slots) if may_end else None
        try:
            with suppress(_FilledError), run:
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
