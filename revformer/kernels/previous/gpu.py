"""The sum with a neighbour's row in one GPU kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from revformer.kernels.gpu_attention import ROW_BLOCK, block_of_rows, document_of, kernel, shape_of
from revformer.kernels.layout import token_major


def add_neighbour(
    x: Tensor, y: Tensor, z: Tensor, starts: Tensor | None, direction: int
) -> tuple[Tensor, ...]:
    outputs = tuple(token_major(x, x.dtype) for _ in range(3))
    count, shape = x.shape[:3].numel(), shape_of(x)
    rows = max(1, ROW_BLOCK // shape["WIDTH"])
    with torch.cuda.device_of(x):
        _add_neighbour[(triton.cdiv(count, rows),)](
            x, x.stride(), y, y.stride(), z, z.stride(), *outputs, starts, direction, count,
            **shape, ROWS=rows,
        )  # fmt: skip
    return outputs


@kernel
def _add_neighbour(
    X, x_strides, Y, y_strides, Z, z_strides, OutX, OutY, OutZ, Starts, direction, count, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    batch, head, token, column, at, inside = block_of_rows(count, length, n_heads, DIM, WIDTH, ROWS)
    theirs, row = token + direction, tl.minimum(batch, count // n_heads // length - 1)
    is_joined = (theirs >= 0) & (theirs < length)
    is_joined &= document_of(Starts, row, theirs, length) == document_of(Starts, row, token, length)
    neighbour = _load(X, x_strides, batch, head, theirs, column, inside & is_joined)
    tl.store(OutX + at, _load(X, x_strides, batch, head, token, column, inside), inside)
    tl.store(OutY + at, _load(Y, y_strides, batch, head, token, column, inside) + neighbour, inside)
    tl.store(OutZ + at, _load(Z, z_strides, batch, head, token, column, inside), inside)


@triton.jit
def _load(X, strides, batch, head, token, column, inside):
    X += batch * strides[0] + head * strides[1] + token * strides[2] + column * strides[3]
    return tl.load(X, inside, 0).to(tl.float32)
