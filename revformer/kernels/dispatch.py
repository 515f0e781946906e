"""Which inputs a compiled kernel can take. Plain PyTorch takes the rest, and all of them where
REVFORMER_KERNELS=0."""

import importlib.util
import logging
import os
import shutil
from functools import cache

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_DTYPES = torch.float32, torch.bfloat16, torch.float16


def are_ordinary(*tensors: Tensor) -> bool:
    """Whether a kernel may take their addresses: no subclasses, and all on one device."""
    is_plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors)
    return is_plain and len({x.device for x in tensors}) == 1


def triton_runs_on(x: Tensor) -> bool:
    if os.environ.get("REVFORMER_KERNELS") == "0":
        return False
    return _has_triton(x.device) if x.is_cuda else x.is_cpu and _triton_is_interpreted()


@cache
def _has_triton(device: torch.device) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    has_compiler = any(map(shutil.which, [os.environ.get("CC") or "gcc", "clang"]))
    if not (has_compiler and importlib.util.find_spec("triton")):
        logger.warning("Without Triton and a C compiler, plain PyTorch runs, which is slower.")
        return False
    return True


@cache
def _triton_is_interpreted() -> bool:
    """Triton's interpreter runs GPU kernels on the CPU, slowly, for tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"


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
