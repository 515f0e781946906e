"""What every implementation of FAVOR+ agrees on."""

from typing import NamedTuple

from torch import Tensor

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
    state: RunningSums
