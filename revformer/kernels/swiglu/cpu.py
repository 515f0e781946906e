"""SwiGLU through the compiled kernel in cpu.cpp."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from revformer.kernels.build import CppFunction
from revformer.kernels.layout import as_read

_swiglu = CppFunction(Path(__file__).with_name("cpu.cpp"), "swiglu", "pppppiiiii")
is_available = _swiglu.is_available


def forward(x: Tensor) -> Tensor:
    x = as_read(x.contiguous())
    gate, value = x.chunk(2, -1)
    _run(gate, value, None, out := x.new_empty(gate.shape), None, x.shape[-1])
    return out


def backward(x: Tensor, grad: Tensor) -> Tensor:
    x, grad = as_read(x.contiguous()), as_read(grad.contiguous())
    gate, value = x.chunk(2, -1)
    grad_gate, grad_value = (out := torch.empty_like(x)).chunk(2, -1)
    _run(gate, value, grad, grad_gate, grad_value, x.shape[-1])
    return out


def apart(gate: Tensor, value: Tensor, grad: Tensor | None) -> list[Tensor]:
    """For two tensors: their product or, given its gradient, theirs."""
    gate, value = as_read(gate.contiguous()), as_read(value.contiguous())
    out = torch.empty_like(gate)
    if grad is None:
        _run(gate, value, None, out, None, gate.shape[-1])
        return [out]
    out_value = torch.empty_like(gate)
    _run(gate, value, as_read(grad.contiguous()), out, out_value, gate.shape[-1])
    return [out, out_value]


def _run(gate: Tensor, value: Tensor, grad: Any, out: Tensor, out_value: Any, stride: int) -> None:
    tensors = (None if x is None else x.data_ptr() for x in (gate, value, grad, out, out_value))
    sizes = gate.numel() // gate.shape[-1], gate.shape[-1], stride
    _swiglu(*tensors, gate.dtype == torch.bfloat16, *sizes, torch.get_num_threads())
