"""The feed-forward kind `mlp`."""

import torch.nn.functional as F
from torch import Tensor, nn

from revformer.models.config import ModelConfig
from revformer.models.layers import Linear
from revformer.registry import register


class FeedForward(nn.Module):
    position_wise = True

    def __init__(self, dim: int, hidden: int | None = None, activation: str = "gelu") -> None:
        super().__init__()
        gated = activation == "swiglu"
        # The gate has a third matrix, so two thirds of the width give the same size.
        hidden = hidden or (-(-dim // 3) * 8 if gated else 4 * dim)
        self.activation = activation
        self.width = hidden * (2 if gated else 1)
        self.up = Linear(dim, self.width, bias=False)
        self.down = Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.activation == "swiglu":
            gate, value = x.chunk(2, -1)
            return self.down(F.silu(gate) * value)
        if self.activation == "relu2":
            x = x.relu()
            return self.down(x * x)
        return self.down(F.gelu(x))


@register("feed_forward", "mlp")
def _build(config: ModelConfig, index: int) -> FeedForward:
    return FeedForward(config.dim, config.ff_dim, config.activation)
