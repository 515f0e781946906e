"""Any module with an `inverse`, trained without its activations."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from revformer.errors import InputTypeError, ReplayError
from revformer.reversible.diagnostics import relative_error
from revformer.reversible.replay.arguments import Arguments
from revformer.reversible.replay.recording import RandomState, Recording, uncached_autocast
from revformer.reversible.replay.saved import SavedTensors, effective_memory, storing
from revformer.reversible.sources.inverse import HeldOutput, Probe
from revformer.reversible.sources.streams import MemoryMode
from revformer.torch_private import (
    graph_is_retained,
    never_compiled,
)

Direction = Callable[..., Any]


class Invertible(MemoryMode):
    """Rebuilds the inputs of `module` from its outputs in the backward pass.

    `module.forward` and `module.inverse` map one or more tensors to one or more. Keyword
    arguments condition both directions, and are kept. Gradients are as exact as the inverse is.

    Args:
        memory: "reversible" keeps the outputs, or nothing if the next invertible module takes
            them as they are. "checkpoint" keeps the inputs, and "store" all activations.
        tolerance: The relative error of a rebuilt input at which the backward pass raises:
            0.01 by default, and 0.1 in half precision.
    """

    def __init__(
        self, module: nn.Module, memory: str = "reversible", *, tolerance: float | None = None
    ) -> None:
        super().__init__()
        _require_inverse(module)
        self.module: Any = module
        self.memory, self.tolerance = memory, tolerance

    def forward(self, *inputs: Tensor, **kwargs: Any) -> Any:
        return self._run(self.module, self.module.inverse, inputs, kwargs)

    def inverse(self, *outputs: Tensor, **kwargs: Any) -> Any:
        return self._run(self.module.inverse, self.module, outputs, kwargs)

    @never_compiled
    def _run(self, run: Direction, undo: Direction, inputs: Sequence[Tensor], kwargs: dict) -> Any:
        if isinstance(self.module, SelfInverting):
            return run(*inputs, _settings=self, **kwargs)
        return call_invertibly(self.module, run, undo, inputs, kwargs, self)


class SelfInverting(MemoryMode):
    """A module that saves memory by itself, and takes the settings of an `Invertible` around it."""

    tolerance: float | None = None


def call_invertibly(
    module: nn.Module,
    run: Direction,
    undo: Direction,
    inputs: Sequence[Tensor],
    kwargs: dict[str, Any],
    settings: Invertible | SelfInverting,
) -> Any:
    name = f"The invertible {type(module).__name__}"
    _tensors(inputs, f"{name} takes tensors by position; pass anything else by keyword")
    if (memory := effective_memory(settings.memory)) != "store":
        return _FloatCall(name, module, run, undo, settings).first_run(inputs, kwargs, memory)
    with storing(), uncached_autocast():
        return run(*(x.clone() for x in inputs), **kwargs)


def check_inverse(module: Any, *inputs: Tensor, tolerance: float = 1e-4, **kwargs: Any) -> float:
    """Raise `ReplayError` unless `module.inverse(module(*inputs))` gives the inputs back.

    Submodules draw the same random numbers in both directions, as under `Invertible`. Returns the
    largest relative error, and leaves the module and the generators as they were.
    """
    _require_inverse(module)
    name = type(module).__name__
    recording, draws = Recording(module, {x.device for x in inputs}), _Draws(module, inputs)
    with recording.restored(), torch.no_grad(), draws.recording():
        outputs = _tensors(
            module(*(x.clone() for x in inputs), **kwargs), f"{name} must return tensors"
        )
    with recording.restored(), torch.no_grad(), draws.replaying():
        rebuilt = _like_inputs(name, module.inverse(*outputs, **kwargs), [x.shape for x in inputs])
    error = max(map(relative_error, rebuilt, inputs))
    if error > tolerance:
        raise ReplayError(
            f"{name}.inverse does not undo forward: the relative error is {error:.2g}, above "
            f"tolerance={tolerance:g}. It must undo each step, in the opposite order."
        )
    return error


class _FloatCall:
    """One call: the inverse gives the inputs back, and a second run then the saved tensors."""

    def __init__(
        self, name: str, module: nn.Module, run: Direction, undo: Direction, settings: Any
    ) -> None:
        self._name, self._module, self._run, self._undo = name, module, run, undo
        self._tolerance, self._watch = settings.tolerance, settings._watch
        self._saved, self._lock = SavedTensors(name), threading.RLock()
        self.outputs: list[HeldOutput] = []
        self._sources: list[weakref.ref[HeldOutput] | None] = []
        self._kept: list[Tensor] | None = None

    def first_run(self, inputs: Sequence[Tensor], kwargs: dict[str, Any], memory: str) -> Any:
        own = [x.clone() for x in inputs]  # the module may change them in place
        self._layouts = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in own]
        self._kwargs, self._draws = Arguments(kwargs, {}), _Draws(self._module, inputs)
        with (
            Recording.first_run(self._module, {x.device for x in inputs}) as self._recording,
            self._saved.first_run(self._refill),
            self._draws.recording(),
        ):
            result = self._run(*own, **kwargs)
        outputs = _tensors(result, f"{self._name} must return a tensor or a tuple of tensors")
        held = [HeldOutput.claim(x) for x in inputs]
        if memory == "checkpoint":
            self._kept = [x.detach().clone() for x in inputs]
            return result
        self._probe = Probe(inputs, outputs)
        self._sources = [source.release(self) if source else None for source in held]
        # Copies, since an activation that follows may work in place.
        self.outputs = [HeldOutput(y.detach().clone()) for y in outputs]
        reference = weakref.ref(self)
        for output, y in zip(self.outputs, outputs, strict=True):
            output.tag(y)
            if y.grad_fn is not None and self._saved.is_empty:  # or nothing would ask in time
                y.grad_fn.register_prehook(
                    lambda _: call._refill() if (call := reference()) else None
                )
        return result

    def rebuild_inputs(self) -> None:
        self._invert(keep=True)

    @never_compiled
    def _refill(self) -> None:
        with self._lock:
            if self._saved.is_filled:
                return
            self._recording.require_same_weights(self._name)
            keep = graph_is_retained()
            inputs = self._kept or self._invert(keep)
            with self._recording.second_run(), self._saved.second_run():
                self._run(*map(_as_before, inputs, self._layouts), **self._kwargs.get())
            if not self._saved.is_filled:
                raise ReplayError(
                    f"{self._name} did not repeat itself: its second run saved other tensors. Its "
                    'control flow must not depend on rounding; otherwise set memory="store".'
                )
            if not keep:
                self._kept = None

    def _invert(self, keep: bool) -> list[Tensor]:
        outputs = [output.take(keep).clone() for output in self.outputs]
        with self._recording.second_run(), torch.no_grad(), self._draws.replaying():
            result = self._undo(*outputs, **self._kwargs.get())
        rebuilt = _like_inputs(self._name, result, [layout[0] for layout in self._layouts])
        inputs = [x.to(layout[2]) for x, layout in zip(rebuilt, self._layouts, strict=True)]
        self._probe.check(self._name, inputs, self._tolerance, self._watch)
        for source, x in zip(self._sources, inputs, strict=True):
            if source and (held := source()):
                held.give_back(x, can_repeat=keep)
        return inputs


class _Draws:
    """The generators' state at each call of a submodule.

    An inverse calls the submodules in the opposite order, so one state for the whole call would
    give each the other's dropout mask.
    """

    def __init__(self, module: nn.Module, inputs: Sequence[Tensor]) -> None:
        self._children = [child for child in module.modules() if child is not module]
        self._devices = {x.device for x in inputs}
        self._states: dict[nn.Module, list[RandomState]] = defaultdict(list)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._hooks(lambda child, _: self._states[child].append(RandomState(self._devices))):
            yield

    @contextmanager
    def replaying(self) -> Iterator[None]:
        left = {child: list(states) for child, states in self._states.items()}

        def restore(child: nn.Module, depth: int) -> None:
            # Within a submodule, repeated calls keep their order, and follow from its own state.
            if left.get(child) and (depth == 0 or len(self._states[child]) == 1):
                left[child].pop().restore()

        with self._hooks(restore):
            yield

    @contextmanager
    def _hooks(self, on_call: Callable[[nn.Module, int], None]) -> Iterator[None]:
        active: list[nn.Module] = []

        @never_compiled
        def enter(child: nn.Module, _: Any) -> None:
            on_call(child, len(active))
            active.append(child)

        @never_compiled
        def leave(*_: Any) -> None:
            active.pop()

        with ExitStack() as stack:
            for child in self._children:
                if not isinstance(child, torch.jit.ScriptModule):
                    stack.enter_context(child.register_forward_pre_hook(enter))
                    stack.enter_context(child.register_forward_hook(leave))
            yield


def _as_before(x: Tensor, layout: tuple[Any, ...]) -> Tensor:
    shape, strides, dtype, requires_grad = layout
    own = torch.empty_strided(shape, strides, dtype=dtype, device=x.device)
    return own.copy_(x.detach().requires_grad_(requires_grad))


def _tensors(value: Any, complaint: str) -> list[Tensor]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if not values or not all(isinstance(x, Tensor) for x in values):
        raise InputTypeError(f"{complaint}; got {[type(x).__name__ for x in values]}.")
    return values


def _like_inputs(name: str, result: Any, shapes: list[torch.Size]) -> list[Tensor]:
    rebuilt = _tensors(result, f"{name} must return tensors in both directions")
    if [x.shape for x in rebuilt] != shapes:
        raise ReplayError(
            f"{name} took shapes {[tuple(s) for s in shapes]}, but its other direction returned "
            f"{[tuple(x.shape) for x in rebuilt]}; it must give back every positional input."
        )
    return rebuilt


def _require_inverse(module: Any) -> None:
    if not isinstance(module, nn.Module) or not callable(getattr(module, "inverse", None)):
        raise InputTypeError(
            f"{type(module).__name__} must be an nn.Module with an `inverse` method."
        )
