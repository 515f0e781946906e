"""Which inputs a compiled kernel can take. Plain PyTorch takes the rest, and all of them where
REVFORMER_KERNELS=0."""

import importlib.util
import logging
import os
import sys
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
        if is_traced():
            return False
        device = tensors[0].device
        for x in tensors:
            if type(x) not in _TYPES or x.dtype not in _DTYPES or x.device != device:
                return False
        return _runs_on(self._package, device) and tensors[0].numel() > 0

    def take_heads(self, *heads: Tensor) -> bool:
        """The same for queries, keys and values, which must also be alike and not too wide."""
        if not self.take(*heads):
            return False
        first = heads[0]
        for x in heads:
            if x.shape != first.shape or (x.dtype != first.dtype and not _is_cpp(x.device)):
                return False
        return first.shape[-1] <= _largest_head(first.device)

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


@constant_when_compiled
def _is_cpp(device: torch.device) -> bool:
    return device.type == "cpu" and not _triton_is_interpreted()


@constant_when_compiled
def _largest_head(device: torch.device) -> int:
    """On a GPU, what fits a thread block's shared memory."""
    if device.type != "cuda":
        return sys.maxsize if _is_cpp(device) else 128
    shared = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
    return 128 if shared >= 160 << 10 else 64


@cache
def _has_triton(device: torch.device) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return _triton_launches(device)


def _triton_launches(device: torch.device) -> bool:
    """Only a launch shows whether Triton has the C compiler and the headers that it needs."""
    try:
        importlib.import_module("revformer.kernels.gpu_probe").launch(device)
    except Exception as error:
        logger.warning(
            "Triton cannot run (%.300r), so plain PyTorch does, which is slower. It needs the "
            "package triton, a C compiler and Python's headers.",
            error,
        )
        return False
    return True


@cache
def _triton_is_interpreted() -> bool:
    """Triton's interpreter runs GPU kernels on the CPU, slowly, for tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"
