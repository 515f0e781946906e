"""The gated delta rule (Yang, Kautz and Hatamizadeh 2024): a memory of fixed size that can forget.

Each head has a matrix S that maps keys to values. With q and k at unit length, a token lets it
decay by a factor a, moves what it holds under k towards v at a rate b, and reads it:

    S <- a S        S <- S + b k (v - S'k)'        out = S'q
"""

import torch
from torch import Tensor

from revformer.attention.padding import as_mask
from revformer.errors import InputError, require_probability
from revformer.kernels.delta import delta_rule
from revformer.kernels.delta.spec import Rule
from revformer.kernels.layout import zero_padding


def delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    *,
    state: Tensor | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Causal attention that continues from `state`. Also returns the state after these tokens.

    Args:
        log_decay, rate: log(a) and b, as [batch, heads, length].
        state: [batch, heads, head_dim, head_dim]; zeros by default.
        dropout: The chance that a token writes nothing.
    """
    square = (*q.shape[:2], q.shape[3], v.shape[3])
    fits = q.shape == k.shape and q.shape[:3] == v.shape[:3] == log_decay.shape == rate.shape
    if not (fits and (state is None or state.shape == square)):  # the kernel indexes by these
        raise InputError(
            f"With queries of shape {list(q.shape)}, the keys must be alike, the gates "
            f"{list(q.shape[:3])} and the state {list(square)}."
        )
    if dropout:
        require_probability(dropout=dropout)
        rate = rate * (torch.rand_like(rate) >= dropout)
    tensors = [q, k, v, log_decay, rate]
    if (mask := as_mask(mask, (q.shape[0], q.shape[2]))) is not None:
        tensors = [zero_padding(x, mask, 2) for x in tensors]
    return delta_rule(Rule._make([*tensors, state]))
