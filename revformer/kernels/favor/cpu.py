"""The causal FAVOR+ scan through the compiled kernel in cpu.cpp."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from revformer.kernels.cpu_attention import Array, CpuKernel, Rows, output_like, own_floats
from revformer.kernels.favor.spec import NO_KEY, RELU_FLOOR, RunningSums, Scan


class _Problem(NamedTuple):
    n_features: int
    is_relu: int
    relu_floor: float
    no_key: float
    features: Array
    mask: Array
    sums: Array
    log_scale: Array
    grad_sums: Array
    denominators: Array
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


def forward(inputs: Scan) -> tuple[Tensor, Tensor, RunningSums]:
    out = output_like(inputs.v)
    denominators = out.new_empty(out.shape[:3], dtype=torch.float32)
    state = RunningSums(*map(own_floats, inputs.state_or_zeros()))
    _kernel(_problem(inputs._replace(state=state), out, denominators))
    return out, denominators, state


def backward(
    inputs: Scan, forward_results: tuple[Tensor, ...] | None, grad: Tensor, grad_sums: Tensor | None
) -> list[Tensor]:
    """`forward_results` begin with the outputs and their denominators, if those are known."""
    inputs = inputs._replace(state=(state := inputs.state_or_zeros()))
    q, k, v = map(output_like, inputs[:3])
    sums = (
        grad.new_zeros(state.sums.shape, dtype=torch.float32)
        if grad_sums is None
        else own_floats(grad_sums)
    )
    problem = _problem(inputs, *(forward_results or forward(inputs))[:2])
    _kernel(
        problem._replace(grad=grad, grad_q=q, grad_k=k, grad_v=v, grad_sums=sums), backward=True
    )
    return [q, k, v, sums]


def _problem(inputs: Scan, out: Tensor, denominators: Tensor) -> _Problem:
    assert inputs.state is not None
    return _Problem(
        n_features=len(inputs.features),
        is_relu=inputs.feature_map == "relu",
        relu_floor=RELU_FLOOR,
        no_key=NO_KEY,
        features=inputs.features.float(),
        mask=inputs.mask,
        sums=inputs.state.sums.float(),
        log_scale=inputs.state.log_scale.float(),
        grad_sums=None,
        denominators=denominators,
        q=inputs.q,
        k=inputs.k,
        v=inputs.v,
        out=out,
    )
