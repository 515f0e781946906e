"""What the GPU's attention kernels share. They see tensors as [batch, length, heads, dim]."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# The loops are too short to pipeline. Left to itself, the assembler at times takes fewer registers
# than it may, and spills.
COMPILING = {"num_stages": 1, "maxnreg": 255}
ROW_BLOCK = 2048  # the numbers that one program of an elementwise kernel takes

# Triton would compile again whenever one of these became 1 or a multiple of 16.
kernel = triton.jit(
    do_not_specialize=[
        "length", "n_heads", "n_buckets", "rounds", "is_first", "is_last", "before", "after",
        "threshold", "first_head", "count", "direction",
    ]
)  # fmt: skip


def dense(x: Tensor) -> Tensor:
    """In the kernels' layout, which the layers' projections have already."""
    _, heads, length, dim = x.shape
    if x.stride() == (length * heads * dim, dim, heads * dim, 1):
        return x
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def shape_of(x: Tensor) -> dict[str, Any]:
    _, heads, length, dim = x.shape
    return {"length": length, "n_heads": heads, "DIM": dim, "WIDTH": block_for(dim)}


def block_for(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def row_dots(x: Tensor, y: Tensor) -> Tensor:
    """`(x * y).sum(-1)` in fp32, as [batch * heads, length]."""
    batch, heads, length, _ = x.shape
    out = x.new_empty(batch * heads, length, dtype=torch.float32)
    _row_dots[(batch * heads * triton.cdiv(length, 64),)](x, y, out, **shape_of(x), **COMPILING)
    return out


@kernel
def _row_dots(X, Y, Out, length, n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr):
    head, block = head_and_block(tl.cdiv(length, 64))
    tokens = block * 64 + tl.arange(0, 64)
    at, inside = locate(head, tokens, tokens < length, length, n_heads, DIM, WIDTH)
    x, y = tl.load(X + at, inside, 0).to(tl.float32), tl.load(Y + at, inside, 0).to(tl.float32)
    tl.store(Out + head * length + tokens, tl.sum(x * y, 1), tokens < length)


@triton.jit
def head_and_block(blocks):
    """Grids have one axis, as the others end at 65,535. Heads count through the whole batch."""
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks


@triton.jit
def locate(head, tokens, valid, length, n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """The offsets and the mask of a [tokens, WIDTH] block of one head."""
    rows = ((head // n_heads * length + tokens) * n_heads + head % n_heads) * DIM
    columns = tl.arange(0, WIDTH)[None, :]
    return rows[:, None] + columns, valid[:, None] & (columns < DIM)


@triton.jit
def block_of_rows(
    count, length, n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
):
    """This program's share of the `count` rows of all heads: its four indices, offsets and mask."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    batch, head, token = row // n_heads // length, row % n_heads, row // n_heads % length
    return batch, head, token, column, row * DIM + column, (row < count) & (column < DIM)


@triton.jit
def document_of(Starts, batch, tokens, length):
    """A number that just the tokens of one document share. Beyond a row's ends, as at its ends."""
    if Starts is None:
        documents = tl.zeros_like(tokens)
    else:
        documents = tl.load(Starts + batch * length + tl.minimum(tl.maximum(tokens, 0), length - 1))
    return documents


@triton.jit
def product(a, b):
    """In the dtype of `b`. In fp32, three TF32 products come close to full precision."""
    return tl.dot(a.to(b.dtype), b, input_precision="tf32x3")
