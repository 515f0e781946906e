"""The depthwise convolution that comes before attention."""

import torch
from torch import Tensor, nn

from revformer.kernels.convolution import Fused, has_kernel
from revformer.kernels.convolution.plain import convolve, pad, result_dtype
from revformer.reversible.replay.recipes import rebuildable


class ShortConvolution(nn.Module):
    """Mixes each channel with its own values at the nearest positions."""

    def __init__(self, dim: int, taps: int, causal: bool) -> None:
        super().__init__()
        self.before = taps - 1 if causal else taps // 2
        self.weight = nn.Parameter(torch.empty(taps, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Near the identity: reversible models above all learn less from a random start."""
        bound = 0.3 * len(self.weight) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        with torch.no_grad():
            self.weight[self.before] += 1

    def forward(self, x: Tensor, earlier: Tensor | None = None) -> Tensor:
        """[batch, length, dim] -> the same. `earlier` holds the positions just before these."""
        if earlier is None and has_kernel(x, self.weight):
            return rebuildable(Fused.apply, x, self.weight, self.before, result_dtype(x))
        padded = rebuildable(pad, x, earlier, self.before, len(self.weight) - 1 - self.before)
        return rebuildable(convolve, padded, self.weight)
