"""What every implementation of the gated delta rule agrees on."""

from typing import NamedTuple

import torch
from torch import Tensor

NORM_FLOOR = 1e-6  # under the square root of a length


class Rule(NamedTuple):
    """The inputs. Gates and state are in fp32, or wider."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor  # [batch, heads, length], at most 0
    rate: Tensor  # the same shape, from 0 to 1
    state: Tensor | None  # [batch, heads, key's dim, value's dim]; None for zeros


def unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + NORM_FLOOR).rsqrt()


def naive_delta_rule(inputs: Rule) -> tuple[Tensor, Tensor]:
    q, k, v, log_decay, rate, state = inputs
    state = v.new_zeros(*v.shape[:2], k.shape[3], v.shape[3]) if state is None else state
    outputs = []
    for t in range(q.shape[2]):
        query, key, value = unit(q[:, :, t, None]), unit(k[:, :, t, None]), v[:, :, t, None]
        state = state * log_decay[:, :, t, None, None].exp()
        state = state + rate[:, :, t, None, None] * key.mT @ (value - key @ state)
        outputs.append(query @ state)
    return torch.cat(outputs, 2), state
