"""Which inputs a compiled kernel can take. Plain PyTorch takes the rest, and all of them where
REVFORMER_KERNELS=0."""

import importlib.util
import logging
import os
import shutil
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from revformer.kernels.build import kernels_are_on
from revformer.torch_private import FakeTensor, constant_when_compiled, is_traced

logger = logging.getLogger(__name__)

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_TYPES = Tensor, torch.nn.Parameter, FakeTensor


class Backends:
    """The compiled forms of one operation: the modules `cpu` and `gpu` of its package."""

    def __init__(self, package: str) -> None:
        self._package = package

    def take(self, *tensors: Tensor) -> bool:
        """Whether a kernel can read these: floats of no subclass, on one device that it runs on."""
        device = tensors[0].device
        for x in tensors:
            if type(x) not in _TYPES or x.dtype not in _DTYPES or x.device != device:
                return False
        return not is_traced() and _runs_on(self._package, device)

    def on(self, device: torch.device) -> Any:
        return _backend(self._package, device)


@constant_when_compiled
def _runs_on(package: str, device: torch.device) -> bool:
    return kernels_are_on() and _backend(package, device) is not None


@cache
def _backend(package: str, device: torch.device) -> ModuleType | None:
    is_interpreted = device.type == "cpu" and _triton_is_interpreted()
    if is_interpreted or device.type == "cuda":
        has_kernel = importlib.util.find_spec(f"{package}.gpu")
        if has_kernel and (is_interpreted or _has_triton(device)):
            return importlib.import_module(f"{package}.gpu")
    if device.type == "cpu" and (cpu := importlib.import_module(f"{package}.cpu")).is_available():
        return cpu
    return None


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
