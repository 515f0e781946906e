"""`silu(gate) * value`, where the two are the halves of the last dimension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.kernels.dispatch import Backends
from revformer.kernels.layout import as_dtype
from revformer.kernels.operators import needs_plain, operator, plain_gradients

_backends = Backends(__name__)


def swiglu(x: Tensor) -> Tensor:
    # A compiler fuses the plain form by itself.
    return _swiglu(x) if _backends.take(x) and not torch.compiler.is_compiling() else plain(x)


def plain(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


@operator(lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // 2))
def _swiglu(x: Tensor) -> Tensor:
    return as_dtype(_backends.on(x.device).forward(x), x.dtype)


@operator(lambda x, grad: x.new_empty(x.shape))
def _swiglu_backward(x: Tensor, grad: Tensor) -> Tensor:
    return as_dtype(_backends.on(x.device).backward(x, grad), x.dtype)


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    if needs_plain(grad):
        return plain_gradients(plain, ctx.saved_tensors, grad)[0]
    return _swiglu_backward(*ctx.saved_tensors, grad)


_swiglu.register_autograd(lambda ctx, inputs, output: ctx.save_for_backward(*inputs), _backward)


def swiglu_apart(gate: Tensor, value: Tensor) -> Tensor:
    """The same for two tensors, as pretrained models have them. Only the CPU has a kernel."""
    is_alike = (gate.shape, gate.dtype) == (value.shape, value.dtype)
    has_kernel = _backends.take(gate, value) and hasattr(_backends.on(gate.device), "apart")
    if is_alike and has_kernel and not torch.compiler.is_compiling():
        return _swiglu_apart(gate, value)
    return F.silu(gate) * value


@operator(lambda gate, value: gate.new_empty(gate.shape))
def _swiglu_apart(gate: Tensor, value: Tensor) -> Tensor:
    return as_dtype(_backends.on(gate.device).apart(gate, value, None)[0], gate.dtype)


@operator(lambda gate, *_: [gate.new_empty(gate.shape) for _ in range(2)])
def _swiglu_apart_backward(gate: Tensor, value: Tensor, grad: Tensor) -> list[Tensor]:
    return [as_dtype(x, gate.dtype) for x in _backends.on(gate.device).apart(gate, value, grad)]


def _backward_apart(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    gate, value = ctx.saved_tensors
    if needs_plain(grad):
        return (*plain_gradients(lambda gate, value: F.silu(gate) * value, (gate, value), grad),)
    return (*_swiglu_apart_backward(gate, value, grad),)


_swiglu_apart.register_autograd(
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs), _backward_apart
)
