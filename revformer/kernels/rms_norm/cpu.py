"""RMS normalisation through the compiled kernel in cpu.cpp."""

from pathlib import Path

import torch
from torch import Tensor

from revformer.kernels.build import CppFunction
from revformer.kernels.layout import as_read

_rms_norm = CppFunction(Path(__file__).with_name("cpu.cpp"), "rms_norm", "pppppiiii")
is_available = _rms_norm.is_available


def run(x: Tensor, scale: Tensor, eps: float, grad: Tensor | None) -> Tensor:
    """The output or, given its gradient, that of `x`."""
    x, scale = as_read(x.contiguous()), scale.float().contiguous()
    grad = None if grad is None else grad.to(x.dtype).contiguous()
    out, floor = torch.empty_like(x), scale.new_full((), eps)
    tensors = (None if t is None else t.data_ptr() for t in (x, scale, floor, grad, out))
    sizes = x.numel() // len(scale), len(scale)
    _rms_norm(*tensors, x.dtype == torch.bfloat16, *sizes, torch.get_num_threads())
    return out
