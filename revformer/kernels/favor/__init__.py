"""The causal scan of FAVOR+; attention/favor.py gives the equations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.kernels.dispatch import Backends
from revformer.kernels.favor import plain
from revformer.kernels.favor.spec import RunningSums, Scan
from revformer.kernels.layout import as_dtype, token_major, zero_padding
from revformer.kernels.operators import needs_plain, operator, plain_gradients

backends = Backends(__name__)


def causal_scan(inputs: Scan) -> tuple[Tensor, RunningSums]:
    """The outputs, and the state after these tokens."""
    q, k, v, features, feature_map, mask, state = inputs
    if features.requires_grad or not (backends.take_heads(q, k, v) and backends.take(q, features)):
        with torch.autocast(q.device.type, enabled=False):
            return plain.scan(inputs)
    if mask is not None:
        q, k, v = (zero_padding(x, mask, 2) for x in (q, k, v))
    out, _, sums, log_scale = _favor_scan(q, k, v, *state, features, mask, feature_map)
    return out, RunningSums(sums, log_scale)


def _flops(q: Tensor, k: Tensor, v: Tensor, sums: Tensor, *_: Any) -> int:
    """The features of queries and keys, adding to the sums, reading them, and the weights among
    the tokens of a chunk, which has 32 on most hardware."""
    features, dim, chunk = sums.shape[2], q.shape[3], min(32, q.shape[2])
    return q.shape[:3].numel() * (8 * features * dim + 2 * chunk * (features + dim))


def _unfilled(q: Tensor, k: Tensor, v: Tensor, sums: Tensor, *_: Any) -> tuple[Tensor, ...]:
    shapes = v.shape[:3], sums.shape, sums.shape[:2]
    return token_major(v, v.dtype), *(v.new_empty(s, dtype=torch.float32) for s in shapes)


@operator(_unfilled, _flops)
def _favor_scan(
    q: Tensor, k: Tensor, v: Tensor, sums: Tensor, log_scale: Tensor,
    features: Tensor, mask: Tensor | None, feature_map: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The outputs, their denominators and the new state. Features are made again, not saved."""
    scan = Scan(q, k, v, features, feature_map, mask, RunningSums(sums, log_scale))
    out, denominators, after = backends.on(q.device).forward(scan)
    return as_dtype(out, v.dtype), denominators, after.sums, after.log_scale


@operator(
    lambda *given: [
        *(token_major(x, x.dtype) for x in given[4:7]),
        given[7].new_empty(given[7].shape, dtype=torch.float32),
    ],
    lambda *given: _flops(*given[4:]) * 2,
)
def _favor_scan_backward(
    out: Tensor, denominators: Tensor, grad: Tensor, grad_sums: Tensor,
    q: Tensor, k: Tensor, v: Tensor, sums: Tensor, log_scale: Tensor,
    features: Tensor, mask: Tensor | None, feature_map: str,
) -> list[Tensor]:  # fmt: skip
    scan = Scan(q, k, v, features, feature_map, mask, RunningSums(sums, log_scale))
    backend = backends.on(q.device)
    if v.dtype == torch.float32:
        grads = backend.backward(scan, out, denominators, grad, grad_sums)
    else:
        grads = _centred_gradients(backend, scan, grad, grad_sums)
    return [*map(as_dtype, grads, (q.dtype, k.dtype, v.dtype, torch.float32))]


def _centred_gradients(backend: Any, scan: Scan, grad: Tensor, grad_sums: Tensor) -> list[Tensor]:
    """The gradients of queries and keys are made of differences between values and outputs. In 16
    bits, a mean that all values share would drown those. Taking it out changes no gradient."""
    v, mask, (sums, log_scale) = scan.v, scan.mask, scan.state
    count = v.shape[2] if mask is None else mask.sum(1).clamp(min=1)[:, None, None, None]
    mean = (v.sum(2, keepdim=True, dtype=torch.float32) / count).to(v.dtype)
    shift = F.pad(mean.float(), (0, 1))  # the last column of the sums is their denominator

    def to_denominator(grad_sums: Tensor) -> Tensor:
        return F.pad((grad_sums * shift).sum(3, keepdim=True), (v.shape[3], 0))

    state = RunningSums(sums - sums[..., -1:] * shift, log_scale)
    scan = scan._replace(v=zero_padding(v - mean, mask, 2), state=state)
    out, denominators, _ = backend.forward(scan)
    grad_sums = grad_sums + to_denominator(grad_sums)
    *grads, grad_sums = backend.backward(scan, out, denominators, grad, grad_sums)
    return [*grads, grad_sums - to_denominator(grad_sums)]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    ctx.feature_map = inputs[-1]
    ctx.save_for_backward(*output[:2], *inputs[:-1])
    ctx.mark_non_differentiable(output[1], output[3])


def _backward(ctx: Any, grad: Tensor, _: Tensor, grad_sums: Tensor, __: Tensor) -> tuple:
    out, denominators, *inputs = ctx.saved_tensors

    def scan(q: Tensor, k: Tensor, v: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        log_scale, features, mask = inputs[4:]
        state = RunningSums(sums, log_scale)
        out, after = plain.scan(Scan(q, k, v, features, ctx.feature_map, mask, state))
        return out, after.sums

    if needs_plain(grad):
        grads = plain_gradients(scan, inputs[:4], (grad, grad_sums))
    else:
        grads = _favor_scan_backward(out, denominators, grad, grad_sums, *inputs, ctx.feature_map)
    return *grads, None, None, None, None


_favor_scan.register_autograd(_save, _backward)
