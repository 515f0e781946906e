"""The layers that treat each position alone."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.reversible.replay.recipes import rebuildable


class Linear(nn.Linear):
    """`nn.Linear`, sent to oneDNN as a 1x1 convolution where that is faster.

    PyTorch gives fp32 products to MKL, which leaves AVX-512 unused on AMD processors.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = input.numel() // self.in_features
        if not (
            input.is_cpu
            and input.dtype == self.weight.dtype == torch.float32
            and rows >= 256
            and rows * self.weight.numel() >= 2**23
            and not torch.is_autocast_enabled("cpu")
            and not torch.compiler.is_compiling()
            and _onednn_is_faster()
        ):
            return super().forward(input)
        return _AsConvolution.apply(input, self.weight, self.bias)


class _AsConvolution(torch.autograd.Function):
    """One node in the graph, where the reshaping would add seven for each chunk of each layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        out = torch.convolution(_as_image(x), weight[:, :, None, None], bias, *_SETTINGS)
        # Detached, or autograd would refuse changes in place, as to any view that is made here.
        return _as_rows(out, x.shape[:-1]).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        given = _as_image(grad), _as_image(x), weight[:, :, None, None], [len(weight)]
        grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
            *given, *_SETTINGS, ctx.needs_input_grad
        )
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            _as_rows(grad_x, x.shape[:-1]) if for_x else None,
            grad_weight[:, :, 0, 0] if for_weight else None,
            grad_bias if for_bias else None,
        )


# Stride, padding, dilation, transposed, output padding and groups. Dilation means nothing to a
# 1x1 kernel, but keeps one thread from falling back to MKL.
_SETTINGS: Any = [1, 1], [0, 0], [2, 2], False, [0, 0], 1


def _as_image(x: Tensor) -> Tensor:
    return x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)


def _as_rows(image: Tensor, leading: torch.Size) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(*leading, -1)


@cache
def _onednn_is_faster() -> bool:
    capabilities: dict[str, Any] = dict(getattr(torch.cpu, "get_capabilities", dict)())
    is_amd = "AMD" in capabilities.get("cpu_name", "")
    return is_amd and capabilities.get("avx512_f", False) and torch.backends.mkldnn.is_available()


class Dropout(nn.Dropout):
    """`nn.Dropout`, with four decisions from each draw of the CPU's slow generator."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu) or torch.compiler.is_compiling():
            return super().forward(input)
        words = input.new_empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        keep = words.view(torch.int16)[: input.numel()].view(input.shape) >= dropped - 2**15
        return input * keep * (2**16 / (2**16 - dropped))


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm`, whose output the engine need not hold for the backward pass."""

    def forward(self, input: Tensor) -> Tensor:
        settings = self.normalized_shape, self.weight, self.bias, self.eps
        return rebuildable(F.layer_norm, input, *settings)


class Sublayer(nn.Module):
    """`dropout(layer(norm(x)))`: one half of a block."""

    def __init__(self, dim: int, layer: nn.Module, dropout: float) -> None:
        super().__init__()
        self.norm = LayerNorm(dim)
        self.layer = layer
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        return self.dropout(self.layer(self.norm(x), **kwargs))
