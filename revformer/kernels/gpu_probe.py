"""The smallest Triton kernel."""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl


@triton.jit
def _store_one(target):
    tl.store(target, 1)


def launch(device: torch.device) -> None:
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        _store_one[(1,)](torch.empty(1, dtype=torch.int32, device=device))
