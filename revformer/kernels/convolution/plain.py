"""The short convolution on PyTorch's own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.torch_private import constant_when_compiled


def result_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    can_cast = x.dtype != torch.float64 and _has_autocast(kind)
    return (
        torch.get_autocast_dtype(kind) if can_cast and torch.is_autocast_enabled(kind) else x.dtype
    )


@constant_when_compiled  # torch 2.10 cannot trace this
def _has_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind)


def pad(x: Tensor, earlier: Tensor | None, before: int, after: int) -> Tensor:
    """Also makes autocast's cast, or the convolution would save a copy that has no recipe."""
    x = x.to(result_dtype(x))
    zeros = x.new_zeros(x.shape[0], max(before, after), x.shape[2])
    known = zeros[:, :0] if earlier is None else earlier.to(x.dtype)
    return torch.cat([zeros[:, : before - known.shape[1]], known, x, zeros[:, :after]], 1)


def convolve(padded: Tensor, weight: Tensor) -> Tensor:
    image = padded[:, :, None].permute(0, 3, 1, 2)
    out = F.conv2d(image, weight.T[:, None, :, None], groups=padded.shape[-1])
    return out.permute(0, 2, 3, 1)[:, :, 0]
