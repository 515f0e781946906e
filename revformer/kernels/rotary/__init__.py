"""Turn each pair of neighbouring channels of [batch, heads, length, dim] by an angle."""

from typing import Any

import torch
from torch import Tensor

from revformer.kernels.dispatch import Backends
from revformer.kernels.layout import as_dtype, token_major
from revformer.kernels.operators import needs_plain, operator
from revformer.torch_private import is_traced

_backends = Backends(__name__)


def turn_pairs(x: Tensor, turns: Tensor) -> Tensor:
    """`turns` is [batch or 1, length, dim / 2, (cos, sin)], in fp32 or wider."""
    if torch.compiler.is_compiling() or is_traced():  # neither has complex numbers
        return _in_reals(x, turns, 1)
    if _backends.take(x, turns) and turns.shape[:2] in [(n, x.shape[2]) for n in (1, x.shape[0])]:
        return _turn_pairs(x, turns, 1)
    pairs = x.transpose(1, 2).to(turns.dtype).contiguous().unflatten(-1, (-1, 2))
    turned = torch.view_as_complex(pairs) * torch.view_as_complex(turns[:, :, None])
    return torch.view_as_real(turned).flatten(-2).to(x.dtype).transpose(1, 2)


def _in_reals(x: Tensor, turns: Tensor, sign: int) -> Tensor:
    a, b, cos, sin = (
        x[..., ::2],
        x[..., 1::2],
        turns[:, None, ..., 0],
        sign * turns[:, None, ..., 1],
    )
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape).to(x.dtype)


@operator(lambda x, *_: token_major(x, x.dtype))
def _turn_pairs(x: Tensor, turns: Tensor, sign: int) -> Tensor:
    return as_dtype(_backends.on(x.device).turn(x, turns, sign), x.dtype)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.sign = inputs[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    turn: Any = _in_reals if needs_plain(grad) else _turn_pairs
    return turn(grad, *ctx.saved_tensors, -ctx.sign), None, None


_turn_pairs.register_autograd(_save, _backward)
