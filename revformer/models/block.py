"""Assemble one reversible block from the parts that a config names."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from revformer.errors import InputTypeError
from revformer.models.attention.cross import CrossAttention
from revformer.models.attention.local import WithLocalHeads
from revformer.models.config import DEFAULT_MAX_LEN, ModelConfig
from revformer.models.layers import Sublayer
from revformer.registry import Kind, find_part
from revformer.reversible.blocks import ReversibleBlock
from revformer.reversible.budget import parse_budget
from revformer.reversible.chunking import count_chunks


def build_block(config: ModelConfig, index: int, cross_attention: bool) -> ReversibleBlock:
    causal_within = (config.max_len or DEFAULT_MAX_LEN) if config.causal else None
    f = Sublayer(config.dim, _attention(config, index), config.dropout, causal_within)
    layer = _part("feed_forward", config.feed_forward, config, index)
    g: nn.Module = Sublayer(config.dim, layer, config.dropout, causal_within)
    if cross_attention:
        sizes = config.dim, config.heads
        cross = CrossAttention(*sizes, head_dim=config.head_dim, attn_dropout=config.attn_dropout)
        g = _CrossAndFeedForward(Sublayer(config.dim, cross, config.dropout), g)
    if not getattr(layer, "position_wise", False):
        return ReversibleBlock(f, g)
    # In a decoder, no chunks unless asked for: each would project the whole context again.
    width = 0 if cross_attention else getattr(layer, "width", 4 * config.dim)
    return ReversibleBlock(f, g, g_chunks=partial(_feed_forward_chunks, config, width))


def _attention(config: ModelConfig, index: int) -> nn.Module:
    kind = config.pattern[index % len(config.pattern)]
    if not config.local_heads or kind == "local":
        return _part("attention", kind, config, index)

    def with_heads(kind: str, heads: int) -> nn.Module:
        head_dim = config.head_dim or config.dim // config.heads
        fewer = replace(config, heads=heads, head_dim=head_dim, local_heads=0)
        return _part("attention", kind, fewer, index)

    near = with_heads("local", config.local_heads)
    return WithLocalHeads(with_heads(kind, config.heads - config.local_heads), near)


def _part(kind: Kind, name: str, config: ModelConfig, index: int) -> nn.Module:
    part = find_part(kind, name, kind)(config, index)
    if not isinstance(part, nn.Module):
        raise InputTypeError(f"The {kind} {name} gave a {type(part).__name__}; make an nn.Module.")
    return part


def _feed_forward_chunks(config: ModelConfig, width: int, x: Tensor) -> int:
    return config.ff_chunks or automatic_chunks(x, width, config.memory_budget) or 1


def automatic_chunks(x: Tensor, width: int, budget: str | None) -> int:
    """Our own layers take eight chunks, unless those would be too small to be fast, or so large
    that the CPU's allocator cannot reuse them. Four fp32 tensors of a chunk's size exist at once,
    and get a quarter of the budget at most."""
    size = parse_budget(budget)
    cap = max(size // 64, 2**18) if size else math.inf
    return count_chunks(x, width, width / x.shape[-1] / 8, least=2, most=4, cap=cap)


class _CrossAndFeedForward(nn.Module):
    """A block has two sublayers, so in a decoder these two share one."""

    def __init__(self, cross: nn.Module, feed_forward: nn.Module) -> None:
        super().__init__()
        self.cross, self.feed_forward = cross, feed_forward

    def forward(self, x: Tensor, **context: Any) -> Tensor:
        found = self.cross(x, **context)
        return found + self.feed_forward(x + found)
