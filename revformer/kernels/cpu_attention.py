"""The call from Python into a C++ kernel on attention heads. The structures are in heads.h."""

import struct
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor

from revformer.errors import KernelMemoryError
from revformer.kernels.build import CppFunction
from revformer.kernels.layout import as_read, token_major

Array = Annotated[Tensor | None, "a pointer to contiguous numbers"]
Rows = Annotated[Tensor | None, "[batch, heads, length, dim], with strides"]
_FORMATS: dict[Any, str] = {int: "q", float: "d", Array: "Q", Rows: "Q5q"}


class CpuKernel:
    """`problem` is a NamedTuple of the fields that the kernel's `Problem` adds to `Shape`."""

    def __init__(self, source: Path, problem: type) -> None:
        self._kinds = list(problem.__annotations__.values())
        self._structure = struct.Struct("5q" + "".join(_FORMATS[kind] for kind in self._kinds))
        self._attend = CppFunction(source, "attend", "pi")
        self.is_available = self._attend.is_available

    def __call__(self, problem: Any, backward: bool = False) -> None:
        """Outputs must be in a form that needs no conversion."""
        batch, heads, length, dim = problem.q.shape
        values = [batch, heads, length, dim, torch.get_num_threads()]
        converted = []  # held until the call has returned
        for kind, x in zip(self._kinds, problem, strict=True):
            if x is None:
                values += [0] * (6 if kind is Rows else 1)
            elif kind is Rows:
                converted.append(x := as_read(x if x.stride(3) == 1 else x.contiguous()))
                values += x.data_ptr(), dim, *x.stride()[:3], x.dtype == torch.bfloat16
            elif kind is Array:
                converted.append(x := x.cpu().contiguous())
                values.append(x.data_ptr())
            else:
                values.append(x)
        if self._attend(self._structure.pack(*values), backward):
            raise KernelMemoryError(f"Attention over {length} tokens ran out of memory.")


def output_like(x: Tensor) -> Tensor:
    """Unfilled heads, in the dtype of `x` if the kernels write that."""
    return token_major(x, x.dtype if x.dtype == torch.bfloat16 else torch.float32)


def own_floats(x: Tensor) -> Tensor:
    """A copy that a kernel may change."""
    return x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
