"""Band attention through the compiled kernel in cpu.cpp."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from revformer.kernels.band.spec import BandInputs
from revformer.kernels.cpu_attention import Array, CpuKernel, Rows, output_like


class _Problem(NamedTuple):
    rounds: int
    n_buckets: int
    before: int
    after: int
    include_self: int
    dropout_threshold: int
    dropout_scale: float
    scale: float
    buckets: Array
    dropout_keys: Array
    logsumexp: Array
    q: Rows
    k: Rows
    v: Rows
    out: Rows
    grad: Rows = None
    grad_q: Rows = None
    grad_k: Rows = None
    grad_v: Rows = None


_kernel = CpuKernel(Path(__file__).with_name("cpu.cpp"), _Problem)
is_available = _kernel.is_available


def forward(inputs: BandInputs) -> tuple[Tensor, Tensor]:
    out = output_like(inputs.v)
    logsumexp = out.new_empty((*out.shape[:3], 1), dtype=torch.float32)
    _kernel(_problem(inputs, out, logsumexp))
    return out, logsumexp


def backward(inputs: BandInputs, out: Tensor, logsumexp: Tensor, grad: Tensor) -> list[Tensor]:
    q, k, v = (None if x is None else output_like(x) for x in inputs[:3])
    _kernel(_problem(inputs, out, logsumexp, grad, q, k, v), backward=True)
    return [x for x in (q, k, v) if x is not None]


def _problem(inputs: BandInputs, out: Tensor, logsumexp: Tensor, *grads: Tensor | None) -> _Problem:
    q, k, v, buckets, keys, _, band = inputs
    rounds, buckets = (1, None) if buckets is None else (buckets.shape[2], buckets.int())
    window = band.n_buckets, band.before, band.after, band.include_self
    dropout = band.dropout_threshold, 1 / (1 - band.dropout)
    tensors = buckets, keys, logsumexp, q, k, v, out
    return _Problem(rounds, *window, *dropout, band.scale, *tensors, *grads)
