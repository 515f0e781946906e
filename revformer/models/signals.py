"""The input layer for measurements."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.errors import InputError
from revformer.models.config import ModelConfig


class SignalEmbedding(nn.Module):
    """[batch, time, channels] -> [batch, ceil(time / stride), dim], by one linear layer.

    It reads `input_window` steps around every `input_stride`-th, each channel standardised. In
    training they get Gaussian noise of `input_noise` standard deviations.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.channels
        self.channels, self.stride = config.channels, config.input_stride
        self.window, self.noise = config.input_window, config.input_noise
        self._ahead = 0 if config.causal else (self.window - self.stride) // 2
        for name, values in zip(
            ["centre", "spread"], config.scaling or [[0.0], [1.0]], strict=True
        ):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64), persistent=False)
        self.linear = nn.Linear(self.window * self.channels, config.dim)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if x.dim() != 3 or x.shape[2] != self.channels:
            raise InputError(
                f"The input has shape {tuple(x.shape)}; pass [batch, time, {self.channels}]."
            )
        # In double precision, since a channel's mean may dwarf its spread.
        x = ((x.double() - self.centre) / self.spread).to(self.linear.weight.dtype)
        if self.training and self.noise:
            x = x + self.noise * torch.randn_like(x)
        if mask is not None:
            x = x.masked_fill(~mask[..., None], 0)
        x = F.pad(x, (0, 0, self.window - self.stride - self._ahead, self._ahead + self.stride - 1))
        weight = self.linear.weight.view(-1, self.channels, self.window)
        return F.conv1d(x.mT, weight, self.linear.bias, self.stride).mT
