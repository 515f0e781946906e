"""Run a module a second time as it ran the first: same random numbers, precision and state."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from revformer.errors import ReplayError
from revformer.reversible.replay.module_state import ModuleState
from revformer.torch_private import graph_leaves

# Threads share the CPU's generator, so runs take turns. Kernel launches return at once, which
# leaves the devices of `DataParallel` working side by side.
_turn = threading.RLock()


class _ThreadState(threading.local):
    replaying = False
    cpu_state: torch.Tensor | None = None


_thread = _ThreadState()


def is_replaying() -> bool:
    """Whether the calling module is in its second run, where it should skip side effects.

    Its output must not depend on the answer.
    """
    return _thread.replaying


class RandomState:
    """The state of torch's default generators on the CPU and on `devices`."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = {device for device in devices if device.type not in ("cpu", "meta")}
        self._cpu = torch.get_rng_state()
        if _thread.cpu_state is not None and torch.equal(self._cpu, _thread.cpu_state):
            self._cpu = _thread.cpu_state  # 5 KB each, shared while nothing is drawn
        _thread.cpu_state = self._cpu
        self._others = {d: torch.get_device_module(d).get_rng_state(d) for d in self.devices}

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)


class Recording:
    """Everything but its arguments and weights that decides what one call of a module computes."""

    def __init__(self, module: nn.Module, devices: Iterable[torch.device]) -> None:
        self._random = RandomState(devices)
        self._module = ModuleState(module)
        self._attention_backends = _attention_backends()
        self._default_device = torch.get_default_device()
        self._autocast = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in {"cpu", *(device.type for device in self._random.devices)}
            if torch.amp.is_autocast_available(kind)
        }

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
            if like and like._autocast == recording._autocast:
                recording._autocast = like._autocast

    def require_same_weights(self, name: str, output: Any = None) -> None:
        """Given the `output` of a second run, only the weights that it depends on count."""
        changed = set(map(id, self._module.changed_weights()))
        if changed and (output is None or changed.intersection(map(id, graph_leaves(output)))):
            raise ReplayError(
                f"{name} has a weight that was modified by an inplace operation after the forward "
                "pass; call backward before the optimizer's step."
            )

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Return to the recorded conditions. Leaves no trace on exit."""
        with self._module.restored(), ExitStack() as undo:
            undo.callback(RandomState(self._random.devices).restore)
            self._random.restore()
            for kind, (enabled, dtype) in self._autocast.items():
                undo.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            if torch.get_default_device() != self._default_device:
                undo.enter_context(self._default_device)
            if _attention_backends() != self._attention_backends:
                undo.enter_context(sdpa_kernel(self._attention_backends))
            yield

    @contextmanager
    def second_run(self, alone: bool = True) -> Iterator[None]:
        with _turn if alone else nullcontext(), torch.enable_grad(), self.restored():
            outer, _thread.replaying = _thread.replaying, True
            try:
                yield
            finally:
                _thread.replaying = outer


@contextmanager
def uncached_autocast() -> Iterator[None]:
    """Switch off autocast's cache of cast weights.

    The cache holds a copy of every layer's weights until autocast ends, and an entry made
    without gradients would cut its weight off from the graph.
    """
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)


def _attention_backends() -> list[SDPBackend]:
    flags = torch.backends.cuda  # these govern the CPU's kernels too
    enabled = {
        SDPBackend.MATH: flags.math_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled(),
    }
    return [backend for backend, on in enabled.items() if on]
