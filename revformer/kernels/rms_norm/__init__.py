"""`x / sqrt(mean(x²) + eps) * scale`, along the last dimension. Only `x` is saved."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from revformer.kernels.dispatch import Backends
from revformer.kernels.layout import as_dtype
from revformer.kernels.operators import needs_plain, operator, plain_gradients

_backends = Backends(__name__)


def rms_norm(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    """In the dtype of `x`, though it is computed in at least fp32."""
    is_taken = _backends.take(x, scale) and not torch.compiler.is_compiling()
    return _rms_norm(x, scale, eps) if is_taken else plain(x, scale, eps)


def plain(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    return (_normalised(x, eps) * scale).to(x.dtype)


def _normalised(x: Tensor, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()


@operator(lambda x, *_: x.new_empty(x.shape))
def _rms_norm(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    return as_dtype(_backends.on(x.device).run(x, scale, eps, None), x.dtype)


@operator(lambda x, *_: x.new_empty(x.shape))
def _rms_norm_backward(x: Tensor, scale: Tensor, eps: float, grad: Tensor) -> Tensor:
    return as_dtype(_backends.on(x.device).run(x, scale, eps, grad), x.dtype)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.eps = inputs[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, scale = ctx.saved_tensors
    if needs_plain(grad):
        return *plain_gradients(partial(plain, eps=ctx.eps), (x, scale), grad), None
    for_scale = None
    if ctx.needs_input_grad[1]:
        for_scale = (_normalised(x, ctx.eps) * grad).reshape(-1, len(scale)).sum(0)
    return _rms_norm_backward(x, scale, ctx.eps, grad), for_scale, None


_rms_norm.register_autograd(_save, _backward)
