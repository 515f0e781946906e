"""The feed-forward kind `mlp`."""

import torch.nn.functional as F
from torch import Tensor, nn

from revformer.kernels.linear import linear
from revformer.kernels.swiglu import swiglu
from revformer.models.config import ModelConfig
from revformer.models.layers import trusted
from revformer.registry import register


@trusted
class FeedForward(nn.Module):
    position_wise = True

    def __init__(self, dim: int, hidden: int | None = None, activation: str = "gelu") -> None:
        super().__init__()
        gated = activation == "swiglu"
        # The gate has a third matrix, so two thirds of the width give the same size.
        hidden = hidden or (-(-dim // 3) * 8 if gated else 4 * dim)
        self.activation = activation
        self.width = hidden * (2 if gated else 1)
        self.up = nn.Linear(dim, self.width, bias=False)
        self.down = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = linear(self.up, x)
        if self.activation == "swiglu":
            return linear(self.down, swiglu(x))
        if self.activation == "relu2":
            x = x.relu()
            return linear(self.down, x * x)
        return linear(self.down, F.gelu(x))


@register("feed_forward", "mlp")
def _build(config: ModelConfig, index: int) -> FeedForward:
    return FeedForward(config.dim, config.ff_dim, config.activation)
