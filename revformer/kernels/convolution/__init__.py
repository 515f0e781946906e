"""The short depthwise convolution along a sequence."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.kernels.dispatch import are_ordinary, triton_runs_on


def has_kernel(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return x.dtype != torch.float64 and are_ordinary(x, weight) and triton_runs_on(x)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, before: int, dtype: torch.dtype) -> Tensor:
        from revformer.kernels.convolution import gpu

        ctx.before, ctx.kernels = before, gpu
        ctx.save_for_backward(x, weight)
        return gpu.convolve(x, weight, before, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        after = len(weight) - 1 - ctx.before
        if torch.is_grad_enabled():  # create_graph: plain autograd gives the next derivative
            windows = F.pad(x, (0, 0, ctx.before, after)).unfold(1, len(weight), 1)
            grad_weight = (windows * grad[..., None]).sum((0, 1)).T
        else:
            grad_weight = ctx.kernels.weight_gradient(x, grad, len(weight), ctx.before)
        return Fused.apply(grad, weight.flip(0), after, x.dtype), grad_weight, None, None
