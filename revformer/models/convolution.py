"""The depthwise convolution that comes before attention."""

import torch
from torch import Tensor, nn

from revformer.kernels.convolution import backends, short_convolution
from revformer.kernels.convolution.plain import convolve, pad
from revformer.kernels.layout import result_dtype
from revformer.models.layers import trusted
from revformer.reversible.replay.recipes import rebuildable


@trusted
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

    def forward(
        self, x: Tensor, earlier: Tensor | None = None, starts: Tensor | None = None
    ) -> Tensor:
        """[batch, length, dim] -> the same. `earlier` holds the positions just before these, and
        `starts` the place at which each token's document starts."""
        weight, fits = self.weight, earlier is None and x.shape[2:] == self.weight.shape[1:]
        if fits and backends.take(x, weight, starts=starts):
            return rebuildable(short_convolution, x, weight, self.before, result_dtype(x), starts)
        padded = rebuildable(pad, x, earlier, self.before, weight.shape[0] - 1 - self.before)
        return rebuildable(convolve, padded, weight, self.before, starts)
