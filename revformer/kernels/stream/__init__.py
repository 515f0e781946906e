"""One step of a fixed-point stream: rounding, the addition, the range test and the checksum."""

import torch
from torch import Tensor

from revformer.kernels.dispatch import Backends
from revformer.kernels.operators import operator
from revformer.kernels.stream import plain

_backends = Backends(__name__)


def add_to_stream(stream: Tensor, update: Tensor, scale: float, direction: int) -> Tensor:
    """`stream += direction * round(scale * update)`. Returns the step's report."""
    fits = stream.dtype == torch.int32 and stream.shape == update.shape and stream.dim() >= 2
    if fits and type(stream) is type(update) and _backends.take(update) and _has_sheets(stream):
        return _add_to_stream(stream, update, scale, direction)
    return plain.add(stream, update, scale, direction)


@operator(lambda stream, *_: stream.new_empty(2), mutates=("stream",))
def _add_to_stream(stream: Tensor, update: Tensor, scale: float, direction: int) -> Tensor:
    return _backends.on(stream.device).add(stream, update.contiguous(), scale, direction)


def _has_sheets(stream: Tensor) -> bool:
    """Whether its last two dimensions are dense sheets at even distances, as in a chunk of rows."""
    if stream.is_contiguous():
        return True
    try:
        return stream.view(-1, *stream.shape[-2:])[0].is_contiguous()
    except RuntimeError:  # its leading dimensions do not merge
        return False
