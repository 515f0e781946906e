"""The reversible Transformer body, and its presets."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from revformer.attention.padding import Packing, as_mask
from revformer.errors import ConfigError, InputError
from revformer.kernels.dispatch import runs_triton
from revformer.kernels.layout import zero_padding
from revformer.models.adjustable import Adjustable
from revformer.models.attention.base import check_embeddings
from revformer.models.block import build_block
from revformer.models.caches import Carry, LayerCache
from revformer.models.config import DEFAULT_MAX_LEN, ModelConfig
from revformer.models.documents import Packed, check_documents, find_documents
from revformer.models.layers import Sublayer
from revformer.models.options import StackOptions
from revformer.models.positions import AbsolutePositions, default_axial_shape
from revformer.models.sequence_shard import SequenceShard
from revformer.reversible.blocks import ReversibleSequence
from revformer.reversible.replay.undo import defer, undoing

# Local layers in between learn text much faster than any global kind does alone.
REFORMER: dict[str, Any] = {"pattern": ["lsh", "local"]}
PERFORMER: dict[str, Any] = {"pattern": ["favor", "local"]}
DELTA: dict[str, Any] = {"pattern": ["delta", "local"]}

# Called with each block that a stack has just built, and before it builds the next.
on_each_block: ContextVar[Callable[[nn.Module], None] | None] = ContextVar("hook", default=None)


class Stack(Adjustable):
    """Positions, `depth` reversible blocks of attention and feed-forward, and a final norm."""

    _sequence_group: Any = None  # the ranks that share each sequence, while the trainer says so

    def __init__(self, config: ModelConfig, cross_attention: bool = False) -> None:
        super().__init__()
        self.config = config
        self.positions = _absolute_positions(config)
        distinct = min(len(config.pattern), config.depth) if config.tie_layers else config.depth
        blocks = []
        for index in range(distinct):
            blocks.append(build_block(config, index, cross_attention))
            if place := on_each_block.get():
                place(blocks[-1])
        self.layers = ReversibleSequence(
            [blocks[index % distinct] for index in range(config.depth)],
            config.memory,
            config.fraction_bits,
            exact=config.exact,
            layer_dropout=config.layer_dropout,
            memory_budget=config.memory_budget,
        )
        self.norm = nn.LayerNorm(config.dim)
        # Only blocks whose feed-forward layer is position-wise have been given chunks.
        self._is_position_wise = all(callable(block.g_chunks) for block in blocks)
        if config.slice_len:
            self._check_sliceable()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        caches: Sequence[LayerCache | Carry] | None = None,
        *,
        documents: Tensor | None = None,
        **context: Tensor | None,
    ) -> Tensor:
        """[batch, length, dim] -> the same. `mask` is True at real tokens; padding gives zeros.

        Runs of equal integers in `documents` [batch, length] do not see each other. A stack with
        cross-attention also takes `context` and `context_mask`.
        """
        check_embeddings(x, self.config.dim)
        mask = as_mask(mask, x.shape[:2])
        if documents is not None:
            if caches or context or self._sequence_group is not None:
                raise InputError(
                    "documents cannot be combined with caches, a context or sequence ranks."
                )
            return self._with_documents(x, mask, documents)
        if mask is None:
            return self._padded_at_end(x, None, caches, context)
        packing = Packing(mask)
        needs_mask = caches is not None or not self.config.causal
        out = self._padded_at_end(
            packing.pack(x), packing.mask if needs_mask else None, caches, context
        )
        return packing.unpack(out)

    def new_caches(self, capacity: int) -> list[LayerCache]:
        """Empty caches for rows of up to `capacity` tokens. The first call takes the prompt."""
        if self.positions:
            self.positions.check_length(capacity)
        return [LayerCache(capacity) for _ in self.layers]

    def _all_attention(self, ability: str) -> bool:
        """Whether every attention layer declares `ability`, such as "can_cache"."""
        blocks: Any = self.layers
        return all(getattr(getattr(b.f, "layer", b.f), ability, False) for b in blocks)

    def _can_cache(self) -> bool:
        return self._is_position_wise and self._all_attention("can_cache")

    def _can_slice(self) -> bool:
        return self.config.causal and self._is_position_wise and self._all_attention("can_slice")

    def _check_sliceable(self) -> None:
        if not self._all_attention("can_slice"):
            raise ConfigError(
                "model.slice_len needs attention that declares can_slice. Of our kinds only delta, "
                f"favor and local do, as in model=delta; this model has {self.config.pattern}."
            )
        if not self._is_position_wise:
            raise ConfigError(
                f"model.slice_len needs a feed-forward layer that declares position_wise, which "
                f"{self.config.feed_forward} does not; set it to null."
            )

    @undoing
    def _on_shard(
        self, x: Tensor, mask: Tensor | None, shard: SequenceShard, carries: Any, context: dict
    ) -> Tensor:
        """`x` is this rank's shard. `mask` is of the whole rows, whose padding is at the end."""
        if self.positions:
            start = carries[0].start if carries else 0
            self.positions.check_length(start + shard.length)
            places = torch.arange(shard.start, shard.start + shard.size, device=x.device)
            x = x + self.positions(start + places.clamp(max=shard.length - 1))
        if self.training and self._is_random():
            defer(setattr, self.layers, "_skips", self.layers._skips)
            self.layers._skips = self.layers._draw_skips()  # while the ranks' generators agree
            shard.draw_apart(x.device)
        mask = None if self.config.causal else mask
        f_kwargs = [{"mask": mask, "cache": c} for c in carries or [shard] * len(self.layers)]
        return self.norm(self.layers(x, f_kwargs, context or None))

    def _is_random(self) -> bool:
        in_modules = any(isinstance(m, nn.Dropout) and m.p for m in self.modules())
        has_noise = "delta" in self.config.pattern and self.config.gate_noise > 0
        return in_modules or self.config.attn_dropout > 0 or has_noise

    def _read(self, name: str) -> Any:
        return getattr(self.layers if hasattr(self.layers, name) else self.config, name)

    def _adjust(self, name: str, value: Any) -> None:
        if name == "slice_len" and value:
            self._check_sliceable()
        super()._adjust(name, value)
        if hasattr(self.layers, name):
            setattr(self.layers, name, value)

    def _with_documents(self, x: Tensor, mask: Tensor | None, ids: Tensor) -> Tensor:
        check_documents(ids, x.shape[:2])
        if self._takes_packed(x):
            return self._with_packed(x, mask, ids)
        # A user's layer may take a mean over its positions, or look ahead without a mask.
        is_trusted = all(
            layer.is_trusted for layer in self.modules() if isinstance(layer, Sublayer)
        )
        documents, x = (
            find_documents(ids, mask, likeness=None if is_trusted else 1),
            zero_padding(x, mask),
        )
        if self.positions:
            self.positions.check_length(documents.masks[0].shape[1])
            x = x + self.positions(documents.positions)
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        f_kwargs = {"documents": documents, "mask": None if self.config.causal else real}
        g_kwargs = None if self._is_position_wise else {"documents": documents}
        return zero_padding(self.norm(self.layers(x, f_kwargs, g_kwargs)), mask)

    def _takes_packed(self, x: Tensor) -> bool:
        """A table of positions limits each document, whose length only the host could check."""
        fits = not self.positions or x.shape[1] <= self.positions.max_len
        is_able = self._is_position_wise and self._all_attention("can_pack")
        return fits and is_able and runs_triton(x.device)

    def _with_packed(self, x: Tensor, mask: Tensor | None, ids: Tensor) -> Tensor:
        if packing := None if mask is None else Packing(mask):
            x, ids, mask = packing.pack(x), packing.pack(ids), packing.mask
        packed = Packed.of(ids, mask)
        if self.positions:
            x = x + self.positions(packed.positions)
        out = self.norm(self.layers(x, {"cache": packed}))
        return packing.unpack(out) if packing else out

    def _padded_at_end(
        self, x: Tensor, mask: Tensor | None, caches: Sequence | None, context: dict
    ) -> Tensor:
        if self._sequence_group is not None and not caches:
            shard = SequenceShard(self._sequence_group, x.shape[1])
            return shard.gather(self._on_shard(shard.cut(x), mask, shard, None, context))
        if caches and isinstance(caches[0], Carry) and caches[0].shard:
            return self._on_shard(x, None, caches[0].shard, caches, context)
        start = None  # of this slice, or each row's next position while decoding
        if caches:
            start = caches[0].start if isinstance(caches[0], Carry) else caches[0].lengths
        if self.positions:
            self.positions.check_length(x.shape[1] + (start if isinstance(start, int) else 0))
            first = start[:, None] if isinstance(start, Tensor) else start or 0
            x = x + self.positions(first + torch.arange(x.shape[1], device=x.device))
        own = [{"cache": cache} for cache in caches] if caches else [{}] * len(self.layers)
        g_kwargs = [context | kwargs for kwargs in own] if context else None
        out = self.norm(self.layers(x, [{"mask": mask} | kwargs for kwargs in own], g_kwargs))
        if caches and isinstance(caches[0], LayerCache):  # so that users' layers need not count
            new = (
                torch.full((len(x),), x.shape[1], device=x.device) if mask is None else mask.sum(1)
            )
            lengths = new if start is None else start + new
            for cache in caches:
                cache.lengths = lengths
        return out


