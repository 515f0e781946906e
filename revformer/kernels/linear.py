"""Call linear layers by the fastest route.

PyTorch gives fp32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN uses it,
and takes the same product as a 1x1 convolution.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.kernels.build import kernels_are_on
from revformer.torch_private import FakeTensor, can_read, has_hooks, is_streamed

_WEIGHT_TYPES = nn.Parameter, Tensor, FakeTensor
_MOST_JOINED = 1 << 25  # numbers in an input, above which memory matters more than launches


def linear(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`. A layer that has been replaced, wrapped or hooked is always really called."""
    if x.is_cpu and can_read(x) and is_bare(layer) and _suits_onednn(x, layer.weight):
        return _AsConvolution.apply(x, layer.weight, layer.bias)
    return layer(x)


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for use where gradients are off."""
    return (_convolved if _suits_onednn(x, weight) else F.linear)(x, weight, bias)


def product_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, for_x: bool = False, for_weight: bool = False
) -> tuple[Any, ...]:
    """Those of `product` on a matrix `x`: for it and for the weight, or None."""
    if _suits_onednn(x, weight) and weight.dtype == grad.dtype:
        return _convolved_gradients(grad, x, weight, (for_x, for_weight, False))[:2]
    return grad @ weight if for_x else None, grad.T @ x if for_weight else None


def linears(layers: Sequence[Any], x: Tensor) -> Iterator[Tensor]:
    """`layer(x)` for each. On a GPU, where a launch costs more than a small product does, they are
    views of one product. Elsewhere they are made one at a time, so that fewer are held."""
    is_joined = not x.is_cpu and can_read(x) and x.numel() <= _MOST_JOINED and kernels_are_on()
    if is_joined and all(is_bare(layer) and layer.bias is None for layer in layers):
        weights = [layer.weight for layer in layers]
        return iter(F.linear(x, torch.cat(weights)).split([len(w) for w in weights], -1))
    return (linear(layer, x) for layer in layers)


def is_bare(layer: nn.Module, with_forward: bool = True) -> TypeGuard[nn.Linear]:
    """Whether its weights alone say what it does. `with_forward` is as for `has_hooks`."""
    if type(layer) is not nn.Linear:
        return False
    is_plain = type(layer.weight) in _WEIGHT_TYPES or is_streamed(layer.weight)
    return is_plain and not has_hooks(layer, with_forward)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and (rows := x.numel() // x.shape[-1]) >= 256
        and mkl_is_slow()
        and kernels_are_on()
        and x.dtype == weight.dtype == torch.float32
        and rows * weight.numel() >= 2**23
        and not torch.is_autocast_enabled("cpu")
    )


class _AsConvolution(torch.autograd.Function):
    """One node in the graph, where the reshaping would add seven for each chunk of each layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # Detached, or autograd would refuse changes in place, as to any view that is made here.
        return _convolved(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return _convolved_gradients(grad, x, weight, ctx.needs_input_grad)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = torch.convolution(_as_image(x), weight[:, :, None, None], bias, *_SETTINGS)
    return _as_rows(out, x.shape[:-1])


def _convolved_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    given = _as_image(grad), _as_image(x), weight[:, :, None, None], [len(weight)]
    grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(*given, *_SETTINGS, needs)
    for_x, for_weight, for_bias = needs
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
def mkl_is_slow() -> bool:
    """Whether this is an AMD processor with AVX-512, where oneDNN can take its place."""
    capabilities: dict[str, Any] = dict(getattr(torch.cpu, "get_capabilities", dict)())
    is_amd = "AMD" in capabilities.get("cpu_name", "")
    return is_amd and capabilities.get("avx512_f", False) and torch.backends.mkldnn.is_available()
