"""A whole step of a fixed-point stream in one GPU kernel; plain.py is its twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from revformer.kernels.layout import sheets_of

_BLOCK = 4096


def add(stream: Tensor, update: Tensor, scale: float, direction: int) -> Tensor:
    n_sheets, distance, rows, columns = sheets_of(stream)
    report = stream.new_zeros(2)
    width = min(triton.next_power_of_2(columns), _BLOCK)
    height = _BLOCK // width
    with torch.cuda.device_of(stream):
        _add[triton.cdiv(n_sheets * rows, height), triton.cdiv(columns, width)](
            stream, update, report, distance, n_sheets * rows, rows, columns, scale,
            direction, height, width, num_warps=8,
        )  # fmt: skip
    return report


@triton.jit(do_not_specialize=["all_rows", "rows", "direction"])
def _add(
    Stream, Update, Report, sheet_stride, all_rows, rows, columns, scale,
    direction, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < all_rows) & (column < columns)
    places = Stream + row // rows * sheet_stride + row % rows * columns + column
    bits = tl.load(places, inside, 0)
    unrounded = tl.load(Update + row * columns + column, inside, 0).to(tl.float32) * scale
    scaled = _rounded(unrounded)
    addend = scaled.to(tl.int32)
    tl.store(places, bits + direction * addend, inside)
    # Integer atomics give the same result in any order.
    peaks = tl.maximum(_magnitude(scaled), _magnitude(bits.to(tl.float32) + scaled))
    tl.atomic_max(Report, tl.max(peaks), sem="relaxed")
    words = tl.where(inside, unrounded.to(tl.int32, bitcast=True), 0)
    checksum = tl.sum((words ^ (words >> 16)) * _weight(column) * _weight(~row.to(tl.int32)))
    tl.atomic_add(Report + 1, checksum, sem="relaxed")


@triton.jit
def _rounded(x):
    """To the nearest integer, ties to even: from 2^23 on, a float has no fraction."""
    size = tl.abs(x)
    size = tl.where(size < 8388608.0, size + 8388608.0 - 8388608.0, size)
    return tl.where(x < 0, -size, size)


@triton.jit
def _magnitude(x):
    """As integers, magnitudes keep their order, and NaN ranks above inf."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _weight(index):
    mixed = (index + 1) * 0x2C1B3C6D
    return (mixed ^ (mixed >> 15)) * 0x297A2D39 | 1
