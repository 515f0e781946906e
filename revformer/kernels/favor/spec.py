"""What every implementation of FAVOR+ agrees on."""

from typing import NamedTuple

import torch
from torch import Tensor

from revformer.kernels.layout import zero_padding

FEATURE_MAPS = ("softmax", "relu")
RELU_FLOOR = 1e-3
NO_KEY = -1e30  # the log-scale of padding; its values are zero, so it adds nothing


class RunningSums(NamedTuple):
    """The sums of `phi(k) [v, 1]` over all keys so far, divided by `exp(log_scale)`."""

    sums: Tensor  # [batch, heads, features, head_dim + 1], in fp32 or wider
    log_scale: Tensor  # [batch, heads]


class Scan(NamedTuple):
    """The inputs of a causal scan."""

    q: Tensor
    k: Tensor
    v: Tensor
    features: Tensor
    feature_map: str
    mask: Tensor | None
    state: RunningSums | None  # None before the first token
    starts: Tensor | None = None  # of the documents, at each of which the sums begin afresh

    def state_or_zeros(self) -> RunningSums:
        if self.state is not None:
            return self.state
        zero = self.v.new_zeros((), dtype=torch.promote_types(self.v.dtype, torch.float32))
        shape = sums_shape(self.v, self.features)
        return RunningSums(zero.expand(shape), zero.new_full(shape[:2], NO_KEY))


def sums_shape(v: Tensor, features: Tensor) -> tuple[int, ...]:
    return *v.shape[:2], features.shape[0], v.shape[3] + 1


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
