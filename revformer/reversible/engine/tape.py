"""The driver: a record of calls that drop what they save, and run again when it is needed.

The forward pass builds the ordinary autograd graph, with an empty slot for each saved tensor. When
the backward pass reaches a call, the call runs again and fills its slots. Autograd then delivers
the gradients as for any model. Subclasses, the *sources*, differ only in how they get a call's
input back.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from revformer.reversible.engine.call import Call
from revformer.reversible.guards import DeferredChecks
from revformer.reversible.replay.recipes import Recipes
from revformer.reversible.replay.recording import set_gradients
from revformer.reversible.replay.repetition import Checksums, Repeats, checksum_of, not_repeated
from revformer.reversible.replay.undo import defer, undoing
from revformer.torch_private import never_compiled, tensors_in

# From a call's result to a tensor whose last number is its checksum, or to None for no check.
Digest = Callable[[Any], Tensor | None]


class Tape:
    """Belongs to one forward pass, never to a module. The slots in that pass's graph own it."""

    def __init__(self, deferred: DeferredChecks | None) -> None:
        self.calls: list[Call] = []
        self._checksums: list[Checksums | None] = []
        self._repeats, self._lock = Repeats(deferred), threading.RLock()
        self._filled: Call | None = None

    def _restore(self, index: int) -> None:
        """Get the inputs of call `index` back, and pass them to `_fill`."""

    def _count_saved(self, call: Call) -> None:
        """Called after a first run, while its slots are still filled."""

    @undoing
    def _record(
        self,
        call: Call,
        args: tuple,
        kwargs: dict[str, Any],
        inputs: Sequence[Tensor],
        digest: Digest = checksum_of,
        recipes: Recipes | None = None,
        stays_filled: bool = False,
    ) -> Any:
        """Run `call` for the first time. `inputs` are the arguments that `_restore` brings back."""
        if not stays_filled:
            defer(call.saved.clear)
        like = self.calls[-1] if self.calls and self.calls[-1].module is call.module else None
        refill = partial(self._refill, len(self.calls))
        result, samples = call.first_run(
            args, kwargs, inputs, refill, recipes, not stays_filled, like
        )
        self._count_saved(call)
        report = digest(result)
        self.calls.append(call)
        self._checksums.append(
            None if report is None else Checksums(report, samples.numbers(), samples.choice)
        )
        return result

    def _on_arrival(self) -> Callable[..., None]:
        """A hook that refills the latest call's slots when the backward pass enters its graph.

        Refilling at the first empty slot would be too late for a sharded model. By then FSDP may
        have released the weights, and DeepSpeed may have gathered some that the recomputation would
        release.
        """
        reference, index = weakref.ref(self), len(self.calls) - 1

        def hook(*_: Any) -> None:
            if tape := reference():
                tape._refill(index)

        return hook

    def _record_and_hook(
        self,
        call: Call,
        args: tuple,
        kwargs: dict,
        inputs: Sequence[Tensor],
        stays_filled: bool = False,
    ) -> Any:
        """`_record`, and register the refill hook on the nodes of the outputs."""
        given = {x.grad_fn for x in tensors_in((args, kwargs))}
        result = self._record(call, args, kwargs, inputs, stays_filled=stays_filled)
        if not call.saved.is_empty:
            for node in {y.grad_fn for y in tensors_in(result)} - given:
                if node is not None:
                    node.register_prehook(self._on_arrival())
        return result

    @never_compiled
    @undoing
    def _refill(self, index: int) -> None:
        if self.calls[index].saved.is_filled:
            return
        set_gradients(False)
        with self._lock:
            is_backward = self._repeats.begin(partial(_end_pass, weakref.ref(self), self._repeats))
            if not self.calls[index].saved.is_filled:  # by another thread, meanwhile
                self._empty_slots()
                self._restore(index)
            if not is_backward:
                self._repeats.check()

    def _fill(
        self,
        index: int,
        inputs: Sequence[Tensor],
        digest: Digest | None = None,
        recipes: Recipes | None = None,
        is_exact: bool = True,
    ) -> None:
        """Run a call again, to fill its slots. Unless `is_exact`, `inputs` may be a little off.

        Without a `digest` of its own, which needs the result, the run ends at the last slot.
        """
        self._empty_slots()
        call, first = self.calls[index], self._checksums[index]
        result, samples = call.fill(inputs, first.choice if first else 0, recipes, digest is None)
        if not call.saved.is_filled:
            self._repeats.check(at_once=True)  # an earlier mismatch would be the cause of this one
            raise not_repeated(call.name, "saved other tensors")
        self._filled = call
        report = None if result is None else (digest or checksum_of)(result)
        if first and is_exact:
            again = Checksums(first.report if report is None else report, samples.numbers(), 0)
            self._repeats.add(call.name, first, again)

    def _compare(self, index: int, result: Any) -> None:
        """Compare the result of a recomputation that filled no slots with the first run's."""
        if (first := self._checksums[index]) and (report := checksum_of(result)) is not None:
            pair = (Checksums(x, None, 0) for x in (first.report, report))
            self._repeats.add(self.calls[index].name, *pair)

    def _empty_slots(self) -> None:
        if self._filled:
            self._filled.saved.clear()
            self._filled = None


def _end_pass(reference: "weakref.ref[Tape]", repeats: Repeats) -> None:
    """Does not hold the tape, which is to be freed as soon as the nodes of its calls have run."""
    if tape := reference():
        with tape._lock:
            tape._empty_slots()
    repeats.check()
