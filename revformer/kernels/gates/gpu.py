"""Both gates in one GPU kernel, forward or backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from revformer.kernels.gates.plain import LEAST_FORGETTING, LEAST_RATE

_LEAST_FORGETTING, _LEAST_RATE = tl.constexpr(LEAST_FORGETTING), tl.constexpr(LEAST_RATE)
_BLOCK = 512


def run(
    logits: Tensor, bias: Tensor, noise: Tensor | None, spread: float,
    decay: Tensor, rate: Tensor, grad: Tensor | None,
) -> None:  # fmt: skip
    """Fill `decay` and `rate`. If there is a `grad` to fill, those two hold gradients instead."""
    rows = logits.flatten(0, 1)
    with torch.cuda.device_of(logits):
        _gates[(triton.cdiv(rate.numel(), _BLOCK),)](
            rows, *rows.stride(), bias.contiguous(), noise, float(spread), decay, rate, grad,
            rate.numel(), rate.shape[2], _BLOCK,
        )  # fmt: skip


@triton.jit(do_not_specialize=["count", "heads"])
def _gates(
    Logits, row_stride, head_stride, Bias, Noise, spread, Decay, Rate, Grad, count, heads,
    BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, head, inside = at // heads, at % heads, at < count
    Logits += row * row_stride + head * head_stride
    forget = tl.load(Logits, inside, 0).to(tl.float32) + tl.load(Bias + head)
    write = tl.load(Logits + heads * head_stride, inside, 0).to(tl.float32) + tl.load(
        Bias + heads + head
    )
    wide = row * 2 * heads + head
    if Noise is not None:
        forget += spread * tl.load(Noise + wide, inside, 0)
        write += spread * tl.load(Noise + wide + heads, inside, 0)
    softplus = tl.where(forget > 20, forget, tl.log(1 + tl.exp(forget)))
    sigmoid = 1 / (1 + tl.exp(-write))
    # Written so that NaN counts as open, and is passed on.
    keeps, is_shut = softplus <= _LEAST_FORGETTING, sigmoid <= _LEAST_RATE
    if Grad is None:
        tl.store(Decay + at, tl.where(keeps, 0.0, _LEAST_FORGETTING - softplus), inside)
        tl.store(Rate + at, tl.where(is_shut, 0.0, sigmoid - _LEAST_RATE), inside)
    else:
        grad_forget = -tl.load(Decay + at, inside, 0) / (1 + tl.exp(-forget))
        grad_write = tl.load(Rate + at, inside, 0) * sigmoid * (1 - sigmoid)
        tl.store(Grad + wide, tl.where(keeps, 0.0, grad_forget), inside)
        tl.store(Grad + wide + heads, tl.where(is_shut, 0.0, grad_write), inside)
