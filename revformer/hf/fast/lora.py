"""A frozen product and its LoRA adapter as one function: y = x W' + b + scale (x A') B'.

The adapter's term is added in place, and each thin product is taken the way round that is fast.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from revformer.kernels.layout import result_dtype
from revformer.kernels.linear import is_bare, product, product_gradients
from revformer.reversible.forwards import Forward
from revformer.reversible.replay.saved import save
from revformer.torch_private import graph_is_retained, is_traced


def install(model: nn.Module) -> None:
    """Whoever has adapters has imported peft."""
    if peft := sys.modules.get("peft"):
        for module in model.modules():
            if type(module) is peft.tuners.lora.Linear:
                _JoinedLora(module)


class _JoinedLora(Forward):
    is_fast_path = True

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self.module
        if kwargs or len(args) > 1 or not self._is_plain(x := args[0]):
            return self.inner(*args, **kwargs)
        (name,), base = layer.active_adapters, layer.base_layer
        weights = base.weight, base.bias, layer.lora_A[name].weight, layer.lora_B[name].weight
        return _Joined.apply(x, *weights, layer.scaling[name], result_dtype(x))

    def _is_plain(self, x: Tensor) -> bool:
        """One ordinary adapter on a frozen layer, which peft would compute in one dtype too."""
        layer: Any = self.module
        if (
            not (torch.is_grad_enabled() and x.is_cpu)
            or is_traced()
            or torch.compiler.is_compiling()
        ):
            return False
        names, base = layer.active_adapters, layer.base_layer
        if (
            layer.disable_adapters
            or layer.merged
            or len(names) != 1
            or names[0] not in layer.lora_A
        ):
            return False
        down, up, dropout = (t[names[0]] for t in (layer.lora_A, layer.lora_B, layer.lora_dropout))
        return (
            all(map(is_bare, (base, down, up)))
            and not (layer.lora_variant or up.bias is not None)
            and not (dropout.training and getattr(dropout, "p", 0))
            and not any(p.requires_grad for p in base.parameters())
            and (
                torch.is_autocast_enabled("cpu") or x.dtype == base.weight.dtype == up.weight.dtype
            )
        )


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Any, a: Tensor, b: Tensor, scale: float, dtype: Any
    ) -> Tensor:
        rows = x.to(dtype).reshape(-1, x.shape[-1])
        low = F.linear(rows, a.to(dtype)).mul_(scale)
        # Saved before the large product, which a layer's second run so skips if it is the last.
        ctx.slots, ctx.scale = [save("LoRA", t) for t in (w, a, b, rows, low)], scale
        y = product(rows, w.to(dtype), None if bias is None else bias.to(dtype))
        # Detached, or autograd would refuse changes in place, as to any view that is made here.
        return y.addmm_(low, b.to(dtype).T).view(*x.shape[:-1], -1).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        w, a, b, rows, low = (slot.unpack() for slot in ctx.slots)
        ctx.slots = ctx.slots if graph_is_retained() else None
        g, grad_x = grad.reshape(len(rows), -1), None
        with torch.autocast("cpu", enabled=False):
            grad_low = F.linear(g, b.T.to(g.dtype).contiguous()).mul_(ctx.scale)
            if ctx.needs_input_grad[0]:
                grad_x, _ = product_gradients(g, rows, w.to(g.dtype), for_x=True)
                grad_x = grad_x.addmm_(grad_low, a.to(g.dtype)).view(*grad.shape[:-1], -1)
            return grad_x, None, None, grad_low.T @ rows, (low.T @ g).T, None, None
