"""Wrap one module's `forward` in a way that can be removed again."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from revformer.torch_private import on_replication

_KEY = "_rewinders"


class Forward(ABC):
    """Becomes `module.forward`. The module keeps its class, and can be copied and pickled."""

    _deferred: Any = None  # as in `Guarded`
    is_fast_path = False  # then a new call of `rewind` leaves it in place

    def __init__(self, module: nn.Module) -> None:
        self.module, self._before = module, vars(module).get("forward")
        self._is_removed = False
        vars(module).update({"forward": self, _KEY: _Installed([*forwards_of(module), self])})
        on_replication(module, _follow_replica)

    @abstractmethod
    def run(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.inner if self._is_removed else self.run)(*args, **kwargs)

    @property
    def inner(self) -> Callable[..., Any]:
        """The `forward` that the module would have without this one."""
        # Not a bound method, which a compiler would look up on the module again and so find us.
        return self._before or partial(type(self.module).forward, self.module)

    @property
    def is_innermost(self) -> bool:
        """Whether `inner` is the `forward` of the module's class."""
        return self._before is None

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers reads it, to choose the arguments that it passes."""
        return inspect.signature(self.inner)

    def remove(self) -> None:
        """If another library has since wrapped this wrapper, it stays and only passes calls
        through.
        """
        self._is_removed, own = True, vars(self.module)
        own[_KEY].remove(self)
        if not own[_KEY]:
            del own[_KEY]
            on_replication(self.module, None)
        if own.get("forward") is self:
            del own["forward"]
            own.update({"forward": self._before} if self._before else {})


class _Installed(list[Forward]):
    """A subclass, since a recording of the module would copy a plain list's items."""


def forwards_of(module: nn.Module) -> list[Forward]:
    """The wrappers around the `forward` of `module`, the innermost first."""
    return list(vars(module).get(_KEY, ()))


def remove_forwards(model: nn.Module, is_chosen: Callable[[Forward], bool]) -> None:
    """Remove the chosen wrappers from all submodules, the outermost first."""
    for module in model.modules():
        for forward in filter(is_chosen, reversed(forwards_of(module))):
            forward.remove()


def _follow_replica(replica: nn.Module) -> None:
    """`DataParallel` copies a module's attributes, so they would still call the original."""
    own, before = vars(replica), None
    own[_KEY] = twins = _Installed(map(copy.copy, own[_KEY]))
    for twin in twins:
        twin.module, twin._before = replica, before or twin._before
        own["forward"] = before = twin
