"""Temporary changes to thread or module state, which are undone however a function exits.

A `with` block cannot promise that: Ctrl-C may strike inside its `__enter__` or `__exit__`, and
leave grad mode or saved-tensor hooks switched for the rest of the process. So the engine uses
`defer` for such state, and where a helper's change must outlast the helper. Elsewhere, use `with`.
"""

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.actions: list[Callable[[], object]] = []


_thread = _ThreadState()


def defer(action: Callable[..., object], *arguments: Any) -> None:
    """Call `action` when the innermost `undoing` function ends, the latest action first.

    Defer before making the change. The action may be called twice, or without the change.
    """
    _thread.actions.append(partial(action, *arguments) if arguments else action)


def undoing(function: Function) -> Function:
    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        actions = _thread.actions
        count = len(actions)
        try:
            result = function(*args, **kwargs)
            _unwind(actions, count)
        except BaseException:  # also one that has interrupted the unwinding
            _unwind(actions, count)
            raise
        return result

    return cast(Function, wrapper)


def _unwind(actions: list[Callable[[], object]], count: int) -> None:
    while len(actions) > count:
        try:
            actions[-1]()
        except Exception:  # a faulty action must not block the others
            actions.pop()
            raise
        actions.pop()
