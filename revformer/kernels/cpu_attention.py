"""The call from Python into a C++ attention kernel. The structures mirror those in simd.h."""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor

from revformer.errors import KernelMemoryError
from revformer.kernels.build import load_library
from revformer.kernels.dispatch import are_alike


class _Shape(ctypes.Structure):
    _fields_ = [(name, c_int64) for name in ("batch", "heads", "length", "dim", "threads")]


class _Rows(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("heads", c_int64),
        ("dim", c_int64),
        ("strides", c_int64 * 3),
        ("is_bf16", c_int64),
    ]


Array = Annotated[Tensor | None, "a pointer to contiguous numbers"]
Rows = Annotated[Tensor | None, "[batch, heads, length, dim], with strides"]
_C_TYPES: dict[Any, Any] = {int: c_int64, float: c_double, Array: c_void_p, Rows: _Rows}


class CpuKernel:
    """`problem` is a NamedTuple of the fields that the kernel's `Problem` adds to `Shape`."""

    def __init__(self, source: Path, problem: type) -> None:
        self._source = source
        self._fields = [(name, _C_TYPES[kind]) for name, kind in problem.__annotations__.items()]
        self._structure = type("Problem", (_Shape,), {"_fields_": self._fields})

    def supports(self, *heads: Tensor) -> bool:
        return heads[0].is_cpu and are_alike(*heads) and load_library(self._source) is not None

    def __call__(self, problem: Any) -> None:
        """Runs backwards if given `grad`. Outputs must be in a form that needs no conversion."""
        batch, heads, length, dim = problem.q.shape
        values: dict[str, Any] = {}
        converted = []  # held until the call has returned
        for (name, kind), x in zip(self._fields, problem, strict=True):
            if x is None:
                continue
            if kind is _Rows:
                is_bf16 = x.dtype == torch.bfloat16
                x = x if is_bf16 else x.float()
                converted.append(x := x if x.stride(-1) == 1 else x.contiguous())
                values[name] = _Rows(x.data_ptr(), heads, dim, x.stride()[:3], is_bf16)
            elif kind is c_void_p:
                converted.append(x := x.cpu().contiguous())
                values[name] = x.data_ptr()
            else:
                values[name] = x
        structure = self._structure(batch, heads, length, dim, torch.get_num_threads(), **values)
        library = load_library(self._source)
        assert library is not None
        if library.attend(ctypes.byref(structure), problem.grad is not None):
            raise KernelMemoryError(f"Attention over {length} tokens ran out of memory.")
