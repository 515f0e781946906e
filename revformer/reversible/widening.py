"""Let a training loop answer an overflow of the streams with a wider range and another try."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from revformer.reversible.streams import Grid


class RangeWatch:
    """Takes the place of `StreamOverflowError`, so that all ranks finish their passes together.

    Once it has noted an overflow, the results of those passes are meaningless.
    """

    def __init__(self) -> None:
        self.peak = 0.0  # of the first overflow; later ones may only follow from it

    def note(self, peak: float) -> None:
        self.peak = self.peak or peak


class FixedPoint(nn.Module):
    """A module that runs on fixed-point streams."""

    fraction_bits: int
    _watch: RangeWatch | None = None


@contextmanager
def watching_range(model: nn.Module) -> Iterator[RangeWatch]:
    modules, watch = _fixed_point_modules(model), RangeWatch()
    for module in modules:
        module._watch = watch
    try:
        yield watch
    finally:
        for module in modules:
            module._watch = None


def fraction_bits_for(peak: float) -> int:
    """The most at which `peak` is within the range. Negative if it never is."""
    return -math.ceil(math.log2(peak / Grid(0, True, torch.float32).limit))


def widen(model: nn.Module, fraction_bits: int) -> None:
    """Give every stream in `model` at least the range of `fraction_bits`."""
    for module in _fixed_point_modules(model):
        module.fraction_bits = min(module.fraction_bits, fraction_bits)


@contextmanager
def keeping_range(model: nn.Module) -> Iterator[None]:
    """Undo on exit what `widen` does inside."""
    with ExitStack() as undo:
        for module in _fixed_point_modules(model):
            undo.callback(setattr, module, "fraction_bits", module.fraction_bits)
        yield


def _fixed_point_modules(model: nn.Module) -> list[FixedPoint]:
    return [module for module in model.modules() if isinstance(module, FixedPoint)]
