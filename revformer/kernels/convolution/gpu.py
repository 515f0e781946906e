"""The short convolution as GPU kernels. cuDNN takes twenty times as long over it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from revformer.kernels.gpu_attention import document_of

_ROWS, _COLUMNS = 32, 128


def forward(
    x: Tensor,
    weight: Tensor,
    before: int,
    dtype: torch.dtype,
    starts: Tensor | None,
    direction: int = 1,
) -> Tensor:
    """In the `direction` -1, this takes the output's gradient to the input's."""
    out = x.new_empty(x.shape, dtype=dtype)
    with torch.cuda.device_of(x):
        _convolve[_grid(x, _ROWS)](
            x.contiguous(), weight.contiguous(), starts, out, before, direction, *x.shape[1:],
            len(weight), _ROWS, _COLUMNS,
        )  # fmt: skip
    return out


def backward(
    x: Tensor, weight: Tensor, before: int, grad: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each program leaves a partial sum for the weight, because atomics would add in any order."""
    grid, taps, grad = _grid(x, 8 * _ROWS), len(weight), grad.contiguous()
    parts = x.new_empty(grid[0], taps, x.shape[2], dtype=torch.float32)
    with torch.cuda.device_of(x):
        _weight_gradient[(*grid, taps)](
            x.contiguous(), grad, starts, parts, before, *x.shape[1:], _ROWS, _COLUMNS
        )
    return forward(grad, weight, before, x.dtype, starts, -1), parts.sum(0)


def _grid(x: Tensor, rows: int) -> tuple[int, int]:
    return len(x) * triton.cdiv(x.shape[1], rows), triton.cdiv(x.shape[2], _COLUMNS)


@triton.jit(do_not_specialize=["before", "direction", "length"])
def _convolve(
    X, Weight, Starts, Out, before, direction, length, dim,
    TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    batch, first, columns = _place(length, ROWS, COLUMNS)
    rows = first + tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(Weight + tap * dim + columns, columns < dim, 0).to(tl.float32)
        shift = (tap - before) * direction
        total += weight * _neighbours(X, Starts, batch, rows, shift, columns, length, dim)
    tl.store(
        Out + (batch * length + rows) * dim + columns, total, (rows < length) & (columns < dim)
    )


@triton.jit(do_not_specialize=["before", "length"])
def _weight_gradient(
    X, Grad, Starts, Parts, before, length, dim, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    batch, first, columns = _place(length, 8 * ROWS, COLUMNS)
    tap, total = tl.program_id(2), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(8):
        rows = first + step * ROWS + tl.arange(0, ROWS)[:, None]
        x = _neighbours(X, Starts, batch, rows, tap - before, columns, length, dim)
        total += x * _neighbours(Grad, None, batch, rows, 0, columns, length, dim)
    Part = Parts + (tl.program_id(0).to(tl.int64) * tl.num_programs(2) + tap) * dim + columns
    tl.store(Part, tl.sum(total, 0)[None, :], columns < dim)


@triton.jit
def _place(length, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's sequence, its first row there, and its columns."""
    blocks, number = tl.cdiv(length, ROWS), tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return number // blocks, number % blocks * ROWS, columns


@triton.jit
def _neighbours(X, Starts, batch, rows, shift, columns, length, dim):
    """What stands `shift` places after these rows, if that is in the same document."""
    theirs = rows + shift
    inside = (theirs >= 0) & (theirs < length)
    inside &= document_of(Starts, batch, theirs, length) == document_of(Starts, batch, rows, length)
    values = tl.load(X + (batch * length + theirs) * dim + columns, inside & (columns < dim), 0)
    return values.to(tl.float32)
