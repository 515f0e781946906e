"""Recompute a module as it first ran: with the same RNG state, autocast settings and attributes."""

import ctypes
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from revformer.errors import ReplayError
from revformer.reversible.replay.module_state import ModuleState
from revformer.reversible.replay.undo import defer, undoing
from revformer.torch_private import (
    attention_flags,
    default_device,
    graph_leaves,
    set_attention_flags,
    set_grad_mode,
    set_multithreading,
)

# Threads share the CPU's RNG, so recorded calls hold a lock. Kernel launches return at once, which
# leaves the devices of `DataParallel` working side by side.
_rng_lock = threading.RLock()


class _ThreadState(threading.local):
    replaying = has_lock = False
    cpu_state: tuple[bytes, Any] = b"", None


_thread = _ThreadState()


def is_replaying() -> bool:
    """Whether the calling module is being recomputed for the backward pass.

    Use it to skip side effects, such as logging. The module's output must not depend on the answer.

    Examples:
        >>> class Logged(nn.Linear):
        ...     def forward(self, x):
        ...         if not revformer.is_replaying():
        ...             print("largest input:", x.abs().max().item())
        ...         return super().forward(x)
    """
    return _thread.replaying


class RngState:
    """The state of torch's default generators on the CPU and on `devices`."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        state = torch.default_generator.get_state()
        contents = ctypes.string_at(state.data_ptr(), state.nbytes)  # calls no traceable op
        if contents != _thread.cpu_state[0]:  # 5 KB each, so equal states are shared
            _thread.cpu_state = contents, state
        self._cpu = _thread.cpu_state[1]
        self._others = {}
        for device in devices:
            if device.type not in ("cpu", "meta"):
                self._others[device] = torch.get_device_module(device).get_rng_state(device)

    def is_current(self) -> bool:
        """Whether no random numbers have been drawn since this state was taken."""
        now = RngState(self._others)
        pairs = zip(
            (self._cpu, *self._others.values()), (now._cpu, *now._others.values()), strict=True
        )
        return all(torch.equal(*pair) for pair in pairs)

    def restore(self) -> None:
        torch.default_generator.set_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)


class _Modes(NamedTuple):
    """PyTorch's global settings that change what an operation computes."""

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
        self.module_state = ModuleState(module)
        self._devices = (*self.module_state.devices.union(devices),)
        self._random = RngState(self._devices)
        self._modes = _Modes.now(_kinds_with_autocast(self._devices))
        self._default_device = default_device()

    def require_same_weights(self, name: str, output: Any = None) -> None:
        """Given the `output` of a second run, only the weights that it depends on count."""
        changed = set(map(id, self.module_state.changed_weights()))
        if changed and (output is None or changed.intersection(map(id, graph_leaves(output)))):
            raise ReplayError(
                f"{name} has a weight that was modified by an inplace operation after the forward "
                "pass; call backward before the optimizer's step."
            )

    def restore(self, is_replay: bool = True) -> None:
        """Return to the recorded conditions, with gradients on, until `undoing` ends."""
        defer(RngState(self._devices).restore)
        defer(setattr, _thread, "replaying", _thread.replaying)
        _thread.replaying |= is_replay
        set_gradients(True)
        self.module_state.swap_in()
        self._random.restore()
        if (modes := _Modes.now(_kinds_with_autocast(self._devices))) != self._modes:
            defer(modes.restore)
            self._modes.restore()
        if default_device() != self._default_device:
            defer((contexts := ExitStack()).close)
            contexts.enter_context(self._default_device)
        uncache_autocast()


def set_gradients(are_on: bool) -> None:
    """Until `undoing` ends."""
    defer(set_grad_mode, torch.is_grad_enabled())
    set_grad_mode(are_on)


def uncache_autocast() -> None:
    """Switch off autocast's cache of cast weights, until `undoing` ends.

    The cache holds a copy of every layer's weights until autocast ends, and an entry made
    without gradients would cut its weight off from the graph.
    """
    defer(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)


@undoing
def run_plainly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call without recording, but with the same bits as a recorded call."""
    uncache_autocast()
    return function(*args, **kwargs)


def lock_rng() -> None:
    """Keep other threads from running recorded calls, until `undoing` ends."""
    if not _thread.has_lock:
        defer(_unlock_rng)
        _rng_lock.acquire()
        _thread.has_lock = True
        # A backward pass inside the module would wait for a GPU's own thread, which may in turn
        # be waiting for this lock. So it runs on this thread.
        defer(set_multithreading, torch.autograd.is_multithreading_enabled())
        set_multithreading(False)


def _unlock_rng() -> None:
    _thread.has_lock = False
    with suppress(RuntimeError):  # it was never acquired
        _rng_lock.release()
