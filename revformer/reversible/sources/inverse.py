"""The source for invertible modules: it calls each one's inverse, for as long as that is accurate.

Rounding errors grow from one inverse to the next, by a factor that depends on the weights. So every
rebuilt input is compared with a sketch of the true one. If it has drifted, it is recomputed from a
snapshot, as for ordinary layers.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.errors import InputTypeError, ReplayError
from revformer.reversible.engine.call import Call
from revformer.reversible.guards import DeferredChecks
from revformer.reversible.replay.recording import RngState, set_gradients
from revformer.reversible.replay.repetition import sample
from revformer.reversible.replay.saved import Slot, save
from revformer.reversible.replay.undo import defer, undoing
from revformer.reversible.snapshots import fewest_for_one_repeat
from revformer.reversible.sources.chain import Allowance, Chain, gather
from revformer.torch_private import has_values, never_compiled, remove_forward_hooks, tensors_in

ALLOWANCE = Allowance(snapshots=1)  # a chain of invertible modules keeps only its first input

_SKETCH_SIZE = 256


class InvertibleCall(Call):
    """`run` and `undo` are the two directions. Both get copies, which they may change in place."""

    def __init__(
        self, name: str, module: nn.Module, run: Callable, undo: Callable, tolerance: float
    ) -> None:
        rng_states = self._rng_states = SubmoduleRngStates(module)

        @undoing
        def forward(*inputs: Tensor, **kwargs: Any) -> Any:
            rng_states.record(inputs)
            result = run(*(x.clone() for x in inputs), **kwargs)
            as_tensors(result, f"{name} must return a tensor or a tuple of tensors")
            return result

        super().__init__(name, module, forward)
        self._undo, self.tolerance = undo, tolerance
        self.sketches: list[_Sketch] = []  # of the inputs that came from the call before
        self.others: dict[int, Slot] = {}  # the outputs that the next call has not taken

    @undoing
    def invert(self, outputs: Sequence[Tensor]) -> list[Tensor] | None:
        """The inputs that came from the call before, or None if they have drifted."""
        _, args, kwargs = self.enter([sketch.blank() for sketch in self.sketches])
        set_gradients(False)
        self._rng_states.replay()
        result = self._undo(*(y.clone() for y in outputs), **kwargs)
        rebuilt = like_inputs(self.name, result, args)
        inputs = [sketch.laid_out(rebuilt[sketch.place]) for sketch in self.sketches]
        error = torch.stack(
            [s.error_of(x) for s, x in zip(self.sketches, inputs, strict=True)]
        ).amax()
        return inputs if not has_values(error) or error <= self.tolerance else None


class InverseChain(Chain):
    calls: list[InvertibleCall]  # type: ignore[assignment]

    def __init__(self, deferred: DeferredChecks | None) -> None:
        super().__init__(ALLOWANCE, 0, deferred)
        self._latest: tuple[int, list[Tensor]] | None = None  # the inputs that were last restored
        self._is_invertible = True

    def extend(self, call: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        linked = {
            id(x): (place, x) for place, x in enumerate(args) if self._number_of(x) is not None
        }
        call.sketches = [_Sketch(x, place) for place, x in linked.values()]
        # An output that comes back as a condition cannot be rebuilt by the inverse.
        self._is_invertible &= not any(
            self._number_of(x) is not None and id(x) not in linked for x in tensors_in(kwargs)
        )
        for _, x in linked.values():
            self.calls[-1].others.pop(self._number_of(x), None)  # type: ignore[arg-type]
        result = super().extend(call, args, kwargs)
        if len(self.calls) > 1:  # the first call's input is held, so it is never inverted
            call.others = {n: save(call.name, y) for n, y in enumerate(tensors_in(result))}
        return result

    def _restore(self, index: int) -> None:
        if not self._is_closed:
            self._close()
            self.calls[-1].others = {}
            position, state = self._snapshots.newest
            self._latest = position, [slot.unpack() for slot in state]
        rebuilt = self._by_inverse(index) if index else None
        if rebuilt is None and 0 < index != self._snapshots.newest[0]:
            self._snapshots.capacity = fewest_for_one_repeat(len(self.calls)) - 1
        inputs = self._from_snapshots(index) if rebuilt is None else rebuilt
        self._latest = (index, inputs) if index else None
        self._fill(index, inputs, is_exact=rebuilt is None)

    @undoing
    def _by_inverse(self, index: int) -> list[Tensor] | None:
        if not (self._is_invertible and self._latest and self._latest[0] > index):
            return None
        (position, inputs), self._latest = self._latest, None
        if self._snapshots.forget_after(index) == index:  # a snapshot is exact, and free
            return None
        for number in reversed(range(index, position)):
            call = self.calls[number]
            if any(slot.is_stale() for slot in call.others.values()):
                return None
            gather(call.module, unless=self.calls[index].module)
            outputs = dict(zip(self._links[number], inputs, strict=True))
            outputs |= {n: slot.unpack() for n, slot in call.others.items()}
            if (rebuilt := call.invert([outputs[n] for n in sorted(outputs)])) is None:
                return None
            inputs = rebuilt
        return inputs


class _Sketch:
    """A few hundred sums that show an error anywhere in a tensor, and the tensor's layout.

    Each number counts by its error relative to itself, or to a typical one if it is smaller.
    """

    def __init__(self, x: Tensor, place: int) -> None:
        self.place = place  # among the arguments
        self._layout = x.shape, torch.empty_like(x, device="meta").stride(), x.dtype, x.device
        sizes = sample(x, _SKETCH_SIZE).abs().float()
        self._typical = sizes.median().where(sizes.median() > 0, sizes.mean()).clamp(min=1e-30)
        self._sums = self._sums_of(x.detach())

    def blank(self) -> Tensor:
        shape, _, dtype, device = self._layout
        return torch.zeros((), dtype=dtype, device=device).expand(shape)

    def laid_out(self, x: Tensor) -> Tensor:
        shape, strides, dtype, device = self._layout
        if (x.stride(), x.dtype) == (strides, dtype):
            return x
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(x)

    def error_of(self, x: Tensor) -> Tensor:
        """The root of the mean square of those errors."""
        return (self._sums_of(x) - self._sums).norm() / max(x.numel(), 1) ** 0.5

    def _sums_of(self, x: Tensor) -> Tensor:
        flat = (torch.view_as_real(x) if x.is_complex() else x).flatten().float()
        logarithms = flat.abs().div_(self._typical).log1p_().copysign_(flat)
        if rest := -len(flat) % _SKETCH_SIZE:
            logarithms = F.pad(logarithms, (0, rest))
        return logarithms.view(_SKETCH_SIZE, -1).sum(1)


class SubmoduleRngStates:
    """The RNG state at each call of a submodule.

    An inverse calls the submodules in the opposite order, so one state for the whole call would
    swap their dropout masks. The hooks of both methods last until `undoing` ends.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._states: dict[nn.Module, list[RngState]] | None = None

    def record(self, inputs: Sequence[Tensor]) -> None:
        """The first run's states count. Later runs are hooked too, since a module may compute in
        another way when it has hooks."""
        states: dict[nn.Module, list[RngState]] = defaultdict(list)
        self._states, devices = (
            states if self._states is None else self._states,
            {x.device for x in inputs},
        )
        self._hook(lambda child, _: states[child].append(RngState(devices)))

    def replay(self) -> None:
        recorded = self._states or {}
        left = {child: list(states) for child, states in recorded.items()}

        def restore(child: nn.Module, depth: int) -> None:
            # Within a submodule, repeated calls keep their order, and follow from its own state.
            if left.get(child) and (depth == 0 or len(recorded[child]) == 1):
                left[child].pop().restore()

        self._hook(restore)

    def _hook(self, on_call: Callable[[nn.Module, int], None]) -> None:
        active: list[nn.Module] = []

        @never_compiled
        def enter(child: nn.Module, _: Any) -> None:
            on_call(child, len(active))
            active.append(child)

        @never_compiled
        def leave(*_: Any) -> None:
            active.pop()

        children = [m for m in self._module.modules() if not isinstance(m, torch.jit.ScriptModule)]
        defer(remove_forward_hooks, children, (enter, leave))
        for child in children:
            if child is not self._module:
                child.register_forward_pre_hook(enter)
                child.register_forward_hook(leave)


def as_tensors(value: Any, complaint: str) -> list[Tensor]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if not values or not all(isinstance(x, Tensor) for x in values):
        raise InputTypeError(f"{complaint}; got {[type(x).__name__ for x in values]}.")
    return values


def like_inputs(name: str, result: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    rebuilt = as_tensors(result, f"{name} must return tensors in both directions")
    if [x.shape for x in rebuilt] != [x.shape for x in inputs]:
        raise ReplayError(
            f"{name} took shapes {[tuple(x.shape) for x in inputs]}, but its other direction "
            f"returned {[tuple(x.shape) for x in rebuilt]}; it must give back each of them."
        )
    return rebuilt
