"""Move padding to the end of each row, where a causal layer cannot see it."""

import torch
from torch import Tensor

from revformer.errors import InputError
from revformer.kernels.layout import along, zero_padding
from revformer.torch_private import can_read


class Packing:
    """The reordering that brings each row's real tokens to the front, in their order.

    Its `mask` carries a mark, so that the layers of a stack do not reorder all over again.
    """

    def __init__(self, mask: Tensor) -> None:
        self.mask = self._original = mask
        self._places = self._order = None
        if getattr(mask, "_is_packed", False):
            return
        positions, seen = torch.arange(mask.shape[1], device=mask.device), mask.long().cumsum(1)
        self._places = torch.where(mask, seen - 1, seen[:, -1:] + positions - seen)
        self._order = seen.scatter(1, self._places, positions.expand_as(seen))
        self.mask = positions < seen[:, -1:]
        if can_read(mask):
            vars(self.mask)["_is_packed"] = True

    def pack(self, x: Tensor, dim: int = 1) -> Tensor:
        return zero_padding(_reorder(x, self._order, dim), self.mask, dim)

    def unpack(self, x: Tensor, dim: int = 1) -> Tensor:
        return zero_padding(_reorder(x, self._places, dim), self._original, dim)


def _reorder(x: Tensor, order: Tensor | None, dim: int) -> Tensor:
    return x if order is None else x.gather(dim, along(order, x, dim).expand_as(x))


def as_mask(mask: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Check a user's mask against [batch, length]. Integers must be 0 or 1."""
    if mask is None:
        return None
    if mask.shape != shape or mask.is_floating_point():
        raise InputError(
            f"mask is {mask.dtype} of shape {tuple(mask.shape)}; pass booleans of shape "
            f"{tuple(shape)}, True at real tokens."
        )
    if mask.dtype != torch.bool and can_read(mask) and (others := mask[mask >> 1 != 0]).numel():
        raise InputError(
            f"mask holds the value {int(others[0])}; pass True or 1 at real tokens, and False or 0 "
            "at padding. An additive mask becomes one with `mask == 0`."
        )
    return mask.bool()
