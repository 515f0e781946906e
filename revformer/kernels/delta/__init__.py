"""The gated delta rule; attention/delta.py gives the equations."""

from typing import Any

import torch
from torch import Tensor

from revformer.kernels.delta import library, plain
from revformer.kernels.delta.spec import Rule
from revformer.kernels.dispatch import Backends
from revformer.kernels.layout import as_dtype, token_major
from revformer.kernels.operators import needs_plain, operator, plain_gradients

backends = Backends(__name__)


def delta_rule(inputs: Rule) -> tuple[Tensor, Tensor]:
    """The outputs, and the state after these tokens."""
    if backends.take_heads(*inputs[:3]) and backends.take(*(x for x in inputs if x is not None)):
        return _delta_rule(*inputs)
    return (library if library.takes(inputs) else plain).delta_rule(inputs)


def _flops(q: Tensor, *_: Any) -> int:
    """Each token reads the state by its key, writes to it, and reads it by its query."""
    return 6 * q.numel() * q.shape[3]


def _unfilled_state(q: Tensor) -> Tensor:
    return q.new_empty(*q.shape[:2], q.shape[3], q.shape[3], dtype=torch.float32)


@operator(lambda q, k, v, *_: (token_major(v, v.dtype), _unfilled_state(q)), _flops)
def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    out, state = backends.on(q.device).forward(Rule(q, k, v, log_decay, rate, state))
    return as_dtype(out, v.dtype), state


@operator(
    lambda _, __, q, k, v, log_decay, rate, state: [
        *(token_major(x, x.dtype) for x in (q, k, v)),
        *(x.new_empty(x.shape, dtype=torch.float32) for x in (log_decay, rate)),
        _unfilled_state(q),
    ],
    lambda grad, *_: 2 * _flops(grad),
)
def _delta_rule_backward(
    grad: Tensor, grad_state: Tensor,
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    grads = backends.on(q.device).backward(Rule(q, k, v, log_decay, rate, state), grad, grad_state)
    return [*map(as_dtype, grads, (q.dtype, k.dtype, v.dtype)), *grads[3:]]


def _backward(ctx: Any, grad: Tensor, grad_state: Tensor) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    if needs_plain(grad):
        grads = plain_gradients(lambda *x: plain.delta_rule(Rule(*x)), inputs, (grad, grad_state))
    else:
        grads = _delta_rule_backward(grad, grad_state, *inputs)
    return *grads[:5], None if inputs[5] is None else grads[5]


_delta_rule.register_autograd(lambda ctx, inputs, output: ctx.save_for_backward(*inputs), _backward)
