"""The tape: one call's two streams, and the steps that rewind them in the backward pass.

A step is `target += sign * sublayer(source)`. The forward pass builds the ordinary autograd graph
but drops what the sublayer saves. When the backward pass comes to a step, the sublayer runs
again; that one run both returns the saved tensors and gives the update to subtract.
"""

import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from revformer.errors import (
    InputError,
    InputTypeError,
    StreamOverflowError,
    require_choice,
)
from revformer.reversible.auxiliary import on_share
from revformer.reversible.budget import Ledger
from revformer.reversible.grid import Grid, join, proxy_of
from revformer.reversible.guards import Guarded, Watch
from revformer.reversible.replay.arguments import Arguments, Backups
from revformer.reversible.replay.recipes import Recipes
from revformer.reversible.replay.recording import Recording, uncached_autocast
from revformer.reversible.replay.repetition import (
    Checksums,
    Repeats,
    Samples,
    not_repeated,
)
from revformer.reversible.replay.saved import SavedTensors, effective_memory
from revformer.torch_private import (
    graph_is_retained,
    has_values,
    never_compiled,
)

MEMORY_MODES = ("reversible", "checkpoint", "store")

# What the input of a second run is derived from, by whether it requires a gradient.
_ORIGINS = [torch.empty(0, device="cpu", requires_grad=flag) for flag in (False, True)]


class MemoryMode(Guarded):
    """A module with a choice of what it keeps for the backward pass."""

    memory_modes: tuple[str, ...] = MEMORY_MODES

    @property
    def memory(self) -> str:
        return self._memory

    @memory.setter
    def memory(self, memory: str) -> None:
        require_choice(self.memory_modes, memory=memory)
        self._memory = memory


class Step(NamedTuple):
    """`streams[target] += sign * sublayer(streams[1 - target])`, with the input in `dtype`."""

    name: str
    sublayer: nn.Module
    target: int
    sign: int
    dtype: torch.dtype


@dataclass(slots=True)
class _Entry:
    """What it takes to run a step, or one chunk of it, again."""

    step: Step
    chunk: slice | None
    recording: Recording
    kwargs: Arguments
    saved: SavedTensors
    input_requires_grad: bool
    input_bits: Tensor | None  # only in checkpoint mode
    checksums: Checksums | None


