"""The causal FAVOR+ scan through the compiled kernel in favor.cpp."""

from typing import Any

import torch
from torch import Tensor

from revformer.attention.cpu_kernel import CpuKernel
from revformer.attention.favor_spec import NO_KEY, RELU_FLOOR, RunningSums
from revformer.attention.kernel_support import token_major

_kernel = CpuKernel(
    "favor.cpp",
    integers="n_features is_relu",
    floats="relu_floor no_key",
    arrays="features mask sums log_scale grad_sums denominators",
    rows="q k v out grad grad_q grad_k grad_v",
)
supports = _kernel.supports


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    features: Tensor,
    feature_map: str,
    mask: Tensor | None,
    state: RunningSums,
) -> tuple[Tensor, Tensor, RunningSums]:
    out, denominators = token_major(v), v.new_empty(v.shape[:3], dtype=torch.float32)
    state = RunningSums(*map(_own_copy, state))
    settings = _settings(features, feature_map, mask, state)
    _kernel(q=q, k=k, v=v, out=out, denominators=denominators, **settings)
    return out, denominators, state


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    features: Tensor,
    feature_map: str,
    mask: Tensor | None,
    state: RunningSums,
    out: Tensor,
    denominators: Tensor,
    grad: Tensor,
    grad_sums: Tensor,
) -> list[Tensor]:
    grads = {f"grad_{name}": token_major(q) for name in "qkv"} | {"grad_sums": _own_copy(grad_sums)}
    settings = _settings(features, feature_map, mask, state)
    _kernel(q=q, k=k, v=v, out=out, denominators=denominators, grad=grad, **grads, **settings)
    return list(grads.values())


def _settings(
    features: Tensor, feature_map: str, mask: Tensor | None, state: RunningSums
) -> dict[str, Any]:
    return {
        "n_features": len(features),
        "is_relu": feature_map == "relu",
        "relu_floor": RELU_FLOOR,
        "no_key": NO_KEY,
        "features": features.float(),
        "mask": mask,
        "sums": state.sums.float(),
        "log_scale": state.log_scale.float(),
    }


def _own_copy(x: Tensor) -> Tensor:
    return x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
