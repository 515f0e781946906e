"""Rotary, axial and learned positions."""

import math
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from revformer.errors import ConfigError
from revformer.kernels.rotary import turn_pairs
from revformer.kernels.tables import table_scope
from revformer.models.documents import Packed
from revformer.models.layers import initialise
from revformer.torch_private import is_traced


def rotate(x: Tensor, positions: Tensor | Packed | int = 0) -> Tensor:
    """Apply rotary positions to [batch, heads, length, head_dim].

    `positions` is [batch, length], or that of the first token. Only half of each head turns;
    the other half lets tokens match, and share a bucket, by content at any distance.
    """
    length, head_dim = x.shape[2:]
    if head_dim % 2:
        return torch.cat([rotate(x[..., :-1], positions), x[..., -1:]], -1)
    wide = torch.promote_types(x.dtype, torch.float32)
    if isinstance(positions, Tensor):
        return turn_pairs(x, _turns(positions, head_dim, wide))
    first = 0 if isinstance(positions, Packed) else positions
    if torch.compiler.is_compiling() or is_traced():
        turns = _turns(first + torch.arange(length, device=x.device)[None], head_dim, wide)
    else:
        turns = _turns_from(table_scope(), first, length, head_dim, wide, x.device)
    return turn_pairs(x, turns[0, positions.positions] if isinstance(positions, Packed) else turns)


def _turns(positions: Tensor, head_dim: int, dtype: torch.dtype) -> Tensor:
    """[..., head_dim / 2, (cos, sin)]. In fp32, an angle at position 1e6 would be off by 0.03."""
    turning = max(1, head_dim // 4)
    pairs = torch.arange(head_dim // 2, dtype=torch.float64, device=positions.device)
    angles = positions[..., None] * (10000.0 ** (-pairs / turning) * (pairs < turning))
    return torch.stack([angles.cos().to(dtype), angles.sin().to(dtype)], -1)


@lru_cache(maxsize=4)
def _turns_from(
    scope: object, start: int, length: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    with torch.inference_mode(False):  # the table may serve training later
        return _turns(start + torch.arange(length, device=device)[None], head_dim, dtype)


class AbsolutePositions(nn.Module):
    """Learned vectors for positions: one table, or the sum of a row and a column."""

    def __init__(self, dim: int, shape: list[int], std: float) -> None:
        super().__init__()
        self.shape = shape
        self.max_len = math.prod(self.shape)
        self.tables = nn.ModuleList(nn.Embedding(size, dim) for size in self.shape)
        for table in self.tables:
            initialise(table, weight=partial(nn.init.normal_, std=std / len(shape) ** 0.5))

    def check_length(self, length: int) -> None:
        if length > self.max_len:
            raise ConfigError(
                f"{length} tokens are more than the {self.max_len} positions that this model has "
                "learned; use fewer, or train with a larger max_len or with positions=rotary."
            )

    def forward(self, positions: Tensor) -> Tensor:
        if len(self.shape) == 1:
            return self.tables[0](positions)
        return self.tables[0](positions // self.shape[1]) + self.tables[1](
            positions % self.shape[1]
        )


def default_axial_shape(max_len: int) -> list[int]:
    columns = 1 << math.ceil(math.log2(max_len) / 2)
    return [-(-max_len // columns), columns]
