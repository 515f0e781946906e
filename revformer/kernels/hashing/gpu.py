"""LSH's hashing in one GPU kernel for each factor of the bucket count."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from revformer.kernels.gpu_attention import (
    COMPILING,
    dense,
    head_and_block,
    kernel,
    locate,
    product,
    shape_of,
)


def hash_into(buckets: Tensor, qk: Tensor, rotations: Tensor, factors: list[int]) -> None:
    batch, heads, rounds, length = buckets.shape
    qk, parts = dense(qk), rotations.split([factor // 2 for factor in factors], 1)
    with torch.cuda.device_of(qk):
        for number, part in enumerate(parts):
            _hash[(batch * heads * triton.cdiv(length, 64),)](
                qk, part.contiguous(), buckets, rounds, part.shape[1], **shape_of(qk),
                BLOCK=16, FIRST=number == 0, **COMPILING,
            )  # fmt: skip


@kernel
def _hash(
    X, Directions, Buckets, rounds, count, length, n_heads,
    DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, FIRST: tl.constexpr,
):  # fmt: skip
    """Append one digit to each bucket's number: `2 * index + (value < 0)` of the largest value."""
    head, block = head_and_block(tl.cdiv(length, 64))
    tokens = block * 64 + tl.arange(0, 64)
    at, inside = locate(head, tokens, tokens < length, length, n_heads, DIM, WIDTH)
    x = tl.load(X + at, inside, 0)
    columns = tl.arange(0, WIDTH)[:, None]
    for round in range(rounds):
        largest, digit = tl.full((64,), -1, tl.float32), tl.zeros((64,), tl.int32)
        for first in range(0, count, BLOCK):
            numbers = first + tl.arange(0, BLOCK)[None, :]
            offsets = (round * count + numbers) * DIM + columns
            projected = product(
                x, tl.load(Directions + offsets, (numbers < count) & (columns < DIM), 0)
            )
            sizes, codes = tl.abs(projected), 2 * numbers + (projected < 0).to(tl.int32)
            size = tl.max(sizes, 1)
            code = tl.min(tl.where(sizes == size[:, None], codes, 2 * count - 1), 1)
            largest, digit = tl.maximum(largest, size), tl.where(size > largest, code, digit)
        Out = Buckets + (head * rounds + round) * length + tokens
        if not FIRST:
            digit += tl.load(Out, tokens < length) * (2 * count)
        tl.store(Out, digit, tokens < length)
