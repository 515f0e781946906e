"""Norms and gated MLPs in one pass over their tensors each, in place of five to twelve."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from revformer.kernels.rms_norm import plain, rms_norm
from revformer.kernels.swiglu import swiglu_apart
from revformer.reversible.forwards import Forward
from revformer.reversible.trials import noise_like
from revformer.torch_private import has_hooks


def install_norms(model: nn.Module) -> None:
    offsets: dict[type, int | None] = {}
    module: Any
    for module in model.modules():
        names = [name for name, _ in module.named_parameters()]
        if names == ["weight"] and module.weight.dim() == 1 and _eps_of(module):
            if type(module) not in offsets:
                offsets[type(module)] = _offset_of(module)
            if (offset := offsets[type(module)]) is not None:
                _OwnNorm(module).offset = offset


def _eps_of(norm: nn.Module) -> Any:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


@torch.no_grad()
def _offset_of(norm: Any) -> int | None:
    """What it adds to its weight, if it is an RMS norm: 0, or 1 as Gemma does."""
    sizes = torch.tensor([1e-3, 1, 1e3])[:, None]  # the smallest shows where its eps stands
    x, weight = (noise_like(torch.empty(1, 3, len(norm.weight)), seed) for seed in (0, 1))
    try:
        got = torch.func.functional_call(norm, {"weight": weight[0, 0]}, sizes * x + sizes)
    except (TypeError, RuntimeError, ValueError, AttributeError):  # it takes other arguments
        return None
    for offset in 0, 1:
        expected = plain(sizes * x + sizes, weight[0, 0] + offset, _eps_of(norm))
        if isinstance(got, Tensor) and torch.allclose(got.float(), expected, 1e-4, 1e-5):
            return offset
    return None


class _OwnNorm(Forward):
    is_fast_path = True
    offset: int

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        weight: Any = self.module.weight
        x = args[0] if len(args) == 1 and not kwargs else None
        if not (isinstance(x, Tensor) and (x.dtype, x.shape[-1:]) == (weight.dtype, weight.shape)):
            return self.inner(*args, **kwargs)
        return rms_norm(x, weight.float() + 1 if self.offset else weight, _eps_of(self.module))


def install_mlps(model: nn.Module) -> None:
    """Most models have a copy of Llama's. Another could clip large values, which no probe shows."""
    for module in model.modules():
        is_llamas = _code_of(type(module).forward) == _code_of(LlamaMLP.forward)
        if is_llamas and type(module.act_fn) in (nn.SiLU, SiLUActivation):
            _OwnSwiglu(module)


def _code_of(function: Any) -> Any:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


class _OwnSwiglu(Forward):
    is_fast_path = True

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        mlp: Any = self.module
        if kwargs or has_hooks(mlp.act_fn):
            return self.inner(*args, **kwargs)
        return mlp.down_proj(swiglu_apart(mlp.gate_proj(*args), mlp.up_proj(*args)))
