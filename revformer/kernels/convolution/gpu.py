"""The short convolution as GPU kernels. cuDNN takes twenty times as long over it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = 32, 128


def forward(x: Tensor, weight: Tensor, before: int, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    with torch.cuda.device_of(x):
        _convolve[_grid(x, _ROWS)](
            x.contiguous(), weight.contiguous(), out, before, *x.shape[1:], len(weight),
            _ROWS, _COLUMNS,
        )  # fmt: skip
    return out


def backward(x: Tensor, weight: Tensor, before: int, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Each program leaves a partial sum for the weight, because atomics would add in any order."""
    grid, taps = _grid(x, 8 * _ROWS), len(weight)
    parts = x.new_empty(grid[0], taps, x.shape[2], dtype=torch.float32)
    with torch.cuda.device_of(x):
        _weight_gradient[(*grid, taps)](
            x.contiguous(), grad.contiguous(), parts, before, *x.shape[1:], _ROWS, _COLUMNS
        )
    return forward(grad, weight.flip(0), taps - 1 - before, x.dtype), parts.sum(0)


def _grid(x: Tensor, rows: int) -> tuple[int, int]:
    return len(x) * triton.cdiv(x.shape[1], rows), triton.cdiv(x.shape[2], _COLUMNS)


@triton.jit(do_not_specialize=["before", "length"])
def _convolve(
    X, Weight, Out, before, length, dim,
    TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    start, first, columns = _place(length, dim, ROWS, COLUMNS)
    rows = first + tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(Weight + tap * dim + columns, columns < dim, 0).to(tl.float32)
        total += weight * _load(X + start, rows + tap - before, columns, length, dim)
    tl.store(Out + start + rows * dim + columns, total, (rows < length) & (columns < dim))


@triton.jit(do_not_specialize=["before", "length"])
def _weight_gradient(
    X, Grad, Parts, before, length, dim, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    start, first, columns = _place(length, dim, 8 * ROWS, COLUMNS)
    tap, total = tl.program_id(2), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(8):
        rows = first + step * ROWS + tl.arange(0, ROWS)[:, None]
        x = _load(X + start, rows + tap - before, columns, length, dim)
        total += x * _load(Grad + start, rows, columns, length, dim)
    Part = Parts + (tl.program_id(0).to(tl.int64) * tl.num_programs(2) + tap) * dim + columns
    tl.store(Part, tl.sum(total, 0)[None, :], columns < dim)


@triton.jit
def _place(length, dim, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The offset of this program's sequence, its first row there, and its columns."""
    blocks, number = tl.cdiv(length, ROWS), tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return number // blocks * length * dim, number % blocks * ROWS, columns


@triton.jit
def _load(X, rows, columns, length, dim):
    inside = (rows >= 0) & (rows < length) & (columns < dim)
    return tl.load(X + rows * dim + columns, inside, 0).to(tl.float32)
