"""Rotary positions, the gated delta rule and its convolution: transformers has no setting for them.

A model calls them as functions of its own file. Those are replaced while one of its layers runs.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from revformer.kernels import convolution
from revformer.kernels.delta import delta_rule
from revformer.kernels.delta.spec import Rule
from revformer.reversible.forwards import Forward
from revformer.reversible.replay.undo import defer, undoing
from revformer.reversible.trials import noise_like
from revformer.torch_private import is_traced

_DELTA_RULE, _ROTARY = "torch_chunk_gated_delta_rule", "apply_rotary_pos_emb"
_CONVOLUTION = "causal_conv1d_fn"


def file_of(module: nn.Module) -> dict[str, Any]:
    """The global names of the file that defines its `forward`. Its class may be one of FSDP's."""
    return vars(sys.modules[type(module).forward.__module__])


def is_hybrid(file: dict[str, Any]) -> bool:
    return _DELTA_RULE in file


def install_delta_rule(model: nn.Module) -> None:
    _install(model, _DELTA_RULE, _delta_rule, is_hybrid)


def install_convolution(model: nn.Module) -> None:
    """Only beside the delta rule, whose kernel takes the tokens in the same layout."""
    _install(model, _CONVOLUTION, _convolution, lambda f: is_hybrid(f) and _CONVOLUTION in f)


def install_rotary(model: nn.Module) -> None:
    turns_halves = cache(_turns_halves)
    _install(model, _ROTARY, _rotary, lambda file: turns_halves(file.get(_ROTARY)))


def _turns_halves(function: Any) -> bool:
    """Other models turn neighbouring channels, or take other arguments."""
    shapes = (2, 3, 5, 8), (2, 1, 5, 8), (2, 5, 8), (2, 5, 8)
    inputs = [noise_like(torch.empty(shape), seed) for seed, shape in enumerate(shapes)]
    try:
        pairs = zip(function(*inputs), _rotary(function, *inputs), strict=True)
        return all(torch.allclose(*pair, atol=1e-5) for pair in pairs)
    except (TypeError, ValueError, RuntimeError, IndexError, AttributeError):
        return False


def _install(model: nn.Module, name: str, ours: Callable, suits: Callable[[dict], bool]) -> None:
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer) and suits(file_of(module)):
            _Replacing(module, name, ours)


class _Replacing(Forward):
    """`ours` gets the file's own function as its first argument."""

    is_fast_path = True

    def __init__(self, module: nn.Module, name: str, ours: Callable) -> None:
        super().__init__(module)
        self._name, self._ours = name, ours

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        is_plain = torch.compiler.is_compiling() or is_traced()
        return (self.inner if is_plain else self._with_ours)(*args, **kwargs)

    @undoing
    def _with_ours(self, /, *args: Any, **kwargs: Any) -> Any:
        names = file_of(self.module)
        defer(names.update, {self._name: names[self._name]})
        names[self._name] = partial(self._ours, names[self._name])
        return self.inner(*args, **kwargs)


def _delta_rule(original: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Any:
    """The tensors are [batch, length, heads, dim]."""
    g, beta, state = given["g"], given["beta"], given.get("initial_state")
    is_usual = given.get("use_qk_l2norm_in_kernel") and given.get("cu_seqlens") is None
    if not (is_usual and q.is_cpu and q.shape == v.shape and g.shape == q.shape[:3]):
        return original(q, k, v, **given)
    inputs = (x.transpose(1, 2) for x in (q, k, v, g.float(), beta.float()))
    out, state = delta_rule(Rule._make([*inputs, None if state is None else state.float()]))
    out = out.transpose(1, 2) * q.shape[3] ** -0.5
    return out, state if given.get("output_final_state") else None


def _convolution(original: Callable[..., Any], *args: Any, **given: Any) -> Any:
    """The input is [batch, dim, length], as a view. Ours spares the copies that transpose it."""
    is_usual = given.get("dilation", 1) == 1 and given.get("seq_idx") is None
    if not (is_usual and len(args) == 3 and args[2] is None and given.get("activation") == "silu"):
        return original(*args, **given)
    x, weight = args[0].mT, args[1].T
    if not (x.is_cpu and convolution.backends.take(x, weight)):
        return original(*args, **given)
    return F.silu(convolution.short_convolution(x, weight, len(weight) - 1, x.dtype, None)).mT


def _rotary(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or any(x.requires_grad for x in args[2:]):
        return original(*args, **kwargs)
    if (args[0].dim(), args[2].dim(), args[0].shape[-1]) != (4, 3, args[2].shape[-1]):
        return original(*args)
    cos, sin = (x.unsqueeze(1) for x in args[2:])
    return tuple(_Turned.apply(x, cos, sin) for x in args[:2])


class _Turned(torch.autograd.Function):
    """(a, b) -> (a cos - b sin, b cos + a sin) for the two halves, without copies of either."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin.chunk(2, -1), 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin.chunk(2, -1)[::-1], -1), None, None


def _turn(x: Tensor, cos: Tensor, sines: tuple[Tensor, ...], sign: int) -> Tensor:
    out, half = x * cos, x.shape[-1] // 2
    out[..., :half].addcmul_(x[..., half:], sines[0], value=-sign)
    out[..., half:].addcmul_(x[..., :half], sines[1], value=sign)
    return out
