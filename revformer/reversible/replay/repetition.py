"""Check that a recomputation gave the same values as the first run.

The checksum of a call covers every bit of its output. But a zero gate, as in ReZero or a fresh LoRA
adapter, hides the activations that the gradients depend on. So samples of the saved activations are
compared too.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revformer.errors import ReplayError
from revformer.kernels.tables import table_scope
from revformer.reversible.guards import DeferredChecks, check
from revformer.torch_private import after_backward, backward_id, base_of, is_plain, tensors_in

_SIDE = 4  # a sample is a cube of numbers
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DTYPES = {torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool}


class Samples:
    """A few numbers of each activation that one run saves, apart from its input `x`.

    A second run is given the `choice` of the first: a bit for each saved tensor, set if sampled.
    """

    def __init__(self, x: Tensor | None, choice: int | None = None) -> None:
        x = torch.empty(0) if x is None else x
        self._shape, self._device, self._scope = x.shape, x.device, table_scope()
        self.choice, self._is_choosing = choice or 0, choice is None
        self.wanted = -1 if choice is None else choice  # a bit for each tensor to sample
        self._latest = weakref.ref(x)  # a tensor is often saved twice in a row, or as several views
        self._taken: list[Tensor] = []
        self._unread: list[int] = []  # where `_taken` still has a whole tensor

    def note(self, saved: Tensor, number: int, is_held: bool) -> None:
        """Call it with gradients off, as they are in a saved-tensor hook, or with a leaf.

        On a GPU, the sample of a tensor that `is_held` until the run ends is a view until then, so
        that one launch gathers them all.
        """
        if self._is_choosing:
            # Weights are left out, and so are kernels' work spaces, which may be unwritten in part.
            if saved.is_leaf:
                whole = saved if saved.shape == self._shape else None
            elif (whole := base_of(saved)) is None:
                whole = saved
            elif whole.is_leaf:
                return
            if whole is None or whole is self._latest() or not self._can_take(saved):
                return
            self._latest, self.choice = weakref.ref(whole), self.choice | 1 << number
        if not (size := saved.numel()):
            return
        if saved.is_cpu and saved.is_leaf:  # an operation may save its noise before it draws it
            self._unread.append(len(self._taken))
            self._taken.append(saved)
        elif saved.is_cpu:
            self._taken.append(saved.take(_places(self._scope, size, _SIDE**3, self._device)))
        else:
            self._taken.append(_cube(saved) if is_held else _cube(saved).clone())

    def numbers(self) -> Tensor | None:
        """In one row of any dtype, or None where nothing was sampled."""
        while self._unread:
            x = self._taken[place := self._unread.pop()].detach()
            self._taken[place] = x.take(_places(self._scope, x.numel(), _SIDE**3, x.device))
        return torch.cat(self._taken, -1).flatten() if self._taken else None

    def _can_take(self, x: Tensor) -> bool:
        return is_plain(x) and x.device == self._device and x.dtype in _DTYPES


def _cube(x: Tensor) -> Tensor:
    """Numbers from all over `x`, the same ones for any strides, as [_SIDE, _SIDE, _SIDE, bytes]."""
    shape = _SIDE, _SIDE, _SIDE, 1
    if (strides := _cube_strides(x.shape, x.stride())) and not x.is_neg():
        return x.as_strided(shape, strides).view(torch.uint8)
    places = _places(table_scope(), x.numel(), _SIDE**3, x.device)
    return x.take(places).view(shape).view(torch.uint8)


@lru_cache(maxsize=1024)
def _cube_strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """Strides that spread a cube's three indices evenly over a tensor. Each dimension takes as many
    of the three as it has room for. None if the dimensions are too small to use all three.
    """
    steps, digits = [0, 0, 0], 0
    for size, stride in zip(shape, strides, strict=True):
        room = sum(size >= _SIDE**power for power in (1, 2, 3))
        for digit in range(room):
            steps[(digits + digit) % 3] += (size - 1) // (_SIDE**room - 1) * _SIDE**digit * stride
        digits += room
    return (*steps, 1) if digits >= 3 else None


def sample(x: Tensor, count: int) -> Tensor:
    """At most `count` elements from all over `x`, the same ones for every tensor of its size."""
    return x.detach().take(_places(table_scope(), x.numel(), min(count, x.numel()), x.device))


@lru_cache(maxsize=256)
def _places(scope: object, size: int, count: int, device: torch.device) -> Tensor:
    # A prime step, so as not to fall on one channel or column.
    return torch.arange(count, device=device) * (2654435761 if size > count else 1) % (size or 1)


class Checksums(NamedTuple):
    """What one run leaves for the comparison."""

    report: Tensor  # its last number is the checksum of the output
    samples: Tensor | None
    choice: int  # of the sampled tensors


def checksum_of(result: Any) -> Tensor | None:
    """The sum of the bits of its tensors, as integers."""
    sums = []
    for y in filter(is_plain, tensors_in(result)):
        if integers := _INTEGERS.get(y.element_size() * (not y.is_complex())):
            sums.append(y.detach().view(integers).sum(dtype=integers).to(torch.int32))
    return sum((x.to(sums[0].device) for x in sums[1:]), sums[0]).view(1) if sums else None


class Repeats:
    """The checksums of both runs of each module, until the backward pass ends."""

    def __init__(self, deferred: DeferredChecks | None) -> None:
        self._deferred = deferred
        self._pairs: dict[torch.device, list[tuple[str, Checksums, Checksums]]] = {}
        self._backward: int | None = None

    def begin(self, on_end: Callable[[], None]) -> bool:
        """Have `on_end` called once, after the running backward pass. False if there is none."""
        current = backward_id()
        if current is not None and current != self._backward:
            after_backward(on_end)
        self._backward = current
        return current is not None

    def add(self, name: str, first: Checksums, again: Checksums) -> None:
        self._pairs.setdefault(first.report.device, []).append((name, first, again))

    def check(self, at_once: bool = False) -> None:
        """Compare all pairs in one GPU sync. That is deferred if checks are, unless `at_once`."""
        for pairs in self._pairs.values():
            _compare(pairs, None if at_once else self._deferred)
        # After an error they stay: the rebuilt inputs are wrong, so another pass must fail too.
        self._pairs.clear()


def _compare(
    repeats: Sequence[tuple[str, Checksums, Checksums]], deferred: DeferredChecks | None
) -> None:
    names, *runs = zip(*repeats, strict=True)
    # In bytes: each run's checksum, and then each run's samples.
    sizes = [run.report.itemsize for run in runs[0]]
    sizes += [0 if run.samples is None else run.samples.nbytes for run in runs[0]]

    def bits(side: Sequence[Checksums]) -> Tensor:
        sums = torch.stack([run.report for run in side])[:, -1:].contiguous().view(torch.uint8)
        samples = [run.samples for run in side if run.samples is not None]
        kinds = groupby(samples, attrgetter("dtype"))  # mostly one, and so one view
        parts = [torch.cat([*alike]).view(torch.uint8) for _, alike in kinds]
        return torch.cat([sums.view(-1), *parts])

    def explain(failed: list[bool]) -> ReplayError:
        flags = [any(failed[a:b]) for a, b in pairwise(accumulate(sizes, initial=0))]
        name = next(name for i, name in enumerate(names) if flags[i] or flags[len(names) + i])
        return not_repeated(name, "computed other values")

    check(bits(runs[0]) != bits(runs[1]), explain, deferred)


def not_repeated(name: str, symptom: str) -> ReplayError:
    return ReplayError(
        f"{name} did not repeat itself: its second run {symptom}, so the gradients of this "
        "backward pass are wrong. Between forward and backward, change no weight, hook, submodule "
        "or object that it uses. Pass any state in, and return the new one. "
        "Draw random numbers from torch's default generator, and use "
        "deterministic operations (torch.use_deterministic_algorithms, no cudnn.benchmark). "
        'Otherwise set memory="store", or do not rewind it.'
    )
