"""Any module with an `inverse`, trained without its activations."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from revformer.errors import InputTypeError, ReplayError
from revformer.reversible.diagnostics import relative_error
from revformer.reversible.guards import MemoryMode
from revformer.reversible.replay.recording import Recording, run_plainly, set_gradients
from revformer.reversible.replay.saved import effective_memory, store_all
from revformer.reversible.replay.undo import undoing
from revformer.reversible.sources.inverse import (
    ALLOWANCE,
    InverseChain,
    InvertibleCall,
    SubmoduleRngStates,
    as_tensors,
    like_inputs,
)
from revformer.torch_private import never_compiled

Direction = Callable[..., Any]

_TOLERANCE = 3e-6


class SelfInverting(MemoryMode):
    """A module that saves memory by itself. An `Invertible` only passes it its settings."""

    tolerance: float | None = None


class Invertible(MemoryMode):
    """Trains a module without keeping its input, by rebuilding that with the module's `inverse`.

    Memory is saved where several invertible modules follow each other directly.

    Args:
        module: Its `forward` and `inverse` map one or more tensors to one or more. Keyword
            arguments condition both directions, and are kept.
        memory: "reversible" keeps no input that another invertible module has made, but for the
            last one's. "checkpoint" keeps the inputs, and "store" all activations.
        tolerance: The relative error of a rebuilt input above which it is recomputed from earlier
            ones instead; 3e-6 by default.

    Examples:
        >>> class Shift(nn.Linear):
        ...     def forward(self, x):
        ...         return x + self.bias
        ...
        ...     def inverse(self, y):
        ...         return y - self.bias
        >>> layers = nn.Sequential(*(revformer.Invertible(Shift(8, 8)) for _ in range(4)))
        >>> layers(torch.randn(2, 8)).sum().backward()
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


@undoing
def call_invertibly(
    module: nn.Module,
    run: Direction,
    undo: Direction,
    inputs: Sequence[Tensor],
    kwargs: dict[str, Any],
    settings: Invertible | SelfInverting,
) -> Any:
    name = f"The invertible {type(module).__name__}"
    as_tensors(inputs, f"{name} takes tensors by position; pass anything else by keyword")
    if (memory := effective_memory(settings.memory)) == "store":
        store_all()
        return run_plainly(run, *(x.clone() for x in inputs), **kwargs)
    chain = InverseChain.ending_in(inputs, ALLOWANCE) if memory == "reversible" else None
    tolerance = _TOLERANCE if settings.tolerance is None else settings.tolerance
    call = InvertibleCall(name, module, run, undo, tolerance)
    return (chain or InverseChain(settings._deferred)).extend(call, tuple(inputs), kwargs)


def check_inverse(module: Any, *inputs: Tensor, tolerance: float = 1e-4, **kwargs: Any) -> float:
    """Raise `ReplayError` unless `module.inverse(module(*inputs))` gives the inputs back.

    Submodules draw the same random numbers in both directions, as under `Invertible`. The module
    and the RNG state are left as they were.

    Args:
        module: A module with an `inverse` method.
        *inputs: Tensors to try it on.
        tolerance: The largest relative error that passes.
        **kwargs: Passed to both directions.

    Returns:
        The largest relative error.

    Examples:
        >>> class Shift(nn.Linear):
        ...     def forward(self, x):
        ...         return x + self.bias
        ...
        ...     def inverse(self, y):
        ...         return y - self.bias
        >>> revformer.check_inverse(Shift(8, 8), torch.randn(2, 8)) < 1e-6
        True
    """
    _require_inverse(module)
    name = type(module).__name__
    recording, rng_states = (
        Recording(module, {x.device for x in inputs}),
        SubmoduleRngStates(module),
    )

    @undoing
    def run(direction: Direction, tensors: Sequence[Tensor], hook: Callable[[], None]) -> Any:
        recording.restore(is_replay=False)
        set_gradients(False)
        hook()
        return direction(*(x.clone() for x in tensors), **kwargs)

    outputs = as_tensors(
        run(module, inputs, lambda: rng_states.record(inputs)), f"{name} must return tensors"
    )
    rebuilt = like_inputs(name, run(module.inverse, outputs, rng_states.replay), inputs)
    if (error := max(map(relative_error, rebuilt, inputs))) > tolerance:
        raise ReplayError(
            f"{name}.inverse does not undo forward: the relative error is {error:.2g}, above "
            f"tolerance={tolerance:g}. It must undo each step, in the opposite order."
        )
    return error


def _require_inverse(module: Any) -> None:
    if not isinstance(module, nn.Module) or not callable(getattr(module, "inverse", None)):
        raise InputTypeError(
            f"{type(module).__name__} must be an nn.Module with an `inverse` method."
        )
