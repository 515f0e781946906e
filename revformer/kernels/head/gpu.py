"""The passes of plain.py, each in one GPU kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024


def log_sums(z: Tensor, targets: Tensor, start: int) -> Tensor:
    sums = z.new_empty(len(z), dtype=torch.float32)
    with torch.cuda.device_of(z):
        _log_sums[(len(z),)](z, targets, sums, z.shape[1], start, _COLUMNS)
    return sums


def to_gradients(z: Tensor, targets: Tensor, start: int, *columns: Tensor) -> None:
    with torch.cuda.device_of(z):
        _to_gradients[len(z), triton.cdiv(z.shape[1], _COLUMNS)](
            z, targets, *columns, z.shape[1], start, _COLUMNS
        )


@triton.jit(do_not_specialize=["start"])
def _log_sums(Z, Targets, Sums, WIDTH: tl.constexpr, start, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    place = tl.load(Targets + row) - start
    # Each lane has a sum of its own. Its top is finite, or a lane of -inf would give NaN.
    tops, sums = tl.full([COLUMNS], -3e38, tl.float32), tl.zeros([COLUMNS], tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        z = tl.load(Z + row * WIDTH + column, column < WIDTH, 0).to(tl.float32)
        z = tl.where((column < WIDTH) & (column != place), z, -float("inf"))
        higher = tl.maximum(tops, z)
        sums, tops = sums * tl.exp(tops - higher) + tl.exp(z - higher), higher
    top = tl.max(tops)
    tl.store(Sums + row, top + tl.log(tl.sum(sums * tl.exp(tops - top))))


@triton.jit(do_not_specialize=["start"])
def _to_gradients(
    Z, Targets, Total, Shares, AtTarget, WIDTH: tl.constexpr, start, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    z = tl.load(Z + row * WIDTH + column, column < WIDTH, 0).to(tl.float32)
    p = tl.load(Shares + row) * tl.exp(z - tl.load(Total + row))
    is_target = column == tl.load(Targets + row) - start
    tl.store(
        Z + row * WIDTH + column, tl.where(is_target, tl.load(AtTarget + row), p), column < WIDTH
    )
