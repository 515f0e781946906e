"""Take the tensors that autograd saves out of a graph, and put them back from a second run."""

import threading
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from revformer.errors import ReplayError
from revformer.reversible.replay.recipes import Recipes, follow
from revformer.reversible.replay.repetition import Samples
from revformer.reversible.replay.undo import defer
from revformer.torch_private import (
    after_backward,
    backward_id,
    graph_is_retained,
    is_traced,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
    storages_in,
    version,
)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.run: _Run | None = None  # the innermost active run
        self.depth = 0  # the number of active runs
        self.is_storing = False
        self.retained: dict[int, weakref.ref[SavedTensors]] = {}  # the last refilled, by depth


_thread = _ThreadState()


class FilledError(Exception):
    """Ends a second run that has filled its last slot, and whose output is not needed."""


def is_storing() -> bool:
    """Whether recomputation is off, so that all modules save their tensors as usual."""
    return not torch.is_grad_enabled() or _thread.is_storing or is_traced()


def effective_memory(memory: str) -> str:
    """The memory mode to use. Inside another recorded call, which drops all saved tensors anyway,
    it is "store".

    The exception is a call that runs a whole model, as on one slice, which would store too much.
    """
    run = _thread.run
    return "store" if is_storing() or (run and not run.is_deep) else memory


def is_nested() -> bool:
    return _thread.run is not None


def store_all() -> None:
    """Make `is_storing` true, until `undoing` ends."""
    defer(setattr, _thread, "is_storing", _thread.is_storing)
    _thread.is_storing = True


def save(name: str, tensor: Tensor) -> "Slot":
    """Hold a tensor as autograd would. So inside a run it is dropped, and refilled when needed."""
    if (run := _thread.run) is None:
        slot = Slot()
        slot.name, slot.refill, slot.version = name, None, version(tensor)
        slot.content = tensor.detach()
        return slot
    slot = run.pack(tensor.detach())
    if len(run.layout) == run.enough:
        raise FilledError
    return slot


class Slot:
    """The placeholder that the autograd graph holds instead of one saved tensor.

    The graph owns its slots, and the slots own whatever can refill them. So all is freed with the
    graph, and a refilled tensor is freed as soon as its node has run.
    """

    __slots__ = ("__weakref__", "content", "name", "refill", "version")

    content: Tensor | Callable[[], Tensor] | None  # the tensor, or a function that gives it
    name: str
    refill: Callable[[], None] | None
    version: int

    def is_stale(self) -> bool:
        return isinstance(self.content, Tensor) and version(self.content) != self.version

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
    """While it is active, tensors that autograd saves go into `slots`, and then into new slots."""

    def __init__(
        self,
        name: str,
        is_deep: bool,
        slots: Iterable["weakref.ref[Slot]"],
        refill: Callable[[], None] | None,
        recipes: Recipes | None,
        samples: Samples | None,
    ) -> None:
        self._name, self.is_deep, self._slots, self._refill = name, is_deep, iter(slots), refill
        self._recipes, self._samples = recipes, samples
        self.is_brief = False  # whether its slots are emptied as soon as it ends
        self.enough: int | None = None  # the count of slots at which `save` ends the run
        self.made: list[weakref.ref[Slot]] = []
        self.layout: list[tuple[torch.Size, torch.dtype]] = []
        self._outer, self._depth = _thread.run, _thread.depth
        follow(recipes)
        defer(self._end)
        _thread.run, _thread.depth = self, self._depth + 1
        push_saved_tensor_hooks(self.pack, Slot.unpack)

    def _end(self) -> None:
        pop_saved_tensor_hooks(self.pack)
        if _thread.run is self:
            _thread.run, _thread.depth = self._outer, self._depth
        self._recipes = self._samples = self._outer = None  # the graph keeps this object
        self.layout = []

    def pack(self, tensor: Tensor) -> Slot:
        """This runs for every saved tensor, so it is kept lean."""
        if (reference := next(self._slots, None)) is None or (slot := reference()) is None:
            slot = Slot()
            slot.name, slot.refill = self._name, self._refill
            self.made.append(weakref.ref(slot))
        # Filled in a first run too, since the module may call autograd itself.
        if recipe := self._recipes and self._recipes.find(tensor):
            slot.content = recipe
        else:  # with its graph, a tensor closes a cycle that only emptying the slot breaks
            slot.content = tensor if self.is_brief or tensor.is_leaf else tensor.detach()
        slot.version = version(tensor)
        if (samples := self._samples) and samples.wanted >> (number := len(self.layout)) & 1:
            samples.note(tensor, number, not recipe)
        self.layout.append((tensor.shape, tensor.dtype))
        return slot


class SavedTensors:
    """The slots of one call of a module, in the order in which autograd saved them.

    A run begins with `first_run` or `second_run`, lasts until `undoing` ends, and calls `finish`
    before that if it succeeds.
    """

    __slots__ = ("__weakref__", "_depth", "_is_deep", "_layout", "_name", "_slots", "is_filled")

    def __init__(self, name: str, is_deep: bool = False) -> None:
        self._name, self._is_deep, self._depth = name, is_deep, _thread.depth
        self._slots: list[weakref.ref[Slot]] = []
        self._layout: int | None = None  # a hash of all shapes and dtypes
        self.is_filled = False

    @property
    def is_empty(self) -> bool:
        return not self._slots

    def first_run(
        self,
        refill: Callable[[], None] | None,
        recipes: Recipes | None = None,
        samples: Samples | None = None,
        is_brief: bool = False,
    ) -> None:
        """A backward pass that finds a slot empty calls `refill`."""
        run = _Run(self._name, self._is_deep, (), refill, recipes, samples)
        run.is_brief, self._slots = is_brief, run.made

    def second_run(self, recipes: Recipes | None, samples: Samples | None, may_end: bool) -> None:
        """With `may_end`, `save` raises `FilledError` at the last slot."""
        self.is_filled = False
        # A retained graph frees no slots by itself, so each refill empties the one before.
        if (before := _thread.retained.pop(self._depth, None)) and (previous := before()):
            previous.clear()
        if graph_is_retained():
            _thread.retained[self._depth] = weakref.ref(self)
            if backward_id() is not None:
                after_backward(self.clear)
        defer(self._clear_unless_filled)
        run = _Run(self._name, self._is_deep, self._slots, None, recipes, samples)
        run.enough = len(self._slots) if may_end else None

    def finish(self) -> None:
        """The slots count as filled if this run has saved what the first one did."""
        assert _thread.run is not None
        layout = hash((*_thread.run.layout,))
        self._layout = layout if self._layout is None else self._layout
        self.is_filled = layout == self._layout

    def count_bytes(self, module: nn.Module) -> int:
        """The bytes that the slots hold now, not counting the weights and buffers of `module`."""
        slots = (reference() for reference in self._slots)
        storages = storages_in([slot.content for slot in slots if slot])
        held_anyway = storages_in([*module.parameters(), *module.buffers()])
        return sum(storages[key].nbytes() for key in storages.keys() - held_anyway.keys())

    def hand_over(self) -> None:
        """Move the slots' tensors to the enclosing recorded call, which drops and refills them."""
        for reference in self._slots:
            if (slot := reference()) and isinstance(slot.content, Tensor):
                slot.content = save(self._name, slot.unpack()).unpack

    def clear(self) -> None:
        self.is_filled = False
        for reference in self._slots:
            if slot := reference():
                slot.content = None

    def _clear_unless_filled(self) -> None:
        if not self.is_filled:
            self.clear()
