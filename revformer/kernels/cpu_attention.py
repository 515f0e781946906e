"""The call from Python into a C++ attention kernel. The structures mirror those in simd.h."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from revformer.errors import KernelMemoryError
from revformer.kernels.build import load_library
from revformer.kernels.dispatch import are_alike


class _Rows(ctypes.Structure):
    _NUMBERS = "heads dim batch_stride head_stride token_stride is_bf16"
    _fields_ = [("data", ctypes.c_void_p), *((name, ctypes.c_int64) for name in _NUMBERS.split())]


class CpuKernel:
    """Give the names of the fields that the kernel's `Problem` adds to `Shape`, in their order."""

    def __init__(self, source: Path, integers: str, floats: str, arrays: str, rows: str) -> None:
        self._source, self._rows = source, rows.split()
        groups = {
            f"batch heads length dim threads {integers}": ctypes.c_int64,
            floats: ctypes.c_double,
            arrays: ctypes.c_void_p,
            rows: _Rows,
        }
        fields = [(name, kind) for names, kind in groups.items() for name in names.split()]
        self._problem = type("Problem", (ctypes.Structure,), {"_fields_": fields})

    def supports(self, *heads: Tensor) -> bool:
        return heads[0].is_cpu and are_alike(*heads) and load_library(self._source) is not None

    def __call__(self, **fields: Any) -> None:
        """Runs backwards if given `grad`. Outputs must be in a form that needs no conversion."""
        batch, heads, length, dim = fields["q"].shape
        values: dict[str, Any] = {}
        for name, x in fields.items():
            if x is not None and name in self._rows:
                x = x if x.dtype == torch.bfloat16 else x.float()
                x = fields[name] = x if x.stride(-1) == 1 else x.contiguous()
                is_bf16 = x.dtype == torch.bfloat16
                values[name] = _Rows(x.data_ptr(), heads, dim, *x.stride()[:3], is_bf16)
            elif isinstance(x, Tensor):
                fields[name] = x.cpu().contiguous()  # held there until the call has returned
                values[name] = fields[name].data_ptr()
            elif x is not None:
                values[name] = x
        problem = self._problem(batch, heads, length, dim, torch.get_num_threads(), **values)
        library = load_library(self._source)
        assert library is not None
        if library.attend(ctypes.byref(problem), "grad" in fields):
            raise KernelMemoryError(f"Attention over {length} tokens ran out of memory.")
