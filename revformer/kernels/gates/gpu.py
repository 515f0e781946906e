"""Both gates in one GPU kernel, and their gradient in another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from revformer.kernels.gates.plain import LEAST_FORGETTING, LEAST_RATE

_LEAST_FORGETTING, _LEAST_RATE = tl.constexpr(LEAST_FORGETTING), tl.constexpr(LEAST_RATE)
_BLOCK = 512


def forward(
    logits: Tensor, bias: Tensor, noise: Tensor | None, spread: float, decay: Tensor, rate: Tensor
) -> None:
    rows = logits.flatten(0, 1)
    with torch.cuda.device_of(logits):
        _forward[(triton.cdiv(rate.numel(), _BLOCK),)](
            rows, *rows.stride(), bias.contiguous(), noise, float(spread), decay, rate,
            rate.numel(), rate.shape[2], _BLOCK,
        )  # fmt: skip


def backward(*tensors: Tensor) -> Tensor:
    batch, length, heads = (decay := tensors[0]).shape
    grad = decay.new_empty(batch, length, 2 * heads)
    with torch.cuda.device_of(decay):
        _backward[(triton.cdiv(decay.numel(), _BLOCK),)](
            *(x.contiguous() for x in tensors), grad, decay.numel(), heads, _BLOCK
        )
    return grad


@triton.jit(do_not_specialize=["count", "heads"])
def _forward(
    Logits, row_stride, head_stride, Bias, Noise, spread, Decay, Rate, count, heads,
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
    decay, rate = -softplus + _LEAST_FORGETTING, 1 / (1 + tl.exp(-write)) - _LEAST_RATE
    tl.store(Decay + at, tl.where(decay > 0, 0.0, decay), inside)  # tl.minimum would swallow NaN
    tl.store(Rate + at, tl.where(rate < 0, 0.0, rate), inside)


@triton.jit(do_not_specialize=["count", "heads"])
def _backward(Decay, Rate, GradDecay, GradRate, Grad, count, heads, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wide, inside = at // heads * 2 * heads + at % heads, at < count
    decay, rate = tl.load(Decay + at, inside, 0), tl.load(Rate + at, inside, 0)
    forget = tl.load(GradDecay + at, inside, 0) * (tl.exp(decay - _LEAST_FORGETTING) - 1)
    write = tl.load(GradRate + at, inside, 0) * (rate + _LEAST_RATE) * (1 - rate - _LEAST_RATE)
    tl.store(Grad + wide, tl.where(decay == 0, 0.0, forget), inside)
    tl.store(Grad + wide + heads, tl.where(rate == 0, 0.0, write), inside)
