"""The reversible Transformer body, and its two presets."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from revformer.attention.padding import Packing, as_mask
from revformer.models.attention.base import SelfAttention, check_embeddings
from revformer.models.attention.cross import CrossAttention
from revformer.models.attention.favor import FavorAttention
from revformer.models.attention.full import FullAttention
from revformer.models.attention.local import LocalAttention, WithLocalHeads
from revformer.models.attention.lsh import LSHAttention
from revformer.models.caches import Carry, LayerCache
from revformer.models.config import DEFAULT_MAX_LEN, ModelConfig
from revformer.models.layers import FeedForward, Sublayer
from revformer.models.positions import AbsolutePositions, default_axial_shape
from revformer.reversible.blocks import ReversibleBlock, ReversibleSequence
from revformer.reversible.budget import parse_budget

# Local layers in between learn text much faster than either global kind does alone.
REFORMER: dict[str, Any] = {"pattern": ["lsh", "local"]}
PERFORMER: dict[str, Any] = {"pattern": ["favor", "local"]}


class Stack(nn.Module):
    """Positions, `depth` reversible blocks of attention and feed-forward, and a final norm."""

    def __init__(self, config: ModelConfig, cross_attention: bool = False) -> None:
        super().__init__()
        self.config = config
        self.positions = _absolute_positions(config)
        distinct = min(len(config.pattern), config.depth) if config.tie_layers else config.depth
        blocks = [_block(config, index, cross_attention) for index in range(distinct)]
        self.layers = ReversibleSequence(
            [blocks[index % distinct] for index in range(config.depth)],
            config.memory,
            config.fraction_bits,
            exact=config.exact,
            layer_dropout=config.layer_dropout,
            memory_budget=config.memory_budget,
        )
        self.norm = nn.LayerNorm(config.dim)

    @property
    def memory(self) -> str:
        return self.layers.memory

    @memory.setter
    def memory(self, memory: str) -> None:
        self.layers.memory = memory

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        caches: Sequence[LayerCache | Carry] | None = None,
        **context: Tensor | None,
    ) -> Tensor:
        """[batch, length, dim] -> the same. `mask` is True at real tokens; padding gives zeros.

        A stack with cross-attention also takes `context` and `context_mask`.
        """
        check_embeddings(x, self.config.dim)
        if (mask := as_mask(mask, x.shape[:2])) is None:
            return self._packed(x, None, caches, context)
        packing = Packing(mask)
        needs_mask = caches is not None or not self.config.causal
        out = self._packed(packing.pack(x), packing.mask if needs_mask else None, caches, context)
        return packing.unpack(out)

    def new_caches(self, capacity: int) -> list[LayerCache]:
        """Empty caches for rows of up to `capacity` tokens. The first call takes the prompt."""
        if self.positions:
            self.positions.check_length(capacity)
        return [LayerCache(capacity) for _ in self.layers]

    def _packed(
        self, x: Tensor, mask: Tensor | None, caches: Sequence | None, context: dict
    ) -> Tensor:
        if self.positions:
            self.positions.check_length(x.shape[1])
            positions = torch.arange(x.shape[1], device=x.device)
            if caches and isinstance(caches[0], Carry):
                self.positions.check_length(caches[0].start + x.shape[1])
                positions = positions + caches[0].start
            elif caches and caches[0].lengths is not None:
                positions = positions + caches[0].lengths[:, None]
            x = x + self.positions(positions)
        f_kwargs = [{"mask": mask, "cache": caches and caches[i]} for i in range(len(self.layers))]
        g_kwargs = (
            [context | {"cache": kwargs["cache"]} for kwargs in f_kwargs] if context else None
        )
        return self.norm(self.layers(x, f_kwargs, g_kwargs))


class Reformer(Stack):
    """A stack of LSH and local attention. The options are the fields of `ModelConfig`."""

    def __init__(self, dim: int = 512, depth: int = 6, heads: int = 8, **options: Any) -> None:
        options = REFORMER | options
        super().__init__(ModelConfig.from_options(dim=dim, depth=depth, heads=heads, **options))


class Performer(Stack):
    """A stack of FAVOR+ and local attention. The options are the fields of `ModelConfig`."""

    def __init__(self, dim: int = 512, depth: int = 6, heads: int = 8, **options: Any) -> None:
        options = PERFORMER | options
        super().__init__(ModelConfig.from_options(dim=dim, depth=depth, heads=heads, **options))


def automatic_chunks(x: Tensor, width: int, budget: str | None) -> int:
    """Into how many pieces to cut the positions of `x` for a layer that widens them to `width`.

    The CPU is fastest on pieces that its allocator reuses; a GPU needs larger ones to stay busy.
    Past a few pieces they grow, since each has its own bookkeeping. About four fp32 tensors of a
    piece's size exist at once, and those get a quarter of the budget at most.
    """
    total, piece = x.numel() // x.shape[-1] * width, 2**21 if x.is_cpu else 2**26
    piece = min(max(piece, total // 8), 2 * piece)
    if size := parse_budget(budget):
        piece = min(piece, max(size // 64, 2**18))
    return math.ceil(total / piece)


class _CrossAndFeedForward(nn.Module):
    """A block has two sublayers, so in a decoder these two share one."""

    def __init__(self, cross: Sublayer, feed_forward: Sublayer) -> None:
        super().__init__()
        self.cross, self.feed_forward = cross, feed_forward

    def forward(self, x: Tensor, **context: Any) -> Tensor:
        found = self.cross(x, **context)
        return found + self.feed_forward(x + found)


def _block(config: ModelConfig, index: int, cross_attention: bool) -> ReversibleBlock:
    dim, heads, local_heads = config.dim, config.heads, config.local_heads
    kind = config.pattern[index % len(config.pattern)]
    attention: Any
    if local_heads and kind != "local":
        near: Any = _attention(config, "local", local_heads, index)
        attention = WithLocalHeads(_attention(config, kind, heads - local_heads, index), near)
    else:
        attention = _attention(config, kind, heads, index)
    f = Sublayer(dim, attention, config.dropout)

    feed_forward = FeedForward(dim, config.ff_dim, config.activation)
    g = Sublayer(dim, feed_forward, config.dropout)
    if not cross_attention:
        automatic = partial(
            automatic_chunks, width=feed_forward.up.out_features, budget=config.memory_budget
        )
        return ReversibleBlock(f, g, g_chunks=config.ff_chunks or automatic)
    cross = CrossAttention(dim, heads, head_dim=config.head_dim, attn_dropout=config.attn_dropout)
    both = _CrossAndFeedForward(Sublayer(dim, cross, config.dropout), g)
    # No chunks unless asked for: each would project the whole context again.
    return ReversibleBlock(f, both, g_chunks=config.ff_chunks or 1)


def _attention(config: ModelConfig, kind: str, heads: int, index: int) -> SelfAttention:
    shared: dict[str, Any] = {
        "dim": config.dim,
        "heads": heads,
        "head_dim": config.head_dim or config.dim // config.heads,
        "causal": config.causal,
        "rotary": config.positions == "rotary",
        "conv_taps": config.conv_taps,
        "attn_dropout": config.attn_dropout,
    }
    match kind:
        case "lsh":
            return LSHAttention(
                n_hashes=config.n_hashes,
                bucket_size=config.bucket_size,
                n_buckets=config.n_buckets,
                max_len=config.max_len or DEFAULT_MAX_LEN,
                seed=index,
                **shared,
            )
        case "favor":
            return FavorAttention(
                n_features=config.n_features,
                feature_map=config.feature_map,
                redraw_every=config.redraw_every,
                seed=index,
                **shared,
            )
        case "local":
            return LocalAttention(window=config.window, **shared)
        case _:
            return FullAttention(**shared)


def _absolute_positions(config: ModelConfig) -> AbsolutePositions | None:
    max_len = config.max_len or DEFAULT_MAX_LEN
    if config.positions == "axial":
        shape = config.axial_shape or default_axial_shape(max_len)
        return AbsolutePositions(config.dim, shape, config.embedding_std)
    if config.positions == "learned":
        return AbsolutePositions(config.dim, [max_len], config.embedding_std)
    return None
