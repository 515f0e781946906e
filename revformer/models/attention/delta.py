"""The kind `delta`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.attention.delta import delta_attention
from revformer.errors import ConfigError, require_at_least
from revformer.kernels.gates import gates
from revformer.kernels.linear import linears
from revformer.kernels.previous import add_previous_query
from revformer.models.attention.base import SelfAttention, shared_options
from revformer.models.caches import Carry
from revformer.models.config import ModelConfig
from revformer.models.documents import Packed
from revformer.models.layers import initialise
from revformer.registry import register

# A log-decay at which nothing is left in fp32, yet whose sums over a chunk stay accurate.
_FORGET_ALL = -104.0


class DeltaAttention(SelfAttention):
    """The gated delta rule. It is always causal, and needs no positions.

    A token's key is the query of the token before it, plus a projection of its own that starts
    small. So from the first step, a query finds what followed a like context earlier on.

    Args:
        gate_noise: The standard deviation of noise on the gates' logits, in training. A gate that
            must stay shut then learns to do so with a margin, which holds at greater lengths.
    """

    is_linear = can_split = True

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        rotary: bool = False,
        gate_noise: float = 2.0,
        **options: Any,
    ) -> None:
        super().__init__(dim, heads, rotary=rotary, **options)
        if not self.causal:
            raise ConfigError("The delta rule is causal; use lsh, favor, local or full attention.")
        require_at_least(0, gate_noise=gate_noise)
        self.gate_noise = gate_noise
        self.gates = nn.Linear(dim, 2 * heads, bias=False)
        self.gate_bias = nn.Parameter(torch.empty(2 * heads))
        self.reset_parameters()
        bound = 0.3 * dim**-0.5
        initialise(self.inputs[1], weight=partial(nn.init.uniform_, a=-bound, b=bound))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The heads start with memories from several hundred tokens long down to two."""
        self.gate_bias.zero_()[: self.heads] = torch.linspace(-6, 0, self.heads)

    def step(
        self, heads: list[Tensor], carry: Carry, mask: Tensor | None, dropout: float
    ) -> Tensor:
        q, k, v, *both_gates = heads
        earlier = carry.before.get("query")
        if mask is None:
            carry.after["query"] = q[:, :, -1:].clone()
        else:  # each row's last real one
            first = torch.zeros_like(q[:, :, :1]) if earlier is None else earlier
            last = mask.sum(1)[:, None, None, None]
            carry.after["query"] = torch.cat([first, q], 2).take_along_dim(last, 2)
        out, carry.after["state"] = delta_attention(
            *add_previous_query(q, k, v, earlier, None),
            *both_gates,
            state=carry.before.get("state"),
            mask=mask,
            dropout=dropout,
        )
        return _normalised(out)

    def attend_packed(self, heads: list[Tensor], packed: Packed, dropout: float) -> Tensor:
        q, k, v, log_decay, rate = heads
        log_decay = log_decay.mT.masked_fill(packed.positions[..., None] == 0, _FORGET_ALL).mT
        q, k, v = add_previous_query(q, k, v, None, packed.starts)
        return _normalised(delta_attention(q, k, v, log_decay, rate, dropout=dropout)[0])

    def _project(self, x: Tensor, positions: Tensor | Packed | int) -> list[Tensor]:
        """Queries, the keys' own parts and values, the logarithm of the decay, and the rate."""
        *projections, logits = linears([*self.inputs, self.gates], x)
        noise, wide = None, torch.promote_types(x.dtype, torch.float32)
        if self.training and self.gate_noise:
            noise = torch.randn(logits.shape, dtype=wide, device=x.device)
        return [
            *self._as_heads(projections, positions),
            *gates(logits, self.gate_bias, noise, self.gate_noise),
        ]


def _normalised(heads: Tensor) -> Tensor:
    """The kernel works in fp32 by itself. A GPU's autocast would add two copies."""
    with torch.autocast(heads.device.type, enabled=False):
        return F.layer_norm(heads.transpose(1, 2), heads.shape[3:]).transpose(1, 2)


@register("attention", "delta")
def _build(config: ModelConfig, index: int) -> DeltaAttention:
    options = shared_options(config) | {"rotary": False}
    return DeltaAttention(gate_noise=config.gate_noise, **options)
