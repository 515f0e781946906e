"""The Python attributes of one module as a call found them, with what its containers held."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import is_dataclass
from enum import Enum
from itertools import chain
from operator import is_
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from revformer.reversible.replay.arguments import Detached

_PLAIN = (bool, int, float, str, type(None), Enum, torch.dtype, FunctionType, BuiltinFunctionType)
# Only these very types, since a subclass may give its methods another meaning.
_CONTAINERS = frozenset([list, set, deque, dict, OrderedDict, defaultdict, Counter])
_MOST_ITEMS = 256  # a larger container is a table or a log, and too slow to copy at every call
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}  # hooks, parameters and the like


class Attributes:
    """Create it before the first run, and call `settle` after.

    Containers get their items back in place, so that all who share one still do.
    """

    def __init__(self, module: nn.Module) -> None:
        self._live = live = vars(module)
        names = live.keys() - _TORCHS_OWN
        self._plain = {name: live[name] for name in names if isinstance(live[name], _PLAIN)}
        self._others = {n: live[n] for n in names - self._plain.keys() if _is_state(live[n])}
        # Without items, a container only loses again what the second run does to it.
        self._contents: list[tuple[Any, list | None]] = [
            (x, _items(x)) for x in _walk(self._others.values()) if _is_small_container(x)
        ]

    def settle(self) -> None:
        """Let go of all graphs, and of earlier results that the first run has replaced.

        A module that keeps its latest output would otherwise keep every one, through the tapes.
        """
        for name, before in list(self._others.items()):
            now = self._live.get(name)
            if now is not before and _may_hold_graph([before]) and _may_hold_graph([now]):
                del self._others[name]
                gone = set(map(id, _walk([before])))
                self._contents = [pair for pair in self._contents if id(pair[0]) not in gone]
            else:
                self._others[name] = _without_graph(before)
        for index, (container, items) in enumerate(self._contents):
            assert items is not None
            held = set(map(id, _items(container)))
            is_replaced = _may_hold_graph([item for item in items if id(item) not in held])
            kept = None if is_replaced else [*map(_without_graph, items)]
            self._contents[index] = container, kept

    def equals(self, other: "Attributes") -> bool:
        def identities(attributes: Attributes) -> list:
            contents = [[*map(id, items or ())] for _, items in attributes._contents]
            return [{name: id(value) for name, value in attributes._others.items()}, contents]

        return self._plain == other._plain and identities(self) == identities(other)

    def swap_in(self, undo: ExitStack) -> None:
        undo.callback(_reset, self._live, dict(self._live))
        self._live.update(self._plain)
        self._live.update({name: _revived(kept) for name, kept in self._others.items()})
        for container, items in self._contents:
            undo.callback(_fill, container, _items(container))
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
    seen: set[int] = set()
    for value in pending:
        if len(seen) == _MOST_ITEMS:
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
    """An object that cannot be looked into may."""
    return any(
        x.grad_fn is not None if isinstance(x, Tensor) else not _is_state(x) for x in _walk(values)
    )


class _Detachments(tuple):
    """Stands for a tuple that holds tensors with graphs."""


def _without_graph(value: Any) -> Any:
    if type(value) is tuple and len(value) <= _MOST_ITEMS and _may_hold_graph(value):
        return _Detachments(map(_without_graph, value))
    return Detached(value) if isinstance(value, Tensor) and value.grad_fn is not None else value


def _revived(kept: Any) -> Any:
    if isinstance(kept, _Detachments):
        return tuple(map(_revived, kept))
    if isinstance(kept, Detached):
        return kept.get() if (original := kept.original()) is None else original
    return kept


def _reset(live: dict[str, Any], before: dict[str, Any]) -> None:
    live.update(before)
    for name in live.keys() - before.keys():
        if isinstance(live[name], _PLAIN) or _is_state(live[name]):
            del live[name]
