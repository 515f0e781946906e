"""The short convolution through the compiled kernels in cpu.cpp."""

from pathlib import Path

import torch
from torch import Tensor

from revformer.kernels.build import CppFunction
from revformer.kernels.layout import as_dtype, as_read

_SOURCE = Path(__file__).with_name("cpu.cpp")
_forward = CppFunction(_SOURCE, "convolve", "ppp" + "i" * 8)
_backward = CppFunction(_SOURCE, "convolve_backward", "ppppp" + "i" * 8)
is_available = _forward.is_available


def forward(x: Tensor, weight: Tensor, before: int, dtype: torch.dtype, starts: None) -> Tensor:
    x, weight = as_read(x.contiguous()), as_dtype(weight.contiguous(), torch.float32)
    out = torch.empty_like(x, dtype=dtype if dtype == torch.bfloat16 else torch.float32)
    _forward(x.data_ptr(), weight.data_ptr(), out.data_ptr(), *_sizes(x, weight, before, out))
    return out


def backward(
    x: Tensor, weight: Tensor, before: int, grad: Tensor, starts: None
) -> tuple[Tensor, Tensor]:
    x, weight = as_read(x.contiguous()), as_dtype(weight.contiguous(), torch.float32)
    grad, grads = as_read(grad.contiguous()), (torch.empty_like(x), torch.empty_like(weight))
    _backward(*map(Tensor.data_ptr, (x, weight, grad, *grads)), *_sizes(x, weight, before, grad))
    return grads


def _sizes(x: Tensor, weight: Tensor, before: int, out: Tensor) -> tuple[int, ...]:
    are_bf16 = x.dtype == torch.bfloat16, out.dtype == torch.bfloat16
    return *are_bf16, *x.shape, weight.shape[0], before, torch.get_num_threads()
