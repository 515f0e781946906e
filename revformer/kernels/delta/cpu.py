"""The gated delta rule through the compiled kernel in cpu.cpp."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from revformer.kernels.cpu_attention import Array, CpuKernel, Rows, output_like, own_floats
from revformer.kernels.delta.spec import NORM_FLOOR, Rule


class _Problem(NamedTuple):
    norm_floor: float
    log_decay: Array
    rate: Array
    state: Array
    q: Rows
    k: Rows
    v: Rows
    out: Rows  # or, in the backward pass, its gradient
    grad_q: Rows = None
    grad_k: Rows = None
    grad_v: Rows = None
    grad_log_decay: Array = None
    grad_rate: Array = None
    grad_state: Array = None


_kernel = CpuKernel(Path(__file__).with_name("cpu.cpp"), _Problem)
is_available = _kernel.is_available


def forward(inputs: Rule) -> tuple[Tensor, Tensor]:
    out, state = output_like(inputs.v), _own_state(inputs)
    _kernel(_problem(inputs, state, out))
    return out, state


def backward(inputs: Rule, grad: Tensor, grad_state: Tensor) -> list[Tensor]:
    gates = [x.new_empty(x.shape, dtype=torch.float32) for x in inputs[3:5]]
    grads = [*map(output_like, inputs[:3]), *gates, own_floats(grad_state)]
    _kernel(_problem(inputs, _own_state(inputs), grad, *grads), backward=True)
    return grads


def _problem(inputs: Rule, state: Tensor, *tensors: Tensor) -> _Problem:
    gates = inputs.log_decay.float(), inputs.rate.float()
    return _Problem(NORM_FLOOR, *gates, state, *inputs[:3], *tensors)


def _own_state(inputs: Rule) -> Tensor:
    if inputs.state is not None:
        return own_floats(inputs.state)
    batch, heads, _, dim = inputs.q.shape
    return inputs.q.new_zeros((batch, heads, dim, dim), dtype=torch.float32)
