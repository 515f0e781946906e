"""Let a training loop handle an overflow of the streams by widening their range and retrying."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from revformer.reversible.grid import Grid
from revformer.reversible.guards import Guarded
from revformer.torch_private import has_values


class FixedPoint(Guarded):
    """A module that runs on fixed-point streams."""

    fraction_bits: int
    _reads_input = False  # set once an input has needed a finer grid; costs a sync

    def _grid_for(self, inputs: Sequence[Tensor], dtype: torch.dtype, exact: bool) -> Grid:
        """Choose a grid that suits the size of the inputs. Syncs with the GPU unless checks are
        deferred.
        """
        grid = Grid.for_dtype(dtype, self.fraction_bits, exact)
        distinct = {id(x): x.detach() for x in inputs if x.numel() and x.is_floating_point()}
        if not (exact and distinct and has_values(inputs[0])):
            return grid
        peaks = torch.stack([torch.stack(x.aminmax()).abs().amax() for x in distinct.values()])
        if self._deferred and not self._reads_input:
            self._deferred.note_small((peaks > 0) & (peaks < grid.smallest_input))
            return grid
        return grid.fitted(peaks.tolist(), may_grow=not self._deferred)


def read_inputs(model: nn.Module) -> None:
    """From now on, fit each grid in `model` to its input, even though that takes a GPU sync."""
    for module in _fixed_point_modules(model):
        module._reads_input = True


def fraction_bits_for(peak: float) -> int:
    """The most fraction bits at which `peak` is within the range. Negative if it never is."""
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
