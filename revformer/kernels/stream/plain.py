"""The step of a stream in plain PyTorch, which is also what the kernels must match."""

from functools import lru_cache

import torch
from torch import Tensor

from revformer.kernels.tables import table_scope


def add(stream: Tensor, update: Tensor, scale: float, direction: int) -> Tensor:
    is_wide = stream.dtype == torch.int64
    floats = torch.float64 if is_wide else torch.float32
    scaled = update.to(floats) * scale
    checksum = _checksum(scaled.view(stream.dtype))
    scaled.round_()
    extremes = [*scaled.aminmax(), *stream.to(floats).add_(scaled).aminmax()]
    peak = torch.stack(extremes).abs().amax()
    addend = scaled.to(stream.dtype)
    stream.add_(addend, alpha=direction)
    if is_wide:
        peak = peak.where(peak.isinf(), peak.clamp(max=torch.finfo(torch.float32).max)).float()
        checksum = (checksum ^ (checksum >> 32)).int()
    return torch.stack([peak.view(torch.int32), checksum])


def _checksum(bits: Tensor) -> Tensor:
    """A sum weighted by position. Integers wrap, so the order of addition cannot change it.

    The high half of each number is folded into the low one, or two changes of sign would cancel.
    """
    rows = torch.atleast_1d(bits ^ (bits >> 4 * bits.element_size()))
    scope, device = table_scope(), rows.device
    sums = (
        (rows * _weights(scope, rows.shape[-1], False, device)).sum(-1, dtype=bits.dtype).flatten()
    )
    return (sums * _weights(scope, len(sums), True, device)).sum(dtype=bits.dtype)


@lru_cache(maxsize=16)
def _weights(scope: object, count: int, for_rows: bool, device: torch.device) -> Tensor:
    index = torch.arange(count, dtype=torch.int32, device=device)
    mixed = ((~index if for_rows else index) + 1) * 0x2C1B3C6D
    return (mixed ^ (mixed >> 15)) * 0x297A2D39 | 1
