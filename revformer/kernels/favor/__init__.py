"""The causal scan of FAVOR+; attention/favor.py gives the equations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.kernels.dispatch import Backends
from revformer.kernels.favor import plain
from revformer.kernels.favor.spec import RunningSums, Scan, sums_shape
from revformer.kernels.layout import as_dtype, token_major, zero_padding
from revformer.kernels.operators import needs_plain, operator, plain_gradients

backends = Backends(__name__)


def causal_scan(inputs: Scan) -> tuple[Tensor, RunningSums]:
    """The outputs, and the state after these tokens."""
    q, k, v, features, feature_map, mask, state, starts = inputs
    fits = backends.take_heads(q, k, v, starts=starts) and backends.take(q, features)
    if features.requires_grad or not fits:
        with torch.autocast(q.device.type, enabled=False):
            return plain.scan(inputs)
    if mask is not None:
        q, k, v = (zero_padding(x, mask, 2) for x in (q, k, v))
    before = state or (None, None)
    out, _, sums, log_scale = _favor_scan(q, k, v, *before, features, mask, starts, feature_map)
    return out, RunningSums(sums, log_scale)


def _as_scan(
    q: Tensor, k: Tensor, v: Tensor, sums: Tensor | None, log_scale: Any, *rest: Any
) -> Scan:
    """From the operator's arguments."""
    features, mask, starts, feature_map = rest
    state = None if sums is None else RunningSums(sums, log_scale)
    return Scan(q, k, v, features, feature_map, mask, state, starts)


def _flops(*arguments: Any) -> int:
    """The features of queries and keys, adding to the sums, reading them, and the weights among
    the tokens of a chunk, which has 32 on most hardware."""
    q, (features, dim) = arguments[0], _as_scan(*arguments).features.shape
    return q.shape[:3].numel() * (8 * features * dim + 2 * min(32, q.shape[2]) * (features + dim))


def _unfilled(*arguments: Any) -> tuple[Tensor, ...]:
    v, features = _as_scan(*arguments)[2:4]
    shapes = v.shape[:3], sums_shape(v, features), v.shape[:2]
    return token_major(v, v.dtype), *(v.new_empty(s, dtype=torch.float32) for s in shapes)


@operator(_unfilled, _flops)
def _favor_scan(
    q: Tensor, k: Tensor, v: Tensor, sums: Tensor | None, log_scale: Tensor | None,
    features: Tensor, mask: Tensor | None, starts: Tensor | None, feature_map: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The outputs, their denominators and the new state. Features are made again, not saved."""
    scan = _as_scan(q, k, v, sums, log_scale, features, mask, starts, feature_map)
    out, denominators, after = backends.on(q.device).forward(scan)
    return as_dtype(out, v.dtype), denominators, after.sums, after.log_scale


@operator(
    lambda *given: [*(token_major(x, x.dtype) for x in given[4:7]), _unfilled(*given[4:])[2]],
    lambda *given: _flops(*given[4:]) * 2,
)
def _favor_scan_backward(
    out: Tensor, denominators: Tensor, grad: Tensor, grad_sums: Tensor | None,
    q: Tensor, k: Tensor, v: Tensor, sums: Tensor | None, log_scale: Tensor | None,
    features: Tensor, mask: Tensor | None, starts: Tensor | None, feature_map: str,
) -> list[Tensor]:  # fmt: skip
    scan = _as_scan(q, k, v, sums, log_scale, features, mask, starts, feature_map)
    backend = backends.on(q.device)
    if v.dtype == torch.float32:
        grads = backend.backward(scan, (out, denominators), grad, grad_sums)
    else:
        grads = _centred_gradients(backend, scan, grad, grad_sums)
    return [*map(as_dtype, grads, (q.dtype, k.dtype, v.dtype, torch.float32))]


def _centred_gradients(
    backend: Any, scan: Scan, grad: Tensor, grad_sums: Tensor | None
) -> list[Tensor]:
    """The gradients of queries and keys are made of differences between values and outputs. In 16
    bits, a mean that all values share would drown those. Taking it out changes no gradient."""
    v, mask, state = scan.v, scan.mask, scan.state
    mean = v.mean(2, keepdim=True)
    if mask is not None:
        mean = (mean * (v.shape[2] / mask.sum(1).clamp(min=1))[:, None, None, None]).to(v.dtype)
    scan = scan._replace(v=zero_padding(v - mean, mask, 2))

    def to_denominator(grad_sums: Tensor) -> Tensor:  # which is the last column of the sums
        return F.pad((grad_sums[..., :-1] * mean).sum(3, keepdim=True), (v.shape[3], 0))

    if state is not None:
        sums = state.sums - state.sums[..., -1:] * F.pad(mean, (0, 1))
        scan = scan._replace(state=state._replace(sums=sums))
    if grad_sums is not None:
        grad_sums = grad_sums + to_denominator(grad_sums)
    *grads, to_state = backend.backward(scan, None, grad, grad_sums)
    return [*grads, to_state if state is None else to_state - to_denominator(to_state)]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    ctx.feature_map = inputs[-1]
    ctx.save_for_backward(*output[:2], *inputs[:-1])
    ctx.mark_non_differentiable(output[1], output[3])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: None, grad_sums: Tensor | None, __: None) -> tuple:
    out, denominators, *inputs = ctx.saved_tensors
    grad = torch.zeros_like(out) if grad is None else grad
    given = (grad,) if grad_sums is None else (grad, grad_sums)

    def scan(*differentiated: Any) -> tuple[Tensor, ...]:
        out, after = plain.scan(_as_scan(*differentiated, *inputs[4:], ctx.feature_map))
        return (out, after.sums)[: len(given)]

    if any(map(needs_plain, given)):
        grads = plain_gradients(scan, inputs[:4], given)
    else:
        grads = _favor_scan_backward(out, denominators, grad, grad_sums, *inputs, ctx.feature_map)
    return *grads[:3], None if inputs[3] is None else grads[3], *[None] * 5


_favor_scan.register_autograd(_save, _backward)
