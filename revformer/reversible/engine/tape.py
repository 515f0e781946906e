"""Calls of ordinary modules that drop what they save, and run again when it is needed.

The graph, the slots, the recording and the guards are the tape's. Only the way to a call's input
differs, and that is left to subclasses.
"""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from revformer.reversible.guards import Watch
from revformer.reversible.replay.arguments import Arguments, Backups
from revformer.reversible.replay.recording import Recording
from revformer.reversible.replay.repetition import (
    Checksums,
    Repeats,
    Samples,
    not_repeated,
    report_on,
)
from revformer.reversible.replay.saved import SavedTensors
from revformer.torch_private import (
    never_compiled,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
    version,
)

# Shared, so that a mask is copied once however many layers take it.
_backups: Backups = weakref.WeakValueDictionary()


class _Input(NamedTuple):
    """Stands for an argument that is handed in again for each further run."""

    number: int
    requires_grad: bool


class Call:
    """One call of `forward`, which computes with the weights and the state of `module`."""

    recording: Recording

    def __init__(self, name: str, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.name, self.module, self._forward = name, module, forward
        self.saved = SavedTensors(name)

    def first_run(
        self,
        args: tuple,
        kwargs: dict[str, Any],
        inputs: Sequence[Tensor],
        refill: Callable[[], None],
        like: "Call | None",
    ) -> Any:
        """Holds all arguments but `inputs`. Leaves the slots filled, for the caller to weigh."""
        leaves, self._structure = tree_flatten((args, kwargs))
        numbers = {id(x): number for number, x in enumerate(inputs)}
        self._inputs = {
            place: _Input(numbers[id(x)], x.requires_grad)
            for place, x in enumerate(leaves)
            if id(x) in numbers
        }
        others = [None if place in self._inputs else x for place, x in enumerate(leaves)]
        self._others = Arguments(others, _backups)
        tensors = {place: x for place, x in enumerate(leaves) if isinstance(x, Tensor)}
        versions = {place: version(x) for place, x in tensors.items()}
        devices = {x.device for x in (*tensors.values(), *self.module.parameters())}
        self._first = next(iter(tensors))
        samples = Samples(tensors[self._first])
        earlier = like.recording if like and like.module is self.module else None
        with (
            Recording.first_run(self.module, devices, like=earlier) as self.recording,
            self.saved.first_run(refill, samples=samples, drop=False),
        ):
            result = self._forward(*args, **kwargs)
        self._changed = {place for place, x in tensors.items() if version(x) != versions[place]}
        report = report_on(tensors_in(result), tensors[self._first].device)
        self._checksums = Checksums(report, samples.numbers(), samples.choice)
        return result

    def fill(self, inputs: Sequence[Tensor], repeats: Repeats) -> None:
        """Put the saved tensors back."""
        report = self._checksums.report  # stays if the run ends before it has an output
        self.recording.require_same_weights(self.name)
        with self.recording.second_run():
            x, args, kwargs = self._arguments(inputs)
            samples = Samples(x, self._checksums.choice)
            with self.saved.second_run(samples=samples, may_end=True):
                report = report_on(tensors_in(self._forward(*args, **kwargs)), x.device)
        if not self.saved.is_filled:
            repeats.judge(at_once=True)  # an earlier mismatch would be the cause of this one
            raise not_repeated(self.name, "saved other tensors")
        repeats.add(self.name, self._checksums, Checksums(report, samples.numbers(), 0))

    def outputs(self, inputs: Sequence[Tensor], repeats: Repeats) -> list[Tensor]:
        """Run for the result alone. Gradients stay on, or PyTorch could choose other kernels."""
        self.recording.require_same_weights(self.name)
        with self.recording.second_run(), SavedTensors(self.name).first_run(lambda: None):
            x, args, kwargs = self._arguments(inputs)
            outputs = [y.detach() for y in tensors_in(self._forward(*args, **kwargs))]
        reports = self._checksums.report, report_on(outputs, x.device)
        repeats.add(self.name, *(Checksums(report, None, 0) for report in reports))
        return outputs

    def _arguments(self, inputs: Sequence[Tensor]) -> tuple[Tensor, tuple, dict[str, Any]]:
        """The first tensor, and all arguments. An object that stood twice does so again."""
        leaves, made = self._others.get(), dict.fromkeys(self._inputs.values())
        for key in made:
            made[key] = inputs[key.number].detach().requires_grad_(key.requires_grad)
        for place, key in self._inputs.items():
            leaves[place] = made[key]
        copies = {id(leaves[place]): leaves[place].clone() for place in self._changed}
        leaves = [copies.get(id(leaf), leaf) for leaf in leaves]
        args, kwargs = tree_unflatten(leaves, self._structure)
        return leaves[self._first], args, kwargs


class Calls(ABC):
    """Calls that belong together. The slots in their graph own this object, and nothing else."""

    def __init__(self, watch: Watch | None) -> None:
        self._calls: list[Call] = []
        self._repeats, self._lock = Repeats(watch), threading.RLock()
        self._filled: Call | None = None

    @abstractmethod
    def _inputs_of(self, index: int) -> Sequence[Tensor]:
        """What call `index` was given as `inputs`."""

    def _weigh(self, call: Call) -> None:  # noqa: B027
        """Called while the slots of a first run are still filled."""

    def _run(self, call: Call, args: tuple, kwargs: dict, inputs: Sequence[Tensor]) -> Any:
        index, reference = len(self._calls), weakref.ref(self)
        like = self._calls[-1] if self._calls else None
        self._calls.append(call)
        given = {x.grad_fn for x in tensors_in((args, kwargs))}
        try:
            result = call.first_run(args, kwargs, inputs, partial(self._refill, index), like)
            self._weigh(call)
        finally:
            call.saved.clear()

        # On arrival, not at the first need: by then ZeRO 3 has gathered the weights of one node,
        # which a second run would release under it.
        def arrive(_: Any) -> None:
            if calls := reference():
                calls._refill(index)

        for node in {y.grad_fn for y in tensors_in(result)} - given:
            if node is not None and not call.saved.is_empty:
                node.register_prehook(arrive)
        return result

    @never_compiled
    def _refill(self, index: int) -> None:
        with self._lock, torch.no_grad():
            end = partial(_end_backward, weakref.ref(self), self._repeats)
            is_backward, call = self._repeats.begin(end), self._calls[index]
            if call.saved.is_filled:
                return
            self._empty_slots()
            call.fill(self._inputs_of(index), self._repeats)
            self._filled = call
            if not is_backward:
                self._repeats.judge()

    def _empty_slots(self) -> None:
        if self._filled:
            self._filled.saved.clear()
            self._filled = None


def _end_backward(reference: "weakref.ref[Calls]", repeats: Repeats) -> None:
    """Does not hold the calls, whose inputs are to be freed as soon as their nodes have run."""
    if calls := reference():
        with calls._lock:
            calls._empty_slots()
    repeats.judge()


def tensors_in(nest: Any) -> list[Tensor]:
    return [x for x in tree_leaves(nest) if isinstance(x, Tensor)]
