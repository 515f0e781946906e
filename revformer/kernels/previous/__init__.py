"""Add to each key the query of the token before it. Heads are [batch, heads, length, dim]."""

from typing import Any

import torch
from torch import Tensor

from revformer.kernels.dispatch import Backends
from revformer.kernels.layout import token_major
from revformer.kernels.operators import needs_plain, operator

_backends = Backends(__name__)


def add_previous_query(
    q: Tensor, k: Tensor, v: Tensor, earlier: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values. `earlier` is the query before the first one, by default zeros.

    The kernel also copies queries and values out of a joint projection, at no further launch.
    """
    if earlier is None and _backends.take_heads(q, k, v) and not torch.compiler.is_compiling():
        return _add_neighbour(q, k, v, starts, -1)
    return q, k + _neighbours(q, starts, -1, earlier), v


def _neighbours(
    x: Tensor, starts: Tensor | None, direction: int, edge: Tensor | None = None
) -> Tensor:
    """For each token the next one's row, or the previous one's; zeros beyond its document."""
    parts = [torch.zeros_like(x[:, :, :1]) if edge is None else edge, x][::-direction]
    # Joined token by token, which is how the kernels read them.
    joined = torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)
    moved = joined[:, :, :-1] if direction < 0 else joined[:, :, 1:]
    if starts is None:
        return moved
    return moved.where((starts == starts.roll(-direction, 1))[:, None, :, None], 0)


@operator(lambda *given: tuple(token_major(x, x.dtype) for x in given[:3]))
def _add_neighbour(
    x: Tensor, y: Tensor, z: Tensor, starts: Tensor | None, direction: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`x`, `y + _neighbours(x)` and `z`."""
    return _backends.on(x.device).add_neighbour(x, y, z, starts, direction)


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.save_for_backward(inputs[3])
    ctx.direction = inputs[4]


def _backward(ctx: Any, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor | None, ...]:
    how = *ctx.saved_tensors, -ctx.direction
    y, x, z = (y, x + _neighbours(y, *how), z) if needs_plain(y) else _add_neighbour(y, x, z, *how)
    return x, y, z, None, None


_add_neighbour.register_autograd(_save, _backward)
