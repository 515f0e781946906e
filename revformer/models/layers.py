"""The layers that treat each position alone."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.models.documents import Documents
from revformer.reversible.replay.recipes import rebuildable
from revformer.torch_private import is_traced

Layer = TypeVar("Layer", bound=type[nn.Module])

_trusted: set[type] = {nn.Linear, nn.ModuleList}


def trusted(kind: Layer) -> Layer:
    """Marks a class that the tests hold to its mask and to `causal`. Its subclasses are not."""
    _trusted.add(kind)
    return kind


class Dropout(nn.Dropout):
    """`nn.Dropout`, with four decisions from each draw of the CPU's slow generator."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        if self.p == 1 or not input.is_cpu or torch.compiler.is_compiling() or is_traced():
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
    """`dropout(layer(norm(x)))`: one half of a block.

    Args:
        causal_within: If the layer must not look ahead, the length that it is made for.
    """

    def __init__(
        self, dim: int, layer: nn.Module, dropout: float, causal_within: int | None = None
    ) -> None:
        super().__init__()
        self._causal_within = causal_within
        self.norm = LayerNorm(dim)
        self.layer = layer
        self.dropout = Dropout(dropout)

    @property
    def causal_within(self) -> int | None:
        return self._causal_within

    @property
    def is_trusted(self) -> bool:
        """Whether the layer is made of `trusted` classes, and looks ahead only where it may."""
        parts = [*self.layer.modules()]
        looks_ahead = any(not getattr(part, "causal", True) for part in parts)
        return {*map(type, parts)} <= _trusted and not (looks_ahead and self._causal_within)

    def forward(self, x: Tensor, documents: Documents | None = None, **kwargs: Any) -> Tensor:
        if documents is None:
            return self.dropout(self.layer(self.norm(x), **kwargs))

        def layer(rows: Tensor, mask: Tensor) -> Tensor:
            # Only a layer that looks ahead is given a mask, and needs one.
            own = {} if kwargs.get("mask") is None else {"mask": mask}
            return self.layer(self.norm(rows), **kwargs | own)

        return self.dropout(documents.apart(layer, x))


def initialise(module: nn.Module, **weights: Callable[[Tensor], Any]) -> None:
    """Draw these weights in another way than `module` does, now and at each `reset_parameters`.

    That method is what fills a model that was built on the meta device.
    """
    vars(module)["reset_parameters"] = _Reset(module, weights)
    for name, draw in weights.items():
        draw(getattr(module, name))


class _Reset:
    def __init__(self, module: Any, weights: dict[str, Callable[[Tensor], Any]]) -> None:
        self._module, self._weights = module, weights

    def __call__(self) -> None:
        type(self._module).reset_parameters(self._module)
        for name, draw in self._weights.items():
            draw(getattr(self._module, name))
