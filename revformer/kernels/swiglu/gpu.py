"""SwiGLU in one GPU kernel, forward or backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = 8, 256


def forward(x: Tensor) -> Tensor:
    return _run(x, None, x.new_empty((*x.shape[:-1], x.shape[-1] // 2)))


def backward(x: Tensor, grad: Tensor) -> Tensor:
    return _run(x, grad.contiguous(), x.new_empty(x.shape))


def _run(x: Tensor, grad: Tensor | None, out: Tensor) -> Tensor:
    count, half = x.shape[:-1].numel(), x.shape[-1] // 2
    with torch.cuda.device_of(x):
        _swiglu[triton.cdiv(count, _ROWS), triton.cdiv(half, _COLUMNS)](
            x.contiguous(), grad, out, count, half, _ROWS, _COLUMNS
        )
    return out


@triton.jit(do_not_specialize=["count"])
def _swiglu(X, Grad, Out, count, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < HALF)
    narrow, wide = row * HALF + column, row * 2 * HALF + column
    gate = tl.load(X + wide, inside, 0).to(tl.float32)
    value = tl.load(X + wide + HALF, inside, 0).to(tl.float32)
    sigmoid = 1 / (1 + tl.exp(-gate))
    if Grad is None:
        tl.store(Out + narrow, gate * sigmoid * value, inside)
    else:
        grad = tl.load(Grad + narrow, inside, 0).to(tl.float32)
        tl.store(Out + wide, grad * value * sigmoid * (1 + gate * (1 - sigmoid)), inside)
        tl.store(Out + wide + HALF, grad * gate * sigmoid, inside)
