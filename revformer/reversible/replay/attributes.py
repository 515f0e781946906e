"""A snapshot of some modules' Python attributes, and of the contents of their containers."""

import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from enum import Enum
from itertools import chain
from operator import is_
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from revformer.reversible.replay.undo import defer

_PLAIN = (bool, int, float, str, type(None), Enum, torch.dtype, FunctionType, BuiltinFunctionType)
_COMMONEST = frozenset([bool, int, float, str, type(None)])  # quicker to look up
# Only these very types, since a subclass may give its methods another meaning.
_CONTAINERS = frozenset([list, set, deque, dict, OrderedDict, defaultdict, Counter])
_MOST_ITEMS = 256  # a larger container is a table or a log, and too slow to copy at every call
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}  # hooks, parameters and the like


class Attributes:
    """Create it before the first run, and call `end_first_run` after.

    Containers get their items back in place, so that all who share one still do.
    """

    def __init__(self, modules: Iterable[object]) -> None:
        self._live = [*map(vars, modules)]
        self._plain: list[dict[str, Any]] = []
        self._others: dict[tuple[int, str], Any] = {}  # by the module's number and the name
        for number, live in enumerate(self._live):
            self._plain.append(plain := {})
            for name in live.keys() - _TORCHS_OWN:
                kind = type(value := live[name])
                is_shape = kind is tuple and _COMMONEST.issuperset(map(type, value))
                if kind in _COMMONEST or is_shape or isinstance(value, _PLAIN):
                    plain[name] = value
                elif _is_state(value):
                    self._others[number, name] = value
        # If no copy of the items was kept, only the replay's changes are undone.
        self._contents: list[tuple[Any, list | None]] = []
        if self._others:
            containers = filter(_is_small_container, _walk(self._others.values()))
            self._contents = [(container, _items(container)) for container in containers]

    def end_first_run(self) -> None:
        """Drop references to autograd graphs, and to earlier outputs that the first run has
        replaced.

        Otherwise, a module that stores its latest output would keep all of them alive through the
        tapes.
        """
        for (number, name), before in list(self._others.items()):
            now = self._live[number].get(name)
            if now is not before and _may_hold_graph([before]) and _may_hold_graph([now]):
                del self._others[number, name]
                gone = set(map(id, _walk([before])))
                self._contents = [pair for pair in self._contents if id(pair[0]) not in gone]
            else:
                self._others[number, name] = _without_graph(before)
        for index, (container, items) in enumerate(self._contents):
            assert items is not None
            held = set(map(id, _items(container)))
            is_replaced = _may_hold_graph([item for item in items if id(item) not in held])
            kept = None if is_replaced else [*map(_without_graph, items)]
            self._contents[index] = container, kept

    def equals(self, other: "Attributes") -> bool:
        def identities(attributes: Attributes) -> list:
            others = {key: id(value) for key, value in attributes._others.items()}
            contents = [[*map(id, items or ())] for _, items in attributes._contents]
            return [[*map(id, attributes._live)], others, contents]

        return self._plain == other._plain and identities(self) == identities(other)

    def swap_in(self) -> None:
        defer(_reset, self._live, [*map(dict.copy, self._live)])
        for live, plain in zip(self._live, self._plain, strict=True):
            live.update(plain)
        for (number, name), kept in self._others.items():
            self._live[number][name] = _revived(kept)
        for container, items in self._contents:
            defer(_fill, container, _items(container))
            if items is not None:
                _fill(container, [*map(_revived, items)])


def _is_record(value: Any) -> bool:
    is_instance = is_dataclass(type(value)) and hasattr(value, "__dict__")
    return (is_instance and not isinstance(value, nn.Module)) or type(value) is SimpleNamespace


def _is_state(value: Any) -> bool:
    return isinstance(value, Tensor | tuple) or type(value) in _CONTAINERS or _is_record(value)


def _is_small_container(value: Any) -> bool:
    return type(value) in _CONTAINERS and len(value) <= _MOST_ITEMS


def _items(container: Any) -> list:
    """Of a dict, its keys and values in turn."""
    return list(chain(*container.items()) if isinstance(container, dict) else container)


def _fill(container: Any, items: list) -> None:
    if len(now := _items(container)) == len(items) and all(map(is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _walk(values: Iterable[Any]) -> Iterator[Any]:
    """All that is not plain among `values` and inside them, the nearest first."""
    pending = list(values)
    most = len(pending) * _MOST_ITEMS
    seen: set[int] = set()
    for value in pending:
        if len(seen) == most:
            return
        if isinstance(value, _PLAIN) or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if _is_small_container(value) or isinstance(value, tuple):
            pending += _items(value)[: 2 * _MOST_ITEMS]
        elif _is_record(value):
            pending.append(vars(value))


def _may_hold_graph(values: Iterable[Any]) -> bool:
    """Whether any value could keep an autograd graph alive. Opaque objects are assumed to."""
    return any(
        x.grad_fn is not None if isinstance(x, Tensor) else not _is_state(x) for x in _walk(values)
    )


class _Detached:
    """A detached tensor. With its graph, it would form a reference cycle that is never freed."""

    def __init__(self, tensor: Tensor) -> None:
        self._original, self._data = weakref.ref(tensor), tensor.detach()

    def get(self) -> Tensor:
        original = self._original()
        return self._data.detach().requires_grad_() if original is None else original


class _Detachments(tuple):
    """Stands for a tuple that holds tensors with graphs."""


def _without_graph(value: Any) -> Any:
    if type(value) is tuple and len(value) <= _MOST_ITEMS and _may_hold_graph(value):
        return _Detachments(map(_without_graph, value))
    return _Detached(value) if isinstance(value, Tensor) and value.grad_fn is not None else value


def _revived(kept: Any) -> Any:
    if isinstance(kept, _Detachments):
        return tuple(map(_revived, kept))
    return kept.get() if isinstance(kept, _Detached) else kept


def _reset(lives: list[dict[str, Any]], befores: list[dict[str, Any]]) -> None:
    for live, before in zip(lives, befores, strict=True):
        live.update(before)
        for name in live.keys() - before.keys() if len(live) > len(before) else ():
            if isinstance(live[name], _PLAIN) or _is_state(live[name]):
                del live[name]
