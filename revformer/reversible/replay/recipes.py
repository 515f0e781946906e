"""Large activations that are cheaper to recompute than to keep.

A sublayer's input, its normalised form and the like are saved first and needed last, so they would
stay in memory through the sublayer's whole backward pass. A slot holds a *recipe* instead: a
function that recomputes the tensor. It repeats the same operation on the same bits, so it changes
no result.
"""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from revformer.reversible.replay.undo import defer
from revformer.torch_private import version

# In elements. Below these the memory is not worth a few percent of time.
SMALLEST = {"cpu": 1 << 21, "other": 1 << 25}


class _ThreadState(threading.local):
    recipes: "Recipes | None" = None


_thread = _ThreadState()


def rebuildable(function: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """`function(x, *arguments)`, for a cheap function without randomness or side effects."""
    y = function(x, *arguments)
    if not torch.compiler.is_compiling() and _thread.recipes:
        _thread.recipes.derive(y, function, x, arguments)
    return y


def follow(recipes: "Recipes | None") -> None:
    """Have `rebuildable` add to `recipes`, until `undoing` ends."""
    if recipes is not _thread.recipes:
        defer(setattr, _thread, "recipes", _thread.recipes)
        _thread.recipes = recipes


class _Recipe:
    def __init__(self, tensor: Tensor, make: Callable[[], Tensor]) -> None:
        self.identity, self._make = (tensor.dtype, version(tensor)), make
        self._made: Tensor | None = None

    def get(self, keep: bool) -> Tensor:
        """With `keep`, the tensor is cached for as long as a slot holds this recipe."""
        with torch.no_grad():
            made = self._make() if self._made is None else self._made
        self._made = made if keep else self._made
        return made


class Recipes:
    """The recipes of one run of a sublayer. They are keyed by storage, so they cover views too."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Any, _Recipe] = WeakKeyDictionary()

    @classmethod
    def starting_from(cls, x: Tensor, make: Callable[[], Tensor]) -> "Recipes | None":
        if x.numel() < SMALLEST["cpu" if x.is_cpu else "other"] or not _has_storage(x):
            return None
        recipes = cls()
        recipes._known[x.untyped_storage()] = _Recipe(x, make)
        return recipes

    def find(self, tensor: Tensor, keep: bool = True) -> Callable[[], Tensor] | None:
        recipe = self._known.get(tensor.untyped_storage()) if _has_storage(tensor) else None
        if recipe is None or recipe.identity != (tensor.dtype, version(tensor)):
            return None
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: recipe.get(keep).as_strided(*view)

    def derive(
        self, y: Tensor, function: Callable[..., Tensor], x: Tensor, arguments: tuple
    ) -> None:
        source = self.find(x, keep=False)
        if source is None or not _has_storage(y) or y.untyped_storage() in self._known:
            return
        kind = x.device.type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # Without their graphs, which hold the slots that will hold this recipe.
        constants = [a.detach() if isinstance(a, Tensor) else a for a in arguments]

        def make() -> Tensor:
            with torch.autocast(*autocast, cache_enabled=False):
                return function(source(), *constants)

        self._known[y.untyped_storage()] = _Recipe(y, make)


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
