"""The delta rule's two gates, from their logits: the logarithm of the decay, and the rate."""

from typing import Any

import torch
from torch import Tensor

from revformer.kernels.dispatch import Backends
from revformer.kernels.gates import plain
from revformer.kernels.operators import needs_plain, operator, plain_gradients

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
    _backends.on(logits.device).run(logits, bias, noise, spread, *both, None)
    return both


def _unfilled(logits: Tensor) -> Tensor:
    return logits.new_empty((*logits.shape[:2], logits.shape[2] // 2), dtype=torch.float32)


@operator(lambda logits, *_: logits.new_empty(logits.shape, dtype=torch.float32))
def _gates_backward(
    logits: Tensor,
    bias: Tensor,
    noise: Tensor | None,
    spread: float,
    grad_decay: Tensor,
    grad_rate: Tensor,
) -> Tensor:
    grad = logits.new_empty(logits.shape, dtype=torch.float32)
    given = grad_decay.contiguous(), grad_rate.contiguous()
    _backends.on(logits.device).run(logits, bias, noise, spread, *given, grad)
    return grad


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.spread = inputs[3]


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    logits, bias, noise = ctx.saved_tensors
    if needs_plain(grads[0]):
        both = plain_gradients(
            lambda x, b: plain.gates(x, b, noise, ctx.spread), (logits, bias), grads
        )
        return *both, None, None
    grad = _gates_backward(logits, bias, noise, ctx.spread, *grads)
    return grad, grad.sum((0, 1)), None, None


_gates.register_autograd(_save, _backward)
