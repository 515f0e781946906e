"""How consecutive invertible calls come to keep only the last output.

Each call holds its outputs, and tags them in the graph. When the next call takes a tagged tensor
as it is, the first lets go of its copy, and gets it back from that call's inverse when needed.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from revformer.errors import ReplayError
from revformer.reversible.grid import Grid
from revformer.reversible.guards import Watch, check
from revformer.reversible.replay.repetition import sample
from revformer.torch_private import after_backward, backward_id, version

_PROBE_SIZE = 256


class Call(Protocol):
    outputs: list["HeldOutput"]

    def rebuild_inputs(self) -> None:
        """Run the inverse and pass the inputs on, keeping all that a later backward pass needs."""


class HeldOutput:
    """One output of one call: floats or, from an exact coupling, integers on `grid`."""

    def __init__(self, value: Tensor, grid: Grid | None = None) -> None:
        self.value: Tensor | None = value
        self.grid = grid
        self._consumer: Call | None = None

    def tag(self, y: Tensor) -> None:
        if y.grad_fn is not None:
            metadata: Any = y.grad_fn.metadata
            metadata["revformer", y.output_nr] = self, version(y)

    @staticmethod
    def claim(x: Tensor) -> "HeldOutput | None":
        """The holder of `x`, for the first call that asks, unless `x` has changed since."""
        metadata: Any = x.grad_fn.metadata if x.grad_fn is not None else {}
        held, count = metadata.pop(("revformer", x.output_nr), (None, None))
        return held if held and count == version(x) and held.value is not None else None

    def release(self, consumer: Call) -> "weakref.ref[HeldOutput]":
        self.value, self._consumer = None, consumer
        return weakref.ref(self)

    def give_back(self, value: Tensor, can_repeat: bool) -> None:
        self.value = value
        if not can_repeat:
            self._consumer = None

    @property
    def is_available(self) -> bool:
        return self.value is not None or self._consumer is not None

    def take(self, keep: bool) -> Tensor:
        """Return the value, which the caller must not change. `keep` allows taking it again."""
        pending = [self]  # a loop, because the calls in between may be thousands
        while pending:
            held = pending[-1]
            if held.value is not None:
                pending.pop()
            elif held._consumer is None:
                raise ReplayError(
                    "Trying to backward through an invertible module a second time; pass "
                    "retain_graph=True the first time."
                )
            elif missing := [output for output in held._consumer.outputs if output.value is None]:
                pending += missing
            else:
                held._consumer.rebuild_inputs()
        value = self.value
        assert value is not None
        if self._consumer is not None or not keep:
            self.value = None
        return value


class Probe:
    """A few numbers of a call's inputs, by which to judge the ones that its inverse rebuilds."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        # Each input is judged alone: a running log-determinant can dwarf all the rest. One near
        # zero cannot come back more finely than its output was rounded.
        self._samples = [_sample(x) for x in inputs]
        floors = torch.stack([_sample(y).norm() * 1e-2 for y in outputs])
        floors = floors if len(outputs) == len(inputs) else floors.amax()
        self._sizes = torch.stack([taken.norm() for taken in self._samples]).maximum(floors)
        is_half = any(x.is_floating_point() and x.element_size() < 4 for x in (*inputs, *outputs))
        self._is_coarse = is_half or torch.is_autocast_enabled(inputs[0].device.type)

    def check(
        self, name: str, rebuilt: Sequence[Tensor], tolerance: float | None, watch: Watch | None
    ) -> None:
        """Raise when the backward pass ends, so as not to wait for the device now."""
        pairs = zip(rebuilt, self._samples, strict=True)
        errors = torch.stack([(_sample(x) - taken).norm() for x, taken in pairs])
        error = (errors / self._sizes.clamp(min=1e-30)).amax()
        limit = tolerance if tolerance is not None else 0.1 if self._is_coarse else 0.01

        def explain(_: list[bool]) -> ReplayError:
            return ReplayError(
                f"{name} rebuilt its input with a relative error of {float(error):.2g}, above "
                f"its tolerance of {limit:g}, so the gradients of this backward pass are "
                "wrong. Test the module with revformer.check_inverse, and draw random numbers "
                "in submodules such as nn.Dropout. If rounding has built up along a chain, "
                'set memory="checkpoint" on every few modules.'
            )

        judge = partial(check, (error > limit)[None], explain, watch)
        if backward_id() is None:
            judge()
        else:
            after_backward(judge)


def _sample(x: Tensor) -> Tensor:
    part = sample(x, _PROBE_SIZE)
    return (torch.view_as_real(part).flatten() if x.is_complex() else part).float()
