"""The causal scan of FAVOR+; attention/favor.py gives the equations."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from revformer.kernels.dispatch import are_ordinary, triton_supports
from revformer.kernels.favor import cpu, plain
from revformer.kernels.favor.spec import RunningSums, Scan
from revformer.kernels.layout import differentiable, zero_padding


def causal_scan(inputs: Scan) -> tuple[Tensor, RunningSums]:
    """The outputs, and the state after these tokens."""
    q, k, v, features, feature_map, mask, state = inputs
    with torch.autocast(q.device.type, enabled=False):
        if (kernel := _kernel_for(q, k, v, features)) is None:
            return plain.scan(inputs)
        q, k, v = (zero_padding(x, mask, 2) for x in (q, k, v))
        out, *after = _Scan.apply(kernel, feature_map, q, k, v, *state, features, mask)
    return out, RunningSums(*after)


def _kernel_for(q: Tensor, k: Tensor, v: Tensor, features: Tensor) -> ModuleType | None:
    if features.requires_grad or not are_ordinary(q, features):
        return None
    if triton_supports(q, k, v):
        from revformer.kernels.favor import gpu

        return gpu
    return cpu if cpu.supports(q, k, v) else None


class _Scan(torch.autograd.Function):
    """Saves no features: the kernels make them again, a chunk at a time."""

    @staticmethod
    def forward(ctx: Any, kernel: ModuleType, feature_map: str, *tensors: Any) -> tuple:
        q, k, v, sums, log_scale, features, mask = tensors
        ctx.kernel, ctx.feature_map = kernel, feature_map
        scan = Scan(q, k, v, features, feature_map, mask, RunningSums(sums, log_scale))
        out, denominators, after = kernel.forward(scan)
        out = out.to(v.dtype)
        ctx.save_for_backward(*tensors, out, denominators)
        ctx.mark_non_differentiable(after.log_scale)
        return out, *after

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_sums: Tensor, _: Tensor) -> tuple:
        *inputs, log_scale, features, mask, out, denominators = ctx.saved_tensors
        q, k, v, sums = inputs = differentiable(inputs) if torch.is_grad_enabled() else inputs
        scan = Scan(q, k, v, features, ctx.feature_map, mask, RunningSums(sums, log_scale))
        with torch.autocast(q.device.type, enabled=False):
            if torch.is_grad_enabled():  # create_graph: plain autograd gives the next derivative
                out, after = plain.scan(scan)
                outputs = out, after.sums
                grads = torch.autograd.grad(outputs, inputs, (grad, grad_sums), create_graph=True)
            else:
                grads = ctx.kernel.backward(scan, out, denominators, grad, grad_sums)
        return None, None, *grads, None, None, None