class Tape:
    """Belongs to one call, never to a module, and lives as long as that call's graph needs it."""

    def __init__(
        self, grid: Grid, memory: str, budget: int | None = None, watch: Watch | None = None
    ) -> None:
        self.grid, self._watch = grid, watch
        self.memory = effective_memory(memory)
        # "auto" is a reversible tape whose first entries keep what they saved.
        self._ledger = Ledger(budget) if self.memory == "auto" else None
        self.memory = "reversible" if self._ledger else self.memory
        self.streams: list[Tensor] = []
        self._blanks: list[Tensor] = []
        self._entries: list[_Entry] = []
        self._backups: Backups = {}
        self._reports: list[tuple[str, Tensor]] = []

        self._lock = threading.RLock()
        self._position = 0  # the streams stand after this many entries
        self._filled: int | None = None  # the entry whose saved tensors are in place
        self._final: list[Tensor] | None = None  # kept while the graph is retained
        self._repeats = Repeats(watch)
        self._verify = grid.exact
        self.is_poisoned = False

    # The forward pass.

    def start(self, inputs: Sequence[Tensor], bits: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Put two inputs on the grid, unless their `bits` are known, and return their proxies."""
        self.streams = list(bits or map(self.grid.zeros_like, inputs))
        if not bits:
            for x, stream in zip(inputs, self.streams, strict=True):
                self._add("the input", stream, x)
        self._blanks = [self.grid.blank(stream) for stream in self.streams]
        return [proxy_of(x, blank) for x, blank in zip(inputs, self._blanks, strict=True)]

    def apply(
        self, step: Step, proxies: Sequence[Tensor], kwargs: Mapping[str, Any], chunks: int = 1
    ) -> Tensor:
        """Take a step, in `chunks` pieces along dimension -2, and return the target's proxy."""
        target, source = proxies[step.target], proxies[1 - step.target]
        if chunks <= 1 or source.shape[-2] <= 1:
            return self._apply(step, None, target, source, kwargs)
        if target.shape[-2] != source.shape[-2]:
            raise InputError(
                f"{step.name} runs in chunks, but the streams have shapes {tuple(source.shape)} "
                f"and {tuple(target.shape)}; give both the same size in dimension -2."
            )
        size = math.ceil(source.shape[-2] / chunks)
        for i, piece in enumerate(source.split(size, -2)):
            with on_share(piece.shape[-2] / source.shape[-2]):
                target = self._apply(step, slice(i * size, (i + 1) * size), target, piece, kwargs)
        return target

    def values(self, proxies: Sequence[Tensor]) -> list[Tensor]:
        """Proxies that hold the values of the streams."""
        pairs = zip(proxies, self.streams, strict=True)
        return [self.grid.read(proxy, bits, self.grid.float_dtype) for proxy, bits in pairs]

    def finish(self, proxies: Sequence[Tensor]) -> list[Tensor]:
        """Return the values, and judge all range tests: without a watch, the pass's only wait."""
        outputs = self.values(proxies)
        reports, self._reports = self._reports, []
        if self._ledger:
            self._ledger.close(self.streams)
        if self.memory != "reversible" or (self._ledger and self._ledger.is_open):
            self.streams = []
        if not reports or not has_values(outputs[0]):
            return outputs
        peaks = self.grid.peaks([report for _, report in reports])
        if self._watch:
            self._watch.note_range(peaks, self.grid.limit)
            return outputs
        for (name, _), peak in zip(reports, peaks.tolist(), strict=True):
            if not math.isfinite(peak):
                # A product makes the gradients NaN too, which is what GradScaler looks at.
                self._verify, self.is_poisoned = False, True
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
        x = self.grid.read(source, source_bits, step.dtype)
        blank = self._blanks[step.target]
        if self.memory == "store":
            with uncached_autocast():
                update = step.sublayer(x, **kwargs)
            self._add(step.name, target_bits, update, step.sign)
            return join(target, update, blank, chunk, step.sign, None)

        index = len(self._entries)
        input_requires_grad = x.requires_grad
        arguments = Arguments(dict(kwargs), self._backups)
        saved = SavedTensors(step.name)
        may_stay = self._ledger is not None and self._ledger.is_open
        recipes = None if may_stay else self._recipes(x, source_bits)  # the streams move on
        previous = self._entries[-1].recording if chunk and chunk.start else None
        samples = Samples(x) if self.grid.exact else None
        with (
            Recording.first_run(step.sublayer, [x.device], like=previous) as recording,
            saved.first_run(partial(self._refill, index), recipes, samples, drop=not self._ledger),
        ):
            update = step.sublayer(x, **kwargs)
        if self._ledger:
            self._ledger.enter(saved, step.sublayer, self.streams)
        report = self._add(step.name, target_bits, update, step.sign)
        input_bits = source_bits.clone() if self.memory == "checkpoint" else None
        checksums = None
        if samples and report is not None:
            checksums = Checksums(report, samples.numbers(), samples.choice)
        self._entries.append(
            _Entry(
                step, chunk, recording, arguments, saved, input_requires_grad, input_bits, checksums
            )
        )
        self._position += 1
        return join(target, update, blank, chunk, step.sign, self._arrival_hook(index))

    def _add(self, name: str, bits: Tensor, update: Any, sign: int = 1) -> Tensor | None:
        if not (isinstance(update, Tensor) and update.shape == bits.shape):
            _check_update(name, update, bits.shape)
        if (report := self.grid.add(bits, update.detach(), sign)) is not None:
            self._reports.append((name, report))
        return report

    def _recipes(self, x: Tensor, bits: Tensor) -> Recipes | None:
        return Recipes.starting_from(x, partial(self.grid.decode, bits, x.dtype))

    def _views(self, step: Step, chunk: slice | None) -> tuple[Tensor, Tensor]:
        target, source = self.streams[step.target], self.streams[1 - step.target]
        return (target, source) if chunk is None else (target[..., chunk, :], source[..., chunk, :])

    def _arrival_hook(self, index: int) -> Callable[[], None]:
        """Run a step again as soon as the backward pass arrives at it, not at its first need.

        Later, FSDP has resharded the weights of a step that saved nothing. And DeepSpeed's ZeRO 3
        has gathered those of the first node, which a second run would release under it.
        """
        reference = weakref.ref(self)

        def hook() -> None:
            if tape := reference():
                tape._refill(index)

        return hook

    # The backward pass.

    @never_compiled
    def _refill(self, index: int) -> None:
        """Put the saved tensors of entry `index` in place."""
        with self._lock, torch.no_grad():
            is_backward = self._repeats.begin(self._end_backward)
            if self._entries[index].saved.is_filled:
                return
            if self.memory == "reversible":
                self._seek(index + 1)
            self._run_again(index, direction=-1)
            if not is_backward:
                self._repeats.judge()
            if self._position == 0:
                self._on_rewound()

    def _end_backward(self) -> None:
        with self._lock:
            self._empty_slots()
            self._repeats.judge()

    def _seek(self, position: int) -> None:
        if not self.streams or (position > self._position and self._can_restart()):
            self.streams, self._position = self._final_streams(), len(self._entries)
        elif self._position == len(self._entries) and self._final is None and graph_is_retained():
            self._final = [stream.clone() for stream in self.streams]
        while self._position > position:
            self._run_again(self._position - 1, direction=-1)
        while self._position < position:  # two passes over separate parts of a graph
            self._run_again(self._position, direction=1)

    def _can_restart(self) -> bool:
        return self._final is not None

    def _final_streams(self) -> list[Tensor]:
        assert self._final is not None
        return [stream.clone() for stream in self._final]

    def _on_rewound(self) -> None:
        """The streams are the inputs again."""
        if self._can_restart():
            self.streams = []

    def _run_again(self, index: int, direction: int) -> None:
        """Refill an entry's saved tensors, and move the streams across it in `direction`."""
        self._empty_slots()
        entry = self._entries[index]
        step = entry.step
        target_bits, source_bits = None, entry.input_bits
        if source_bits is None:
            target_bits, source_bits = self._views(step, entry.chunk)
        if not self.grid.exact:
            entry.recording.require_same_weights(step.name)
        with entry.recording.second_run():
            origin = _ORIGINS[entry.input_requires_grad]
            x = self.grid.read(origin, source_bits, step.dtype)
            samples = (
                Samples(x, entry.checksums.choice) if self._verify and entry.checksums else None
            )
            with entry.saved.second_run(self._recipes(x, source_bits), samples):
                update = step.sublayer(x, **entry.kwargs.get())
            entry.recording.require_same_weights(step.name, update)
            update = update.detach()
        if not entry.saved.is_filled:
            self._repeats.judge(at_once=True)  # an earlier mismatch would be the cause of this one
            raise not_repeated(step.name, "saved other tensors")
        if target_bits is None:  # only the checksum is of use
            report = self.grid.add(self.grid.zeros_like(update), update, step.sign)
        else:
            report = self.grid.add(target_bits, update, step.sign, direction)
            self._position += direction
        if entry.checksums and samples and report is not None:
            again = Checksums(report, samples.numbers(), samples.choice)
            self._repeats.add(step.name, entry.checksums, again)
        self._filled = index

    def _empty_slots(self) -> None:
        if self._filled is not None:
            self._entries[self._filled].saved.clear()
            self._filled = None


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
