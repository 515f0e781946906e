"""The depthwise convolution that comes before attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.kernels.build import are_ordinary, triton_runs_on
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
        if earlier is None and _has_kernel(x, self.weight):
            return rebuildable(_Fused.apply, x, self.weight, self.before, _result_dtype(x))
        padded = rebuildable(_pad, x, earlier, self.before, len(self.weight) - 1 - self.before)
        return rebuildable(_convolve, padded, self.weight)


def _result_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    can_cast = x.dtype != torch.float64 and torch.amp.is_autocast_available(kind)
    return (
        torch.get_autocast_dtype(kind) if can_cast and torch.is_autocast_enabled(kind) else x.dtype
    )


def _pad(x: Tensor, earlier: Tensor | None, before: int, after: int) -> Tensor:
    """Also makes autocast's cast, or the convolution would save a copy that has no recipe."""
    x = x.to(_result_dtype(x))
    zeros = x.new_zeros(len(x), max(before, after), x.shape[2])
    known = zeros[:, :0] if earlier is None else earlier.to(x.dtype)
    return torch.cat([zeros[:, : before - known.shape[1]], known, x, zeros[:, :after]], 1)


def _convolve(padded: Tensor, weight: Tensor) -> Tensor:
    image = padded[:, :, None].permute(0, 3, 1, 2)
    out = F.conv2d(image, weight.T[:, None, :, None], groups=padded.shape[-1])
    return out.permute(0, 2, 3, 1)[:, :, 0]


def _has_kernel(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return x.dtype != torch.float64 and are_ordinary(x, weight) and triton_runs_on(x)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, before: int, dtype: torch.dtype) -> Tensor:
        from revformer.kernels.convolution import gpu as convolution_triton

        ctx.before, ctx.kernels = before, convolution_triton
        ctx.save_for_backward(x, weight)
        return convolution_triton.convolve(x, weight, before, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        after = len(weight) - 1 - ctx.before
        if torch.is_grad_enabled():  # create_graph: plain autograd gives the next derivative
            windows = F.pad(x, (0, 0, ctx.before, after)).unfold(1, len(weight), 1)
            grad_weight = (windows * grad[..., None]).sum((0, 1)).T
        else:
            grad_weight = ctx.kernels.weight_gradient(x, grad, len(weight), ctx.before)
        return _Fused.apply(grad, weight.flip(0), after, x.dtype), grad_weight, None, None
