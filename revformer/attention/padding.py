"""Move padding to the end of each row, where a causal layer cannot see it."""

import torch
from torch import Tensor

from revformer.errors import InputError
from revformer.kernels.layout import along, zero_padding


class Packing:
    """The reordering that brings each row's real tokens to the front, in their order."""

    def __init__(self, mask: Tensor) -> None:
        self._original = mask
        self._order = torch.argsort(~mask, dim=1, stable=True)
        self.mask = mask.gather(1, self._order)

    def pack(self, x: Tensor, dim: int = 1) -> Tensor:
        return zero_padding(x.take_along_dim(along(self._order, x, dim), dim), self.mask, dim)

    def unpack(self, x: Tensor, dim: int = 1) -> Tensor:
        places = along(self._order.argsort(dim=1), x, dim)
        return zero_padding(x.take_along_dim(places, dim), self._original, dim)


def as_mask(mask: Tensor | None, shape: torch.Size) -> Tensor | None:
    """Check a user's mask against [batch, length]. Integers must be 0 or 1."""
    if mask is None:
        return None
    if mask.shape != shape or mask.is_floating_point():
        raise InputError(
            f"mask is {mask.dtype} of shape {tuple(mask.shape)}; pass booleans of shape "
            f"{tuple(shape)}, True at real tokens."
        )
    if mask.dtype != torch.bool and not mask.is_meta and (others := mask[mask >> 1 != 0]).numel():
        raise InputError(
            f"mask holds the value {int(others[0])}; pass True or 1 at real tokens, and False or 0 "
            "at padding. An additive mask becomes one with `mask == 0`."
        )
    return mask.bool()
