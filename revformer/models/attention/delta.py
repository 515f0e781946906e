"""The kind `delta`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.attention.delta import delta_attention
from revformer.errors import ConfigError
from revformer.models.attention.base import SelfAttention, shared_options
from revformer.models.caches import Carry, LayerCache
from revformer.models.config import ModelConfig
from revformer.registry import register

# The gates are lowered by these amounts, and cut off at zero. So a head can learn to neither forget
# nor write at all, and then keeps what it holds over any number of tokens.
_LEAST_FORGETTING, _LEAST_RATE = 1e-3, 0.03


class DeltaAttention(SelfAttention):
    """The gated delta rule. It is always causal, and needs no positions."""

    is_linear = can_split = True

    def __init__(self, dim: int, heads: int = 8, *, rotary: bool = False, **options: Any) -> None:
        super().__init__(dim, heads, rotary=rotary, **options)
        if not self.causal:
            raise ConfigError("The delta rule is causal; use lsh, favor, local or full attention.")
        self.gates = nn.Linear(dim, 2 * heads, bias=False)
        self.gate_bias = nn.Parameter(torch.empty(2 * heads))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The heads start with memories from several hundred tokens long down to two."""
        self.gate_bias.zero_()[: self.heads] = torch.linspace(-6, 0, self.heads)

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        return self._follow(heads, None, mask, dropout)[0]

    def attend_slice(self, heads: list[Tensor], carry: Carry, dropout: float) -> Tensor:
        out, carry.after["state"] = self._follow(heads, carry.before.get("state"), None, dropout)
        return out

    def remember(self, heads: list[Tensor], lengths: Tensor, capacity: int) -> Any:
        mask = torch.arange(heads[0].shape[2], device=lengths.device) < lengths[:, None]
        return self._follow(heads, None, mask, 0.0)[1]

    def attend_next(self, heads: list[Tensor], cache: LayerCache) -> Tensor:
        out, cache.memory = self._follow(heads, cache.memory, None, 0.0)
        return out

    def _project(self, x: Tensor, positions: Tensor | int) -> list[Tensor]:
        """Queries, keys and values, the logarithm of the decay, and the rate."""
        wide = torch.promote_types(x.dtype, torch.float32)
        forget, write = (self.gates(x).to(wide) + self.gate_bias).mT.chunk(2, 1)
        log_decay = -(F.softplus(forget) - _LEAST_FORGETTING).relu()
        rate = (write.sigmoid() - _LEAST_RATE).relu()
        return [*map(F.silu, super()._project(x, positions)), log_decay, rate]

    def _follow(
        self, heads: list[Tensor], state: Tensor | None, mask: Tensor | None, dropout: float
    ) -> tuple[Tensor, Tensor]:
        out, state = delta_attention(*heads, state=state, mask=mask, dropout=dropout)
        return F.layer_norm(out.transpose(1, 2), (self.head_dim,)).transpose(1, 2), state


@register("attention", "delta")
def _build(config: ModelConfig, index: int) -> DeltaAttention:
    return DeltaAttention(**shared_options(config) | {"rotary": False})
