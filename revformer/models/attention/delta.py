"""The kind `delta`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.attention.delta import delta_attention
from revformer.errors import ConfigError, require_at_least
from revformer.models.attention.base import SelfAttention, shared_options
from revformer.models.caches import Carry
from revformer.models.config import ModelConfig
from revformer.models.layers import initialise
from revformer.registry import register

# The gates are lowered by these amounts, and cut off at zero. So a head can learn to neither forget
# nor write at all, and then keeps what it holds over any number of tokens.
_LEAST_FORGETTING, _LEAST_RATE = 1e-3, 0.03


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
        q, k, *others = heads
        earlier = carry.before.get("query")
        first = torch.zeros_like(q[:, :, :1]) if earlier is None else earlier
        # Joined token by token, which is how the kernel reads them.
        queries = torch.cat([first.transpose(1, 2), q.transpose(1, 2)], 1).transpose(1, 2)
        if mask is None:
            carry.after["query"] = q[:, :, -1:].clone()
        else:  # each row's last real one
            carry.after["query"] = queries.take_along_dim(mask.sum(1)[:, None, None, None], 2)
        k, state = k + queries[:, :, :-1], carry.before.get("state")
        del queries
        out, carry.after["state"] = delta_attention(
            q, k, *others, state=state, mask=mask, dropout=dropout
        )
        return F.layer_norm(out.transpose(1, 2), (self.head_dim,)).transpose(1, 2)

    def _project(self, x: Tensor, positions: Tensor | int) -> list[Tensor]:
        """Queries, the keys' own parts and values, the logarithm of the decay, and the rate."""
        logits = self.gates(x).to(torch.promote_types(x.dtype, torch.float32)) + self.gate_bias
        if self.training and self.gate_noise:
            logits = logits + self.gate_noise * torch.randn_like(logits)
        forget, write = logits.mT.chunk(2, 1)
        log_decay = -(F.softplus(forget) - _LEAST_FORGETTING).relu()
        rate = (write.sigmoid() - _LEAST_RATE).relu()
        return [*super()._project(x, positions), log_decay, rate]


@register("attention", "delta")
def _build(config: ModelConfig, index: int) -> DeltaAttention:
    options = shared_options(config) | {"rotary": False}
    return DeltaAttention(gate_noise=config.gate_noise, **options)
