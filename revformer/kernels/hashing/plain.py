"""LSH's hashing in plain PyTorch, a block of tokens at a time."""

import torch
from torch import Tensor


@torch.no_grad()
def hash_into(buckets: Tensor, qk: Tensor, rotations: Tensor, factors: list[int]) -> None:
    batch, heads = buckets.zero_().shape[:2]
    block = max(1, (2**19 if qk.is_cpu else 2**25) // (batch * heads * rotations[..., 0].numel()))
    with torch.autocast(qk.device.type, enabled=False):
        for tokens, out in zip(qk.split(block, 2), buckets.split(block, 3), strict=True):
            projected = rotations.flatten(0, 1) @ tokens.to(rotations.dtype).mT
            parts = projected.unflatten(2, rotations.shape[:2]).split([f // 2 for f in factors], 3)
            for factor, part in zip(factors, parts, strict=True):
                out.mul_(factor).add_(_signed_argmax(part))


def _signed_argmax(projected: Tensor) -> Tensor:
    """`2 * index + (value < 0)` for the largest magnitude along dimension -2.

    The code replaces the lowest bits of each magnitude, so that a plain maximum finds it. That is
    several times as fast as `argmax`, and changes only ties within a few millionths.
    """
    count = projected.shape[-2]
    low_bits = (1 << (2 * count - 1).bit_length()) - 1
    words = projected.view(torch.int32)
    codes = 2 * torch.arange(count, dtype=torch.int32, device=words.device)[:, None]
    ranked = (words & (0x7FFFFFFF & ~low_bits)).add_(codes).sub_(words >> 31)
    return ranked.amax(-2) & low_bits
