"""Small tensor operations that the kernels' forms share."""

import torch
from torch import Tensor

from revformer.torch_private import constant_when_compiled


def token_major(like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """An unfilled [batch, heads, length, dim] whose heads can be joined without a copy."""
    batch, heads, length, dim = like.shape
    strides = length * heads * dim, dim, heads * dim, 1
    return like.new_empty_strided((batch, heads, length, dim), strides, dtype=dtype)


def zero_padding(x: Tensor, mask: Tensor | None, dim: int = 1) -> Tensor:
    """Replace rather than multiply, since padding may hold NaN."""
    return x if mask is None else x.masked_fill(~along(mask, x, dim), 0)


def along(rows: Tensor, x: Tensor, dim: int) -> Tensor:
    """View [batch, length] so that it broadcasts against `x`, whose length is at `dim`."""
    shape = [1] * x.dim()
    shape[0], shape[dim] = rows.shape
    return rows.reshape(shape)


def as_read(x: Tensor) -> Tensor:
    """In one of the two dtypes that the C++ kernels read."""
    return x if x.dtype == torch.float32 or x.dtype == torch.bfloat16 else x.float()


def sheets_of(x: Tensor) -> tuple[int, int, int, int]:
    """Of the matrices in the last two dimensions: their count, distance, rows and columns."""
    *_, rows, columns = x.shape
    distance = rows * columns if x.is_contiguous() else x.view(-1, rows, columns).stride(0)
    return x.numel() // (rows * columns), distance, rows, columns


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which takes ten times as long to find that there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def result_dtype(x: Tensor) -> torch.dtype:
    """Of a product with `x`, under any autocast."""
    kind = x.device.type
    can_cast = x.dtype != torch.float64 and _has_autocast(kind)
    return (
        torch.get_autocast_dtype(kind) if can_cast and torch.is_autocast_enabled(kind) else x.dtype
    )


@constant_when_compiled  # torch 2.10 cannot trace this
def _has_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind)
