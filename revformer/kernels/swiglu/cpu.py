"""SwiGLU through the compiled kernel in cpu.cpp."""

from pathlib import Path

import torch
from torch import Tensor

from revformer.kernels.build import CppFunction
from revformer.kernels.layout import as_read

_swiglu = CppFunction(Path(__file__).with_name("cpu.cpp"), "swiglu", "pppiiii")
is_available = _swiglu.is_available


def forward(x: Tensor) -> Tensor:
    x = as_read(x.contiguous())
    return _run(x, None, x.new_empty((*x.shape[:-1], x.shape[-1] // 2)))


def backward(x: Tensor, grad: Tensor) -> Tensor:
    x, grad = as_read(x.contiguous()), as_read(grad.contiguous())
    return _run(x, grad.data_ptr(), torch.empty_like(x))


def _run(x: Tensor, grad: int | None, out: Tensor) -> Tensor:
    is_bf16, sizes = x.dtype == torch.bfloat16, (x.numel() // x.shape[-1], x.shape[-1] // 2)
    _swiglu(x.data_ptr(), grad, out.data_ptr(), is_bf16, *sizes, torch.get_num_threads())
    return out
