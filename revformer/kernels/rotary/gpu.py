"""Rotary positions in one GPU kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from revformer.kernels.gpu_attention import ROW_BLOCK, block_of_rows, kernel, shape_of
from revformer.kernels.layout import token_major


def turn(x: Tensor, turns: Tensor, sign: int) -> Tensor:
    x = x if x.stride(3) == 1 else x.contiguous()
    out, count, shape = token_major(x, x.dtype), x.shape[:3].numel(), shape_of(x)
    rows, row_stride = max(1, ROW_BLOCK // shape["WIDTH"]), turns[0].numel() * (len(turns) > 1)
    with torch.cuda.device_of(x):
        _turn[(triton.cdiv(count, rows),)](
            x, *x.stride()[:3], turns.contiguous(), row_stride, out, float(sign), count,
            **shape, ROWS=rows,
        )  # fmt: skip
    return out


@kernel
def _turn(
    X, batch_stride, head_stride, token_stride, Turns, row_stride, Out, sign, count, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    batch, head, token, column, at, inside = block_of_rows(count, length, n_heads, DIM, WIDTH, ROWS)
    X += batch * batch_stride + head * head_stride + token * token_stride + column
    a, b = _pairs(tl.load(X, inside, 0), ROWS, WIDTH)
    cos, sin = _pairs(
        tl.load(Turns + batch * row_stride + token * DIM + column, inside, 0), ROWS, WIDTH
    )
    turned = tl.join(a * cos - sign * b * sin, sign * a * sin + b * cos)
    tl.store(Out + at, tl.reshape(turned, (ROWS, WIDTH)), inside)


@triton.jit
def _pairs(x, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.split(tl.reshape(x.to(tl.float32), (ROWS, WIDTH // 2, 2)))
