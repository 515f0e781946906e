"""Tell whether two runs of a sublayer computed the same.

The checksum of a stream covers the whole output, but only after rounding. Behind a gate near zero,
as in LayerScale or a fresh LoRA adapter, that hides what the gradients are made of. So a second
checksum covers samples of the saved activations.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from revformer.errors import ReplayError
from revformer.torch_private import is_view_of_leaf

_SIZE = 64
_DTYPES = {torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool}


class Samples:
    """A few numbers of each activation that one run saves, and of its output.

    A second run is given the `choice` of the first: a bit for each saved tensor, set if sampled.
    """

    def __init__(self, x: Tensor, choice: int | None = None) -> None:
        self._shape, self._device = x.shape, x.device
        self.choice, self._is_choosing, self._count = choice or 0, choice is None, 0
        self._taken: list[Tensor] = []

    def note(self, saved: Tensor) -> None:
        """Weights are left out, and so are kernels' work spaces, which may be unwritten in part."""
        if self._is_choosing:
            is_result = saved.grad_fn is not None and not is_view_of_leaf(saved)
            self.choice |= (is_result or saved.shape == self._shape) << self._count
        if self.choice >> self._count & 1:
            self._take(saved)
        self._count += 1

    def checksum(self, output: Tensor) -> Tensor:
        """An int32 of the samples' bits."""
        self._take(output)
        numbers = torch.cat(self._taken) if self._taken else torch.empty(0, device=self._device)
        return numbers.float().view(torch.int32).sum(dtype=torch.int32)

    def _take(self, x: Tensor) -> None:
        is_dense = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
        if is_dense and x.device == self._device and x.dtype in _DTYPES:
            self._taken.append(sample(x, _SIZE))


def sample(x: Tensor, count: int) -> Tensor:
    """At most `count` elements from all over `x`, the same ones for every tensor of its size."""
    return x.detach().take(_places(x.numel(), count, x.device))


@lru_cache(maxsize=256)
def _places(size: int, count: int, device: torch.device) -> Tensor:
    places = torch.arange(min(size, count), device=device)
    # A prime step, so as not to fall on one channel or column.
    return places * 2654435761 % size if size > count else places


class Checksums(NamedTuple):
    """Of one run."""

    report: Tensor  # of its addition to the stream
    samples: Tensor
    choice: int  # of the sampled tensors


def checksums_of(
    report: Tensor | None, samples: Samples | None, update: Tensor
) -> Checksums | None:
    if report is None or samples is None:
        return None
    return Checksums(report, samples.checksum(update), samples.choice)


def first_mismatch(first: Sequence[Checksums], second: Sequence[Checksums]) -> int | None:
    """Waits for the device."""
    reports = torch.stack([run.report for run in (*first, *second)])
    sums = torch.stack([run.samples for run in (*first, *second)])
    if reports.is_meta:
        return None
    before, after = torch.stack([reports[:, 1], sums], 1).chunk(2)
    flags = (before != after).any(1).tolist()
    return flags.index(True) if any(flags) else None


def not_repeated(name: str, symptom: str) -> ReplayError:
    return ReplayError(
        f"{name} did not repeat itself: its second run {symptom}, so the gradients of this "
        "backward pass are wrong. Between forward and backward, change no weight, hook, submodule "
        "or object that it uses. Draw random numbers from torch's default generator, use "
        "deterministic operations (torch.use_deterministic_algorithms, no cudnn.benchmark), and "
        'run lazy modules once beforehand. Otherwise set memory="store".'
    )
