"""The delta rule's two gates, from their logits: the logarithm of the decay, and the rate."""

from typing import Any

import torch
from torch import Tensor

from revformer.kernels.dispatch import Backends
from revformer.kernels.gates import plain
from revformer.kernels.operators import needs_plain, operator

_backends = Backends(__name__)


def gates(logits: Tensor, bias: Tensor, noise: Tensor | None, spread: float) -> list[Tensor]:
    """Of `logits + bias + spread * noise`, which is [batch, length, 2 * heads]. Each gate is
    [batch, heads, length]."""
    fits = _backends.take(logits, bias) and not torch.compiler.is_compiling()
    both = (_gates if fits else plain.gates)(logits, bias, noise, spread)
    return [gate.mT for gate in both]


@operator(lambda logits, *_: (_unfilled(logits), _unfilled(logits)))
def _gates(
    logits: Tensor, bias: Tensor, noise: Tensor | None, spread: float
) -> tuple[Tensor, Tensor]:
    both = _unfilled(logits), _unfilled(logits)
    _backends.on(logits.device).forward(logits, bias, noise, spread, *both)
    return both


def _unfilled(logits: Tensor) -> Tensor:
    return logits.new_empty((*logits.shape[:2], logits.shape[2] // 2), dtype=torch.float32)


@operator(lambda decay, *_: decay.new_empty((*decay.shape[:2], 2 * decay.shape[2])))
def _gates_backward(decay: Tensor, rate: Tensor, grad_decay: Tensor, grad_rate: Tensor) -> Tensor:
    return _backends.on(decay.device).backward(decay, rate, grad_decay, grad_rate)


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    backward: Any = plain.gradient if needs_plain(grads[0]) else _gates_backward
    grad = backward(*ctx.saved_tensors, *grads)
    return grad, grad.sum((0, 1)), None, None


# The outputs are saved, since the logits may be a view that would keep a joint projection alive.
_gates.register_autograd(lambda ctx, inputs, output: ctx.save_for_backward(*output), _backward)
