"""The short convolution on PyTorch's own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.kernels.layout import result_dtype


def pad(x: Tensor, earlier: Tensor | None, before: int, after: int) -> Tensor:
    """Also makes autocast's cast, or the convolution would save a copy that has no recipe."""
    x = x.to(result_dtype(x))
    zeros = x.new_zeros(x.shape[0], max(before, after), x.shape[2])
    known = zeros[:, :0] if earlier is None else earlier.to(x.dtype)
    return torch.cat([zeros[:, : before - known.shape[1]], known, x, zeros[:, :after]], 1)


def convolve(padded: Tensor, weight: Tensor, before: int, starts: Tensor | None) -> Tensor:
    if starts is not None:
        taps = len(weight)
        theirs = F.pad(starts, (before, taps - 1 - before)).unfold(1, taps, 1)
        windows = padded.unfold(1, taps, 1).where((theirs == starts[..., None])[:, :, None], 0)
        return (windows * weight.T).sum(-1).to(padded.dtype)
    image = padded[:, :, None].permute(0, 3, 1, 2)
    out = F.conv2d(image, weight.T[:, None, :, None], groups=padded.shape[-1])
    return out.permute(0, 2, 3, 1)[:, :, 0]
