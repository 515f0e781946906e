"""Run a module a second time as it ran the first: same random numbers, precision and state."""

import ctypes
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from revformer.errors import ReplayError
from revformer.reversible.replay.attributes import Undo
from revformer.reversible.replay.module_state import ModuleState
from revformer.torch_private import (
    attention_flags,
    default_device,
    graph_leaves,
    set_attention_flags,
)

# Threads share the CPU's generator, so runs take turns. Kernel launches return at once, which
# leaves the devices of `DataParallel` working side by side.
_turn = threading.RLock()


class _ThreadState(threading.local):
    replaying = False
    cpu_state: tuple[bytes, Any] = b"", None


_thread = _ThreadState()


def is_replaying() -> bool:
    """Whether the calling module is in its second run, where it should skip side effects.

    Its output must not depend on the answer.
    """
    return _thread.replaying


class RandomState:
    """The state of torch's default generators on the CPU and on `devices`."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        state = torch.default_generator.get_state()
        contents = ctypes.string_at(
            state.data_ptr(), state.nbytes
        )  # no operator, so none is traced
        if contents != _thread.cpu_state[0]:  # 5 KB each, shared while nothing is drawn
            _thread.cpu_state = contents, state
        self._cpu = _thread.cpu_state[1]
        self._others = {}
        for device in devices:
            if device.type not in ("cpu", "meta"):
                self._others[device] = torch.get_device_module(device).get_rng_state(device)

    def is_current(self) -> bool:
        """Whether nothing has been drawn since."""
        now = RandomState(self._others)
        pairs = zip(
            (self._cpu, *self._others.values()), (now._cpu, *now._others.values()), strict=True
        )
        return all(torch.equal(*pair) for pair in pairs)

    def restore(self) -> None:
        torch.default_generator.set_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)


class _Modes(NamedTuple):
    """PyTorch's switches that decide what an operation computes."""

    autocast: tuple[tuple[str, bool, torch.dtype], ...]  # for each kind of device
    attention: tuple[bool, ...]

    @classmethod
    def now(cls, kinds: tuple[str, ...]) -> "_Modes":
        autocast = [(k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in kinds]
        return cls(tuple(autocast), attention_flags())

    def restore(self) -> None:
        for kind, enabled, dtype in self.autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        if self.attention != attention_flags():
            set_attention_flags(*self.attention)


@cache
def _kinds_with_autocast(devices: tuple[torch.device, ...]) -> tuple[str, ...]:
    kinds = {"cpu", *(device.type for device in devices)}
    return tuple(filter(torch.amp.is_autocast_available, kinds))


class Recording:
    """Everything but its arguments and weights that decides what one call of a module computes."""

    def __init__(self, module: nn.Module, devices: Iterable[torch.device]) -> None:
        self._devices = tuple(devices)
        self._random, self._module = RandomState(self._devices), ModuleState(module)
        self._modes = _Modes.now(_kinds_with_autocast(self._devices))
        self._default_device = default_device()

    @classmethod
    @contextmanager
    def first_run(
        cls,
        module: nn.Module,
        devices: Iterable[torch.device],
        alone: bool = True,
        like: "Recording | None" = None,
    ) -> Iterator["Recording"]:
        """Unless `alone`, other threads may run meanwhile, such as those the module starts.

        What equals its counterpart in `like`, an earlier recording of the module, is shared.
        """
        with _turn if alone else nullcontext(), uncached_autocast():
            recording = cls(module, devices)
            yield recording
            recording._module.settle(like._module if like else None)

    def require_same_weights(self, name: str, output: Any = None) -> None:
        """Given the `output` of a second run, only the weights that it depends on count."""
        changed = set(map(id, self._module.changed_weights()))
        if changed and (output is None or changed.intersection(map(id, graph_leaves(output)))):
            raise ReplayError(
                f"{name} has a weight that was modified by an inplace operation after the forward "
                "pass; call backward before the optimizer's step."
            )

    def second_run(self, alone: bool = True) -> AbstractContextManager[None]:
        return self.restored(_turn if alone else None, is_replay=True)

    @contextmanager
    def restored(self, lock: Any = None, is_replay: bool = False) -> Iterator[None]:
        """Return to the recorded conditions, with gradients on. Leaves no trace on exit."""
        with lock or nullcontext(), uncached_autocast(), torch.set_grad_enabled(True):
            undo: Undo = [RandomState(self._devices).restore]
            outer, _thread.replaying = _thread.replaying, _thread.replaying or is_replay
            try:
                self._module.swap_in(undo)
                self._random.restore()
                if (modes := _Modes.now(_kinds_with_autocast(self._devices))) != self._modes:
                    undo.append(modes.restore)
                    self._modes.restore()
                if default_device() == self._default_device:
                    yield
                else:
                    with self._default_device:
                        yield
            finally:
                _thread.replaying = outer
                for action in reversed(undo):
                    action()


class uncached_autocast:
    """A context that switches off autocast's cache of cast weights.

    The cache holds a copy of every layer's weights until autocast ends, and an entry made
    without gradients would cut its weight off from the graph.
    """

    def __enter__(self) -> None:
        self._enabled = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch.set_autocast_cache_enabled(self._enabled)
