"""What the compiled attention kernels ask of their inputs, and how they lay out their outputs."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from revformer.kernels.build import are_ordinary, triton_runs_on

_DTYPES = torch.float32, torch.bfloat16, torch.float16


def are_alike(*heads: Tensor) -> bool:
    is_uniform = len({x.shape for x in heads}) == 1 and heads[0].numel() > 0
    return is_uniform and are_ordinary(*heads) and all(x.dtype in _DTYPES for x in heads)


def triton_supports(*heads: Tensor) -> bool:
    first = heads[0]
    if not (triton_runs_on(first) and are_alike(*heads) and len({x.dtype for x in heads}) == 1):
        return False
    return first.shape[-1] <= _largest_head(first.device)


@cache
def _largest_head(device: torch.device) -> int:
    """What fits a thread block's shared memory."""
    if device.type != "cuda":
        return 128
    return (
        128
        if torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor >= 160 << 10
        else 64
    )


def token_major(like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """An unfilled [batch, heads, length, dim] whose heads can be joined without a copy."""
    batch, heads, length, dim = like.shape
    strides = length * heads * dim, dim, heads * dim, 1
    return like.new_empty_strided((batch, heads, length, dim), strides, dtype=dtype)


def differentiable(inputs: Iterable[Tensor]) -> list[Tensor]:
    """Distinct nodes to differentiate by, which stay joined to the graph that they came from."""
    return [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
