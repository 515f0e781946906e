"""The causal FAVOR+ scan through the compiled kernel in cpu.cpp."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from revformer.kernels.cpu_attention import CpuKernel
from revformer.kernels.favor.spec import NO_KEY, RELU_FLOOR, RunningSums, Scan
from revformer.kernels.layout import token_major

_kernel = CpuKernel(
    Path(__file__).with_name("cpu.cpp"),
    integers="n_features is_relu",
    floats="relu_floor no_key",
    arrays="features mask sums log_scale grad_sums denominators",
    rows="q k v out grad grad_q grad_k grad_v",
)
supports = _kernel.supports


def forward(inputs: Scan) -> tuple[Tensor, Tensor, RunningSums]:
    out = token_major(inputs.v)
    denominators, state = out.new_empty(out.shape[:3]), RunningSums(*map(_own_copy, inputs.state))
    _kernel(out=out, denominators=denominators, **_fields(inputs._replace(state=state)))
    return out, denominators, state


def backward(
    inputs: Scan, out: Tensor, denominators: Tensor, grad: Tensor, grad_sums: Tensor
) -> list[Tensor]:
    grads = {f"grad_{name}": token_major(out) for name in "qkv"}
    grads["grad_sums"] = _own_copy(grad_sums)
    _kernel(out=out, denominators=denominators, grad=grad, **grads, **_fields(inputs))
    return list(grads.values())


def _fields(inputs: Scan) -> dict[str, Any]:
    return {name: getattr(inputs, name) for name in ("q", "k", "v", "mask")} | {
        "n_features": len(inputs.features),
        "is_relu": inputs.feature_map == "relu",
        "relu_floor": RELU_FLOOR,
        "no_key": NO_KEY,
        "features": inputs.features.float(),
        "sums": inputs.state.sums.float(),
        "log_scale": inputs.state.log_scale.float(),
    }


def _own_copy(x: Tensor) -> Tensor:
    return x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
