"""FAVOR+ (Choromanski et al. 2021): attention as a product of positive random features.

    out_i = sum_j (phi(q_i) . phi(k_j)) v_j / sum_j phi(q_i) . phi(k_j)

With phi(x) = exp(W x - |x|^2 / 2) the weights are unbiased estimates of exp(q . k). To stay in
range, each key's features are split into a log-scale and a rest of at most 1, and sums are kept
relative to the largest log-scale *so far*. That factor cancels exactly and needs no later token.
"""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.attention.padding import as_mask, zero_padding
from revformer.kernels.build import are_ordinary
from revformer.kernels.dispatch import differentiable, triton_supports
from revformer.kernels.favor import cpu as favor_cpu
from revformer.kernels.favor import plain as favor_plain
from revformer.kernels.favor.spec import NO_KEY, RELU_FLOOR, RunningSums, Scan
from revformer.torch_private import never_compiled


def draw_features(
    n_features: int, head_dim: int, generator: torch.Generator | None = None
) -> Tensor:
    """[n_features, head_dim]: Gaussian rows, orthogonal within each block of `head_dim`."""
    shape = (2, -(-n_features // head_dim), head_dim, head_dim)
    directions, lengths = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    q, r = torch.linalg.qr(directions)
    # Without the signs of R's diagonal, Q is not uniformly distributed and the estimate is biased.
    rows = (q * r.diagonal(dim1=1, dim2=2).sign()[:, None]).mT
    return (rows * lengths.norm(dim=-1, keepdim=True)).flatten(0, 1)[:n_features].float()


def favor_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    features: Tensor,
    *,
    feature_map: str = "softmax",
    causal: bool = True,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Estimate softmax attention in linear time. `dropout` hides a key from all queries at once."""
    if causal:
        return favor_scan(q, k, v, features, feature_map, mask, dropout=dropout)[0]
    with torch.autocast(q.device.type, enabled=False):
        out = favor_plain.attend_to_all(q, k, _drop_keys(v, dropout), features, feature_map, mask)
    return zero_padding(out, mask, 2)


@never_compiled
def favor_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    features: Tensor,
    feature_map: str = "softmax",
    mask: Tensor | None = None,
    state: RunningSums | None = None,
    dropout: float = 0.0,
) -> tuple[Tensor, RunningSums]:
    """Causal attention that continues from `state`. Also returns the state after these tokens."""
    shape = (*v.shape[:2], len(features), v.shape[3] + 1)
    if state is None:
        zero = v.new_zeros((), dtype=torch.promote_types(v.dtype, torch.float32))
        state = RunningSums(zero.expand(shape), zero.new_full(shape[:2], NO_KEY))
    state = state._replace(log_scale=state.log_scale.detach())  # it cancels
    # The kernels index by these shapes.
    mask = as_mask(mask, torch.Size([len(v), v.shape[2]]))
    if (features.shape[1:], *(x.shape for x in state)) != (q.shape[3:], shape, shape[:2]):
        raise ValueError(f"features must be [n_features, {q.shape[3]}], and sums {list(shape)}.")
    v = _drop_keys(v, dropout)
    with torch.autocast(q.device.type, enabled=False):
        if kernel := _kernel_for(q, k, v, features):
            q, k, v = (zero_padding(x, mask, 2) for x in (q, k, v))
            out, *after = _Scan.apply(kernel, feature_map, q, k, v, *state, features, mask)
            state = RunningSums(*after)
        else:
            out, state = favor_plain.scan(Scan(q, k, v, features, feature_map, mask, state))
    return zero_padding(out, mask, 2), state


def naive_favor_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    features: Tensor,
    *,
    feature_map: str = "softmax",
    causal: bool = True,
    mask: Tensor | None = None,
) -> Tensor:
    def phi(x: Tensor) -> Tensor:
        x = x * x.shape[-1] ** -0.25
        projected = x @ features.to(x.dtype).T
        if feature_map == "relu":
            return projected.relu() + RELU_FLOOR
        return (projected - x.square().sum(-1, keepdim=True) / 2).exp()

    weights = phi(q) @ phi(k).mT
    if causal:
        weights = weights.tril()
    if mask is not None:
        weights = weights * mask[:, None, None]
    total = weights.sum(-1, keepdim=True)
    return zero_padding(weights / (total + (total == 0)) @ v, mask, 2)


def _drop_keys(v: Tensor, dropout: float) -> Tensor:
    return v * F.dropout(v.new_ones(*v.shape[:3], 1), dropout) if dropout else v


def _kernel_for(q: Tensor, k: Tensor, v: Tensor, features: Tensor) -> ModuleType | None:
    if features.requires_grad or not are_ordinary(q, features):
        return None
    if triton_supports(q, k, v):
        from revformer.kernels.favor import gpu as favor_triton

        return favor_triton
    return favor_cpu if favor_cpu.supports(q, k, v) else None


class _Scan(torch.autograd.Function):
    """Saves no features: the kernels make them again, a chunk at a time."""

    @staticmethod
    def forward(ctx: Any, kernel: ModuleType, feature_map: str, *tensors: Any) -> tuple:
        q, k, v, sums, log_scale, features, mask = tensors
        ctx.kernel, ctx.feature_map = kernel, feature_map
        scan = Scan(q, k, v, features, feature_map, mask, RunningSums(sums, log_scale))
        out, denominators, after = kernel.forward(scan)
        out = out.to(v.dtype)
        ctx.save_for_backward(*tensors, out, denominators)
        ctx.mark_non_differentiable(after.log_scale)
        return out, *after

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_sums: Tensor, _: Tensor) -> tuple:
        *inputs, log_scale, features, mask, out, denominators = ctx.saved_tensors
        q, k, v, sums = inputs = differentiable(inputs) if torch.is_grad_enabled() else inputs
        scan = Scan(q, k, v, features, ctx.feature_map, mask, RunningSums(sums, log_scale))
        with torch.autocast(q.device.type, enabled=False):
            if torch.is_grad_enabled():  # create_graph: plain autograd gives the next derivative
                out, after = favor_plain.scan(scan)
                outputs = out, after.sums
                grads = torch.autograd.grad(outputs, inputs, (grad, grad_sums), create_graph=True)
            else:
                grads = ctx.kernel.backward(scan, out, denominators, grad, grad_sums)
        return None, None, *grads, None, None, None
