"""Let a training loop answer an overflow of the streams with a wider range and another try."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from revformer.reversible.grid import Grid
from revformer.reversible.guards import Guarded


class FixedPoint(Guarded):
    """A module that runs on fixed-point streams."""

    fraction_bits: int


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
