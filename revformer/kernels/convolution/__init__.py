"""The short depthwise convolution along a sequence, with zeros beyond its ends:

out[:, t] = sum_k weight[k] * x[:, t + k - before]

With `starts`, the ends of each document count as ends.
"""

from typing import Any

import torch
from torch import Tensor

from revformer.kernels.convolution import plain
from revformer.kernels.dispatch import Backends
from revformer.kernels.layout import as_dtype
from revformer.kernels.operators import needs_plain, operator, plain_gradients

backends = Backends(__name__)


@operator(
    lambda x, weight, before, dtype, _: x.new_empty(x.shape, dtype=dtype),
    lambda x, weight, *_: 2 * x.numel() * weight.shape[0],
)
def short_convolution(
    x: Tensor, weight: Tensor, before: int, dtype: torch.dtype, starts: Tensor | None
) -> Tensor:
    """For inputs that the `backends` take: [batch, length, dim], and [taps, dim]."""
    return as_dtype(backends.on(x.device).forward(x, weight, before, dtype, starts), dtype)


@operator(
    lambda x, weight, *_: (x.new_empty(x.shape), weight.new_empty(weight.shape)),
    lambda x, weight, *_: 4 * x.numel() * weight.shape[0],
)
def _short_convolution_backward(
    x: Tensor, weight: Tensor, before: int, grad: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    grad_x, grad_weight = backends.on(x.device).backward(x, weight, before, grad, starts)
    return as_dtype(grad_x, x.dtype), as_dtype(grad_weight, weight.dtype)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], inputs[4])
    ctx.before = inputs[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, starts = ctx.saved_tensors
    if not needs_plain(grad):
        return *_short_convolution_backward(x, weight, ctx.before, grad, starts), None, None, None

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        padded = plain.pad(x.float(), None, ctx.before, len(weight) - 1 - ctx.before)
        return plain.convolve(padded, weight.float(), ctx.before, starts)

    return *plain_gradients(convolve, (x, weight), grad.float()), None, None, None


short_convolution.register_autograd(_save, _backward)
