"""What all kinds of self-attention share."""

from collections.abc import Iterable
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.attention.padding import Packing, as_mask
from revformer.errors import InputError, UnsupportedError, require_at_least, require_probability
from revformer.kernels.layout import zero_padding
from revformer.kernels.linear import linear, linears
from revformer.models.caches import Carry, LayerCache, RecentKeys
from revformer.models.config import ModelConfig, check_heads
from revformer.models.convolution import ShortConvolution
from revformer.models.documents import Packed
from revformer.models.positions import rotate
from revformer.models.sequence_shard import SequenceShard
from revformer.reversible.replay.recipes import rebuildable


class SelfAttention(nn.Module):
    """The base class of attention layers: it adds projections, rotary positions and padding.

    It maps `[batch, length, dim]` to the same shape. A subclass defines `attend`, which works on
    whole sequences, and may offer more:

    - If it can continue from a state that earlier tokens have left, it defines `step` instead. It
      then has a cache for generation, and trains in slices.
    - If its state grows with the length, `remember` and `attend_next` give it a cache.
    - A subclass that redefines `attend` inherits neither, since they would compute its parent's
      attention. `can_cache = True` or `can_slice = True` says that they still apply.
    - `can_split = True` says that it treats all heads alike, so ranks may share them out.
    - `attend_packed` keeps documents apart on a GPU without a sync.

    Args:
        dim: The width of the input and the output.
        heads: The number of heads.
        head_dim: The size of a head; `dim // heads` by default.
        causal: Whether a token sees only earlier ones.
        rotary: Whether queries and keys get rotary positions.
        conv_taps: The width of a depthwise convolution before the projections, or 0 for none.
        attn_dropout: Dropout on the attention weights.

    Examples:
        >>> class Plain(revformer.SelfAttention):
        ...     def attend(self, heads, mask, dropout):
        ...         return F.scaled_dot_product_attention(*heads, is_causal=True)
        >>> Plain(64, heads=2)(torch.randn(2, 100, 64)).shape
        torch.Size([2, 100, 64])
    """

    projections = 3  # queries, keys and values
    can_cache = can_slice = can_split = can_pack = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)

        def is_vouched_for(flag: str, methods: set[str], changes: set[str]) -> bool:
            """Going up from this class, whether the ability comes before a change to it."""
            for names in map(vars, cls.__mro__):
                if flag in names:
                    return names[flag]
                if names.keys() & (methods | changes):
                    return bool(names.keys() & methods)
            return False

        cls.can_cache = is_vouched_for(
            "can_cache", {"step", "remember", "attend_next"}, {"attend", "forward"}
        )
        arguments = signature(cls.forward).parameters.values()
        takes_carry = any(a.name == "cache" or a.kind is a.VAR_KEYWORD for a in arguments)
        cls.can_slice = takes_carry and is_vouched_for("can_slice", {"step"}, {"attend"})
        cls.can_split = takes_carry and is_vouched_for("can_split", set(), {"attend", "forward"})
        cls.can_pack = is_vouched_for("can_pack", {"attend_packed"}, {"attend", "step", "forward"})

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        head_dim: int | None = None,
        causal: bool = True,
        rotary: bool = True,
        conv_taps: int = 0,
        attn_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        require_at_least(1, dim=dim, heads=heads, head_dim=head_dim)
        require_probability(attn_dropout=attn_dropout)
        self.dim, self.heads, self.head_dim = dim, heads, check_heads(dim, heads, head_dim, rotary)
        self.causal, self.rotary, self.attn_dropout = causal, rotary, attn_dropout
        self.conv = ShortConvolution(dim, conv_taps, causal) if conv_taps else None
        inner = heads * self.head_dim
        self.inputs = nn.ModuleList(
            nn.Linear(dim, inner, bias=False) for _ in range(self.projections)
        )
        self.output = nn.Linear(inner, dim, bias=False)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        cache: LayerCache | Carry | SequenceShard | Packed | None = None,
    ) -> Tensor:
        """`mask` is [batch, length], True at real tokens. The output at padding is zero."""
        check_embeddings(x, self.dim)
        if isinstance(cache, Packed):
            heads = self._project(self.conv(x, None, cache.starts) if self.conv else x, cache)
            return linear(self.output, join_heads(self.attend_packed(heads, cache, self._dropout)))
        if isinstance(cache, SequenceShard):
            return self._shard(x, mask, cache, None)
        if isinstance(cache, Carry):
            return (
                self._shard(x, None, cache.shard, cache) if cache.shard else self._slice(x, cache)
            )
        if cache is not None and cache.lengths is not None:
            return self._next_token(x, cache, cache.lengths)
        if (mask := as_mask(mask, x.shape[:2])) is None:
            return self._sequence(x, None, cache)
        packing = Packing(mask)
        return packing.unpack(self._sequence(packing.pack(x), packing.mask, cache))

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        """`heads` are the projections, each [batch, heads, length, head_dim]."""
        return self.step(heads, Carry(0, {}, {}), mask, dropout)

    def attend_packed(self, heads: list[Tensor], packed: Packed, dropout: float) -> Tensor:
        """`attend`, within each of the documents that the rows hold."""
        raise UnsupportedError(f"{type(self).__name__} sets can_pack, so it needs `attend_packed`.")

    def step(
        self, heads: list[Tensor], carry: Carry, mask: Tensor | None, dropout: float
    ) -> Tensor:
        """Attend on from `carry.before`, and leave in `carry.after` what later tokens need."""
        raise UnsupportedError(f"{type(self).__name__} needs a method `attend` or `step`.")

    def remember(self, heads: list[Tensor], lengths: Tensor, capacity: int) -> Any:
        """The memory of a prompt whose rows have these `lengths`, for `attend_next`."""
        mask = torch.arange(heads[0].shape[2], device=lengths.device) < lengths[:, None]
        self.step(heads, carry := Carry(0, {}, {}), mask, 0.0)
        return carry.after

    def attend_next(self, heads: list[Tensor], cache: LayerCache) -> Tensor:
        carry = Carry(0, cache.memory, {})
        out, cache.memory = self.step(heads, carry, None, 0.0), carry.after
        return out

    def _sequence(self, x: Tensor, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        heads = self._project(self.conv(x) if self.conv else x, 0)
        if cache is not None:
            lengths = torch.full((len(x),), x.shape[1], device=x.device)
            cache.lengths = lengths = lengths if mask is None else mask.sum(1)
            cache.memory = self.remember(heads, lengths, cache.capacity)
            if self.conv:
                latest = lengths[:, None] + torch.arange(self.conv.before, device=x.device)
                padded = F.pad(x, (0, 0, self.conv.before, 0))
                cache.recent = padded.take_along_dim(latest[..., None], 1)
        # The padding stands at the end by now, where causality hides it.
        out = self.attend(heads, None if self.causal else mask, self._dropout)
        return linear(self.output, join_heads(out))

    def _slice(self, x: Tensor, carry: Carry) -> Tensor:
        if self.conv:
            x = self.conv(x, carry.pass_tail(f"{type(self).__name__}.x", x, self.conv.before, 1))
        out = self.step(self._project(x, carry.start), carry, None, self._dropout)
        return linear(self.output, join_heads(out))

    def _shard(
        self, x: Tensor, mask: Tensor | None, shard: SequenceShard, carry: Carry | None
    ) -> Tensor:
        """`mask` is that of the whole sequences, with their padding at the end."""
        if self.conv and (taps := len(self.conv.weight)) > 1:
            if not self.causal:
                real = x.new_ones(len(x), shard.length, dtype=torch.bool) if mask is None else mask
                x = rebuildable(zero_padding, x, shard.cut(real))
            reach = self.conv.before, taps - 1 - self.conv.before
            edges = shard.neighbours(x, *reach, carry, f"{type(self).__name__}.x")
            x = self.conv(rebuildable(_between, x, *edges)).narrow(1, self.conv.before, x.shape[1])
        elif self.conv:
            x = self.conv(x)
        heads = self._project(x, shard.start + (carry.start if carry else 0))
        del x
        for number in range(len(heads)):  # one at a time, to hold fewer
            heads[number] = shard.to_heads(heads[number])
        if carry:
            out = self.step(heads, carry, None, self._dropout)
        else:
            out = self.attend(heads, mask, self._dropout)
        return linear(self.output, join_heads(shard.from_heads(out)))

    @property
    def _dropout(self) -> float:
        return self.attn_dropout if self.training else 0.0

    def _next_token(self, x: Tensor, cache: LayerCache, lengths: Tensor) -> Tensor:
        if self.conv and cache.recent is not None:
            window = torch.cat([cache.recent, x], 1)
            x, cache.recent = (window * self.conv.weight).sum(1, keepdim=True), window[:, 1:]
        out = self.attend_next(self._project(x, lengths[:, None]), cache)
        cache.lengths = lengths + 1
        return linear(self.output, join_heads(out))

    def _project(self, x: Tensor, positions: Tensor | Packed | int) -> list[Tensor]:
        heads = self._as_heads(linears([*self.inputs], x), positions)
        if x.is_cpu:
            return heads
        # Copied where they are views, which would keep a joint projection alive.
        return [head.transpose(1, 2).contiguous().transpose(1, 2) for head in heads]

    def _as_heads(
        self, projections: Iterable[Tensor], positions: Tensor | Packed | int
    ) -> list[Tensor]:
        heads: list[Tensor] = []
        for head in map(split_heads, projections, [self.heads] * self.projections):
            is_value = len(heads) == self.projections - 1
            heads.append(rotate(head, positions) if self.rotary and not is_value else head)
            del head  # before the next one is made
        return heads


class SoftmaxAttention(SelfAttention):
    """Its cache holds the keys and the values that a token may still see."""

    def remember(self, heads: list[Tensor], lengths: Tensor, capacity: int) -> Any:
        return RecentKeys(heads[1], heads[2], lengths, capacity)

    def attend_next(self, heads: list[Tensor], cache: LayerCache) -> Tensor:
        return cache.memory.attend(*heads, cache.lengths)


def _between(x: Tensor, earlier: Tensor, later: Tensor) -> Tensor:
    return torch.cat([earlier, x, later], 1)


def shared_options(config: ModelConfig) -> dict[str, Any]:
    """The arguments of `SelfAttention`, as a model's settings give them."""
    return {
        "dim": config.dim,
        "heads": config.heads,
        "head_dim": config.head_dim,
        "causal": config.causal,
        "rotary": config.positions == "rotary",
        "conv_taps": config.conv_taps,
        "attn_dropout": config.attn_dropout,
    }


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def check_embeddings(x: Tensor, dim: int) -> None:
    if x.dim() != 3 or x.shape[2] != dim or x.numel() == 0:
        raise InputError(f"The input has shape {tuple(x.shape)}; pass [batch, length, {dim}].")
