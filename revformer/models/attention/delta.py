"""The kind `delta`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.attention.delta import delta_attention
from revformer.errors import ConfigError, require_at_least
from revformer.models.attention.base import SelfAttention, shared_options
from revformer.models.caches import Carry, LayerCache
from revformer.models.config import ModelConfig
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

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The heads start with memories from several hundred tokens long down to two."""
        self.gate_bias.zero_()[: self.heads] = torch.linspace(-6, 0, self.heads)
        bound = 0.3 * self.dim**-0.5
        nn.init.uniform_(self.inputs[1].get_parameter("weight"), -bound, bound)

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        return self._follow(heads, None, None, mask, dropout)[0]

    def attend_slice(self, heads: list[Tensor], carry: Carry, dropout: float) -> Tensor:
        earlier = carry.before.get("state"), carry.pass_tail("query", heads[0], 1, 2)
        out, carry.after["state"] = self._follow(heads, *earlier, None, dropout)
        return out

    def remember(self, heads: list[Tensor], lengths: Tensor, capacity: int) -> Any:
        """The state, and each row's latest query."""
        mask = torch.arange(heads[0].shape[2], device=lengths.device) < lengths[:, None]
        query = F.pad(heads[0], (0, 0, 1, 0)).take_along_dim(lengths[:, None, None, None], 2)
        return self._follow(heads, None, None, mask, 0.0)[1], query

    def attend_next(self, heads: list[Tensor], cache: LayerCache) -> Tensor:
        state, query = cache.memory
        out, state = self._follow(heads, state, query, None, 0.0)
        cache.memory = state, heads[0]
        return out

    def _project(self, x: Tensor, positions: Tensor | int) -> list[Tensor]:
        """Queries, the keys' own parts and values, the logarithm of the decay, and the rate."""
        logits = self.gates(x).to(torch.promote_types(x.dtype, torch.float32)) + self.gate_bias
        if self.training and self.gate_noise:
            logits = logits + self.gate_noise * torch.randn_like(logits)
        forget, write = logits.mT.chunk(2, 1)
        log_decay = -(F.softplus(forget) - _LEAST_FORGETTING).relu()
        rate = (write.sigmoid() - _LEAST_RATE).relu()
        return [*super()._project(x, positions), log_decay, rate]

    def _follow(
        self,
        heads: list[Tensor],
        state: Tensor | None,
        query: Tensor | None,
        mask: Tensor | None,
        dropout: float,
    ) -> tuple[Tensor, Tensor]:
        """`state` and `query` are those of the token before these, if there is one."""
        q, k, *others = heads
        first = torch.zeros_like(q[:, :, :1]) if query is None else query
        # Joined token by token, which is how the kernel reads them.
        k = k + torch.cat([first.transpose(1, 2), q.transpose(1, 2)], 1)[:, :-1].transpose(1, 2)
        out, state = delta_attention(q, k, *others, state=state, mask=mask, dropout=dropout)
        return F.layer_norm(out.transpose(1, 2), (self.head_dim,)).transpose(1, 2), state


@register("attention", "delta")
def _build(config: ModelConfig, index: int) -> DeltaAttention:
    options = shared_options(config) | {"rotary": False}
    return DeltaAttention(gate_noise=config.gate_noise, **options)
