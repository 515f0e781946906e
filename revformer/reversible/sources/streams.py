"""The source for reversible blocks: two streams, from which each step is subtracted again.

A step is `target += sign * sublayer(source)`. In the backward pass the sublayer runs again, and
that one run both fills its slots and gives the update to subtract.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from revformer.errors import InputError, InputTypeError, StreamOverflowError
from revformer.reversible.auxiliary import on_share
from revformer.reversible.budget import ActivationBudget
from revformer.reversible.engine.call import Call
from revformer.reversible.engine.tape import Tape
from revformer.reversible.grid import Grid, join, proxy_of
from revformer.reversible.guards import DeferredChecks
from revformer.reversible.replay.recipes import Recipes
from revformer.reversible.replay.recording import run_plainly
from revformer.reversible.replay.saved import Slot, effective_memory, save
from revformer.torch_private import graph_is_retained, has_values


class Step(NamedTuple):
    """`streams[target] += sign * sublayer(streams[1 - target])`, with the input in `dtype`."""

    name: str
    sublayer: nn.Module
    target: int
    sign: int
    dtype: torch.dtype


class Streams(Tape):
    def __init__(
        self,
        grid: Grid,
        memory: str,
        budget: int | None = None,
        deferred: DeferredChecks | None = None,
    ) -> None:
        super().__init__(deferred)
        self.grid, self.memory, self._deferred = grid, effective_memory(memory), deferred
        # "auto" is a reversible tape whose first calls keep what they saved.
        self._budget = ActivationBudget(budget) if self.memory == "auto" else None
        self.bits: list[Tensor] = []
        self._blanks: list[Tensor] = []
        self._steps: list[tuple[Step, slice | None]] = []  # of each call, with its chunk
        self._held_inputs: list[Slot] = []  # of each call, in checkpoint mode
        self._reports: list[tuple[str, Tensor]] = []
        self._final: list[Slot] = []  # the bits after the last step
        self._position = 0  # how many calls have been applied to the bits
        self.has_nonfinite = False
        self.has_rewound = False

    # The forward pass.

    def start(self, inputs: Sequence[Tensor], bits: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Put two inputs on the grid, unless their `bits` are known, and return their proxies."""
        self.bits = list(bits or map(self.grid.zeros_like, inputs))
        if not bits:
            for x, stream in zip(inputs, self.bits, strict=True):
                self._add("the input", stream, 1, x)
        self._blanks = [self.grid.blank(stream) for stream in self.bits]
        return [proxy_of(x, blank) for x, blank in zip(inputs, self._blanks, strict=True)]

    def apply(
        self, step: Step, proxies: Sequence[Tensor], kwargs: Mapping[str, Any], chunks: int = 1
    ) -> Tensor:
        """Take a step, in chunks along dimension -2, and return the target's proxy."""
        target, source = proxies[step.target], proxies[1 - step.target]
        if chunks <= 1 or source.shape[-2] <= 1:
            return self._apply(step, None, target, source, kwargs)
        if target.shape[-2] != source.shape[-2]:
            raise InputError(
                f"{step.name} runs in chunks, but the streams have shapes {tuple(source.shape)} "
                f"and {tuple(target.shape)}; give both the same size in dimension -2."
            )
        size = math.ceil(source.shape[-2] / chunks)
        for i, part in enumerate(source.split(size, -2)):
            share, chunk = part.shape[-2] / source.shape[-2], slice(i * size, (i + 1) * size)
            target = on_share(share, self._apply, step, chunk, target, part, kwargs)
        return target

    def values(self, proxies: Sequence[Tensor]) -> list[Tensor]:
        """Proxies that hold the values of the streams."""
        pairs = zip(proxies, self.bits, strict=True)
        return [self.grid.read(proxy, bits, self.grid.float_dtype) for proxy, bits in pairs]

    def finish(self, proxies: Sequence[Tensor]) -> list[Tensor]:
        """Return the streams as floats, and check the range of all steps in one GPU sync."""
        outputs, bits, reports = self.values(proxies), self.bits, self._reports
        self.bits, self._reports = [], []
        is_rewound = self._budget.close(bits) if self._budget else self.memory == "reversible"
        self._final = [save("the streams", stream) for stream in bits] if is_rewound else []
        if not reports or not has_values(outputs[0]):
            return outputs
        peaks = self.grid.peaks([report for _, report in reports])
        if self._deferred:
            unit = 2.0**self.grid.shift
            self._deferred.note_range(
                peaks / unit if self.grid.shift else peaks, self.grid.limit / unit
            )
            return outputs
        for (name, _), peak in zip(reports, peaks.tolist(), strict=True):
            if not math.isfinite(peak):
                # A product makes the gradients NaN too, which is what GradScaler looks at.
                self.has_nonfinite = True
                return [output * math.nan for output in outputs]
            if peak > self.grid.limit:
                raise StreamOverflowError(
                    f"In {name}, a stream reached {peak:.6g}, but fraction_bits="
                    f"{self.grid.fraction_bits} holds only ±{self.grid.limit:.6g}. Normalise the "
                    "values, lower fraction_bits (each bit doubles the range) or pass exact=False."
                )
        return outputs

    def _apply(
        self,
        step: Step,
        chunk: slice | None,
        target: Tensor,
        source: Tensor,
        kwargs: Mapping[str, Any],
    ) -> Tensor:
        target_bits, source_bits = self._views(step, chunk)
        x, blank = self.grid.read(source, source_bits, step.dtype), self._blanks[step.target]
        add = partial(self._add, step.name, target_bits, step.sign)
        if self.memory == "store":
            add(update := run_plainly(step.sublayer, x, **kwargs))
            return join(target, update, blank, chunk, step.sign, None)

        if self.memory == "checkpoint":
            self._held_inputs.append(save(step.name, source_bits.clone()))
        stays = self._budget is not None and self._budget.is_open
        recipes = None if stays else self._recipes(x, source_bits)  # the streams will change
        call = Call(step.name, step.sublayer, step.sublayer)
        update = self._record(call, (x,), dict(kwargs), (x,), add, recipes, stays)
        self._steps.append((step, chunk))
        return join(target, update, blank, chunk, step.sign, self._on_arrival())

    def _count_saved(self, call: Call) -> None:
        if self._budget:
            self._budget.enter(call.saved, call.module, self.bits)

    def _add(self, name: str, bits: Tensor, sign: int, update: Any) -> Tensor | None:
        if not (isinstance(update, Tensor) and update.shape == bits.shape):
            _check_update(name, update, bits.shape)
        if (report := self.grid.add(bits, update.detach(), sign)) is not None:
            self._reports.append((name, report))
        return report

    def _recipes(self, x: Tensor, bits: Tensor) -> Recipes | None:
        return Recipes.starting_from(x, partial(self.grid.decode, bits, x.dtype))

    def _views(self, step: Step, chunk: slice | None) -> tuple[Tensor, Tensor]:
        target, source = self.bits[step.target], self.bits[1 - step.target]
        return (target, source) if chunk is None else (target[..., chunk, :], source[..., chunk, :])

    # The backward pass.

    def _restore(self, index: int) -> None:
        self.has_rewound = True
        if self.memory == "checkpoint":
            self._run_again(index, None, self._held_inputs[index].unpack(), 1)
            return
        if self._final and (not self.bits or index >= self._position):
            self.bits, self._position = [slot.unpack() for slot in self._final], len(self.calls)
            if graph_is_retained():  # for the next pass
                self.bits = [stream.clone() for stream in self.bits]
            else:
                self._final = []
        while self._position <= index:  # after a pass over another part of the graph
            self._cross(self._position, direction=1)
        while self._position > index:
            self._cross(self._position - 1, direction=-1)
        if self._position == 0 and self._final:
            self.bits = []

    def _cross(self, index: int, direction: int) -> None:
        """Apply (direction 1) or undo (direction -1) one call on the streams."""
        self._run_again(index, *self._views(*self._steps[index]), direction)
        self._position += direction

    def _run_again(self, index: int, target: Tensor | None, source: Tensor, direction: int) -> None:
        step = self._steps[index][0]

        def add(update: Tensor) -> Tensor | None:
            bits = self.grid.zeros_like(update) if target is None else target  # for the checksum
            return self.grid.add(bits, update.detach(), step.sign, direction)

        x = self.grid.decode(source, step.dtype)
        self._fill(index, (x,), add, self._recipes(x, source), not self.has_nonfinite)


def _check_update(name: str, update: Any, shape: torch.Size) -> None:
    if not isinstance(update, Tensor):
        raise InputTypeError(
            f"{name} returned a {type(update).__name__}, but a sublayer returns one tensor. "
            "Pass extra losses to revformer.add_auxiliary_loss."
        )
    sizes = zip(reversed(update.shape), reversed(shape), strict=False)
    if update.dim() > len(shape) or any(have not in (1, want) for have, want in sizes):
        raise InputError(
            f"{name} returned shape {tuple(update.shape)}, which cannot be added to a stream of "
            f"shape {tuple(shape)}; a sublayer must keep its stream's shape."
        )
