"""Which inputs a compiled kernel can take. Plain PyTorch takes the rest, and all of them where
REVFORMER_KERNELS=0."""

import importlib.util
import logging
import os
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from revformer.kernels.build import kernels_are_on
from revformer.torch_private import FakeTensor, constant_when_compiled, is_traced

logger = logging.getLogger(__name__)

_TYPES = Tensor, torch.nn.Parameter, FakeTensor
_LARGEST_GPU_HEAD = 128  # by the shared memory of a thread block


class Backends:
    """The compiled forms of one operation: the modules `cpu` and `gpu` of its package."""

    def __init__(self, package: str) -> None:
        self._package = package

    def take(self, *tensors: Tensor, starts: Tensor | None = None) -> bool:
        """Whether a kernel can read these: floats of no subclass, on one device that it runs on.

        Of the compiled forms, only the GPU's keep documents apart.
        """
        device = tensors[0].device
        if is_traced() or (starts is not None and _is_cpp(device)):
            return False
        dtypes = _dtypes_taken(self._package, device)
        for x in tensors:
            if type(x) not in _TYPES or x.dtype not in dtypes or x.device != device:
                return False
        return tensors[0].numel() > 0

    def take_heads(self, *heads: Tensor, starts: Tensor | None = None) -> bool:
        """The same for queries, keys and values, which must also be alike and not too wide."""
        if not self.take(*heads, starts=starts):
            return False
        first = heads[0]
        for x in heads:
            if x.shape != first.shape or (x.dtype != first.dtype and not _is_cpp(x.device)):
                return False
        return first.shape[-1] <= _LARGEST_GPU_HEAD or _is_cpp(first.device)

    def on(self, device: torch.device) -> Any:
        return _backend(self._package, device)


@constant_when_compiled
def _dtypes_taken(package: str, device: torch.device) -> tuple[torch.dtype, ...]:
    return _dtypes_compiled(package, device) if kernels_are_on() else ()


@cache
def _dtypes_compiled(package: str, device: torch.device) -> tuple[torch.dtype, ...]:
    if _backend(package, device) is None:
        return ()
    return torch.float32, torch.float16, *[torch.bfloat16] * (not is_before_ampere(device))


@cache
def _backend(package: str, device: torch.device) -> ModuleType | None:
    def form(name: str) -> Any:
        return importlib.util.find_spec(name) and importlib.import_module(name)

    if runs_triton(device) and (gpu := form(f"{package}.gpu")):
        return gpu
    cpu = form(f"{package}.cpu") if device.type == "cpu" else None
    return cpu if cpu and cpu.is_available() else None


@constant_when_compiled
def runs_triton(device: torch.device) -> bool:
    if device.type == "cpu":
        return _triton_is_interpreted()
    return device.type == "cuda" and _has_triton(device)


@constant_when_compiled
def is_before_ampere(device: torch.device) -> bool:
    """Such a GPU, a T4 for one, has no bf16, and Triton leaves its tensor cores unused."""
    return device.type == "cuda" and _capability(device) < (8, 0)


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@constant_when_compiled
def _is_cpp(device: torch.device) -> bool:
    return device.type == "cpu" and not _triton_is_interpreted()


@cache
def _has_triton(device: torch.device) -> bool:
    if torch.version.hip or _capability(device) < (7, 5):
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