class Reformer(Stack):
    """A reversible stack of LSH and local attention, without embeddings or an output layer.

    It maps `[batch, length, dim]` to the same shape.

    Args:
        dim: The width of the input and the output.
        depth: The number of reversible blocks.
        heads: The number of attention heads.
        **options: The model's other settings. `ModelConfig` explains each.

    Examples:
        >>> stack = revformer.Reformer(dim=64, depth=2, heads=2, causal=False)
        >>> stack(torch.randn(2, 100, 64)).shape
        torch.Size([2, 100, 64])
    """

    def __init__(
        self, dim: int = 512, depth: int = 6, heads: int = 8, **options: Unpack[StackOptions]
    ) -> None:
        settings = {**REFORMER, **options}
        super().__init__(ModelConfig.from_options(dim=dim, depth=depth, heads=heads, **settings))


class Performer(Stack):
    """A reversible stack of FAVOR+ and local attention, without embeddings or an output layer.

    It maps `[batch, length, dim]` to the same shape.

    Args:
        dim: The width of the input and the output.
        depth: The number of reversible blocks.
        heads: The number of attention heads.
        **options: The model's other settings. `ModelConfig` explains each.

    Examples:
        >>> stack = revformer.Performer(dim=64, depth=2, heads=2, causal=False)
        >>> stack(torch.randn(2, 100, 64)).shape
        torch.Size([2, 100, 64])
    """

    def __init__(
        self, dim: int = 512, depth: int = 6, heads: int = 8, **options: Unpack[StackOptions]
    ) -> None:
        settings = {**PERFORMER, **options}
        super().__init__(ModelConfig.from_options(dim=dim, depth=depth, heads=heads, **settings))


def _absolute_positions(config: ModelConfig) -> AbsolutePositions | None:
    max_len = config.max_len or DEFAULT_MAX_LEN
    if config.positions == "axial":
        shape = config.axial_shape or default_axial_shape(max_len)
        return AbsolutePositions(config.dim, shape, config.embedding_std)
    if config.positions == "learned":
        return AbsolutePositions(config.dim, [max_len], config.embedding_std)
    return None
