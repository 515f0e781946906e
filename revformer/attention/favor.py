"""FAVOR+ (Choromanski et al. 2021): attention as a product of positive random features.

    out_i = sum_j (phi(q_i) . phi(k_j)) v_j / sum_j phi(q_i) . phi(k_j)

With phi(x) = exp(W x - |x|^2 / 2) the weights are unbiased estimates of exp(q . k). To stay in
range, each key's features are split into a log-scale and a rest of at most 1, and sums are kept
relative to the largest log-scale *so far*. That factor cancels exactly and needs no later token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.attention.padding import as_mask
from revformer.errors import InputError
from revformer.kernels.favor import causal_scan
from revformer.kernels.favor import plain as favor_plain
from revformer.kernels.favor.spec import RunningSums, Scan, sums_shape
from revformer.kernels.layout import zero_padding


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


def favor_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    features: Tensor,
    feature_map: str = "softmax",
    mask: Tensor | None = None,
    state: RunningSums | None = None,
    dropout: float = 0.0,
    starts: Tensor | None = None,
) -> tuple[Tensor, RunningSums]:
    """Causal attention that continues from `state`. Also returns the state after these tokens."""
    # The kernels index by these shapes.
    shape, mask = sums_shape(v, features), as_mask(mask, (v.shape[0], v.shape[2]))
    fits = state is None or [x.shape for x in state] == [shape, shape[:2]]
    if not fits or features.shape[1:] != q.shape[3:]:
        raise InputError(f"features must be [n_features, {q.shape[3]}], and sums {list(shape)}.")
    if state is not None:
        state = state._replace(log_scale=state.log_scale.detach())  # it cancels
    v = _drop_keys(v, dropout)
    out, state = causal_scan(Scan(q, k, v, features, feature_map, mask, state, starts))
    return zero_padding(out, mask, 2), state


def _drop_keys(v: Tensor, dropout: float) -> Tensor:
    return v * F.dropout(v.new_ones(*v.shape[:3], 1), dropout) if dropout else v
