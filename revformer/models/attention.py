"""Attention layers: [batch, length, dim] in and out, on embeddings of any kind."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.attention.favor import draw_features, favor_attention, favor_scan
from revformer.attention.full import cross_attention, full_attention
from revformer.attention.local import local_attention
from revformer.attention.lsh import default_n_buckets, draw_rotations, lsh_attention, lsh_band
from revformer.attention.padding import Packing, as_mask
from revformer.errors import require_at_least, require_choice, require_probability
from revformer.kernels.favor.spec import FEATURE_MAPS, RunningSums
from revformer.kernels.hashing import hash_buckets
from revformer.kernels.hashing.spec import bucket_factors
from revformer.kernels.layout import zero_padding
from revformer.models.caches import Carry, KeysByBucket, LayerCache, RecentKeys
from revformer.models.config import DEFAULT_MAX_LEN, check_heads
from revformer.models.convolution import ShortConvolution
from revformer.models.layers import Linear
from revformer.models.positions import rotate
from revformer.torch_private import never_compiled


class SelfAttention(nn.Module):
    """What all kinds share: a short convolution, projections, rotary positions and padding.

    Args:
        head_dim: `dim // heads` by default.
        rotary: Whether queries and keys carry rotary positions.
        conv_taps: The width of a depthwise convolution before the projections; 0 for none.
    """

    projections = 3  # queries, keys and values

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
        self.inputs = nn.ModuleList(Linear(dim, inner, bias=False) for _ in range(self.projections))
        self.output = Linear(inner, dim, bias=False)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, cache: LayerCache | Carry | None = None
    ) -> Tensor:
        """`mask` is [batch, length], True at real tokens. The output at padding is zero."""
        check_embeddings(x, self.dim)
        if isinstance(cache, Carry):
            return self._slice(x, cache)
        if cache is not None and cache.lengths is not None:
            return self._next_token(x, cache, cache.lengths)
        if (mask := as_mask(mask, x.shape[:2])) is None:
            return self._sequence(x, None, cache)
        packing = Packing(mask)
        return packing.unpack(self._sequence(packing.pack(x), packing.mask, cache))

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        raise NotImplementedError

    def attend_slice(self, heads: list[Tensor], carry: Carry, dropout: float) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} needs all earlier tokens at once.")

    def remember(self, heads: list[Tensor], lengths: Tensor, capacity: int) -> Any:
        """Build the memory of a prompt, for `attend_next`."""
        return RecentKeys(heads[1], heads[2], lengths, capacity)

    def attend_next(self, heads: list[Tensor], cache: LayerCache) -> Tensor:
        return cache.memory.attend(*heads, cache.lengths)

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
        dropout = self.attn_dropout if self.training else 0.0
        # The padding stands at the end by now, where causality hides it.
        return self.output(join_heads(self.attend(heads, None if self.causal else mask, dropout)))

    def _slice(self, x: Tensor, carry: Carry) -> Tensor:
        if self.conv:
            earlier = carry.pass_tail(f"{type(self).__name__}.x", x, self.conv.before, 1)
            x = self.conv(x, earlier)
        dropout = self.attn_dropout if self.training else 0.0
        out = self.attend_slice(self._project(x, carry.start), carry, dropout)
        return self.output(join_heads(out))

    def _next_token(self, x: Tensor, cache: LayerCache, lengths: Tensor) -> Tensor:
        if self.conv and cache.recent is not None:
            window = torch.cat([cache.recent, x], 1)
            x, cache.recent = (window * self.conv.weight).sum(1, keepdim=True), window[:, 1:]
        out = self.attend_next(self._project(x, lengths[:, None]), cache)
        cache.lengths = lengths + 1
        return self.output(join_heads(out))

    def _project(self, x: Tensor, positions: Tensor | int) -> list[Tensor]:
        heads = []
        for number, linear in enumerate(self.inputs, 1):  # one at a time, to hold fewer
            heads.append(split_heads(linear(x), self.heads))
            if self.rotary and number < self.projections:
                heads[-1] = rotate(heads[-1], positions)
        return heads


class FullAttention(SelfAttention):
    """Softmax attention to every token."""

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        return full_attention(*heads, causal=self.causal, mask=mask, dropout=dropout)


class LocalAttention(SelfAttention):
    """Softmax attention to the tokens less than `window` away."""

    def __init__(self, dim: int, heads: int = 8, *, window: int = 128, **options: Any) -> None:
        super().__init__(dim, heads, **options)
        require_at_least(1, window=window)
        self.window = window

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        return local_attention(
            *heads, window=self.window, causal=self.causal, mask=mask, dropout=dropout
        )

    def attend_slice(self, heads: list[Tensor], carry: Carry, dropout: float) -> Tensor:
        q, k, v = heads
        keys = carry.pass_tail("keys", k, self.window - 1, 2)
        values = carry.pass_tail("values", v, self.window - 1, 2)
        if keys is None or values is None:
            return self.attend(heads, None, dropout)
        pairs = (torch.zeros_like(keys), q), (keys, k), (values, v)
        joined = [torch.cat([x.transpose(1, 2) for x in pair], 1).transpose(1, 2) for pair in pairs]
        return self.attend(joined, None, dropout)[:, :, keys.shape[2] :]

    def remember(self, heads: list[Tensor], lengths: Tensor, capacity: int) -> Any:
        return super().remember(heads, lengths, min(self.window, capacity))


class LSHAttention(SelfAttention):
    """Reformer attention. Rotations are fresh in training, and fixed by `seed` in evaluation.

    `n_buckets` follows from `max_len` by default, never from the length of an input.
    """

    projections = 2  # shared queries and keys, and values

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        n_hashes: int = 4,
        bucket_size: int = 64,
        n_buckets: int | None = None,
        max_len: int = DEFAULT_MAX_LEN,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(dim, heads, **options)
        require_at_least(1, n_hashes=n_hashes, bucket_size=bucket_size, max_len=max_len)
        self.n_hashes, self.bucket_size, self.seed = n_hashes, bucket_size, seed
        self.n_buckets = default_n_buckets(max_len, bucket_size) if n_buckets is None else n_buckets
        bucket_factors(self.n_buckets)

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        qk, v = heads
        return lsh_attention(
            qk,
            v,
            hash_buckets(qk, self._rotations(qk.device), self.n_buckets),
            n_buckets=self.n_buckets,
            bucket_size=self.bucket_size,
            causal=self.causal,
            mask=mask,
            dropout=dropout,
        )

    def remember(self, heads: list[Tensor], lengths: Tensor, capacity: int) -> Any:
        qk, v = heads
        rotations = self._rotations(qk.device)
        buckets = hash_buckets(qk, rotations, self.n_buckets)
        window = lsh_band(self.n_buckets, self.bucket_size, causal=True).before
        return rotations, KeysByBucket(qk, v, buckets, lengths, capacity, self.n_buckets, window)

    def attend_next(self, heads: list[Tensor], cache: LayerCache) -> Tensor:
        (qk, v), (rotations, keys) = heads, cache.memory
        return keys.attend(qk, v, hash_buckets(qk, rotations, self.n_buckets), cache.lengths)

    @never_compiled
    def _rotations(self, device: torch.device) -> Tensor:
        seed = None if self.training else self.seed
        return draw_rotations(
            self.n_hashes, self.n_buckets, self.head_dim, seed=seed, device=device
        )


class FavorAttention(SelfAttention):
    """Performer attention. Its features change only through `redraw_features`."""

    features: Tensor

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        n_features: int = 256,
        feature_map: str = "softmax",
        redraw_every: int = 1000,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(dim, heads, **options)
        require_at_least(1, n_features=n_features)
        require_at_least(0, redraw_every=redraw_every)
        require_choice(FEATURE_MAPS, feature_map=feature_map)
        self.n_features, self.feature_map = n_features, feature_map
        self.redraw_every, self.seed = redraw_every, seed
        self._draw: int | None = None
        self.register_buffer("features", torch.empty(0))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._take_draw(0)

    def redraw(self, step: int) -> None:
        if self.redraw_every and step // self.redraw_every != self._draw:
            self._take_draw(step // self.redraw_every)

    def _take_draw(self, draw: int) -> None:
        seed = np.random.SeedSequence([self.seed, draw]).generate_state(1).item()
        generator = torch.Generator().manual_seed(seed)
        # A new tensor: a graph that awaits its backward pass still needs the old one.
        self.features = draw_features(self.n_features, self.head_dim, generator).to(self.features)
        self._draw = None if self.features.is_meta else draw

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        q, k, v = heads
        return favor_attention(
            q,
            k,
            v,
            self.features,
            feature_map=self.feature_map,
            causal=self.causal,
            mask=mask,
            dropout=dropout,
        )

    def attend_slice(self, heads: list[Tensor], carry: Carry, dropout: float) -> Tensor:
        q, k, v = heads
        state = (
            RunningSums(carry.before["sums"], carry.before["log_scale"])
            if "sums" in carry.before
            else None
        )
        out, state = favor_scan(q, k, v, self.features, self.feature_map, None, state, dropout)
        carry.after.update(state._asdict())
        return out

    def remember(self, heads: list[Tensor], lengths: Tensor, capacity: int) -> Any:
        q, k, v = heads
        mask = torch.arange(q.shape[2], device=q.device) < lengths[:, None]
        return favor_scan(q, k, v, self.features, self.feature_map, mask)[1]

    def attend_next(self, heads: list[Tensor], cache: LayerCache) -> Tensor:
        q, k, v = heads
        out, cache.memory = favor_scan(q, k, v, self.features, self.feature_map, None, cache.memory)
        return out

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._draw = None  # the loaded features may be of any draw


class WithLocalHeads(nn.Module):
    """The sum of a global layer and a local one, which is one layer with heads of both kinds."""

    def __init__(self, far: SelfAttention, near: LocalAttention) -> None:
        super().__init__()
        self.far, self.near = far, near

    def forward(
        self, x: Tensor, mask: Tensor | None = None, cache: LayerCache | Carry | None = None
    ) -> Tensor:
        if isinstance(cache, Carry):  # the two kinds leave their tensors under different names
            return self.far(x, mask, cache) + self.near(x, mask, cache)
        if cache is not None and cache.beside is None:
            cache.beside = LayerCache(cache.capacity)
        return self.far(x, mask, cache) + self.near(x, mask, cache and cache.beside)


class CrossAttention(nn.Module):
    """Softmax attention from each token of `x` to all real tokens of `context`."""

    def __init__(
        self, dim: int, heads: int = 8, *, head_dim: int | None = None, attn_dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.heads, self.attn_dropout = heads, attn_dropout
        inner = heads * check_heads(dim, heads, head_dim, rotary=False)
        self.query, self.key, self.value = (Linear(dim, inner, bias=False) for _ in range(3))
        self.output = Linear(inner, dim, bias=False)

    def forward(
        self,
        x: Tensor,
        context: Tensor,
        context_mask: Tensor | None = None,
        cache: LayerCache | None = None,
    ) -> Tensor:
        context_mask = as_mask(context_mask, context.shape[:2])
        if cache is not None and cache.context is not None:
            k, v = cache.context
        else:
            context = zero_padding(context, context_mask)
            k, v = (split_heads(linear(context), self.heads) for linear in (self.key, self.value))
            if cache is not None:
                cache.context = k, v
        dropout = self.attn_dropout if self.training else 0.0
        out = cross_attention(split_heads(self.query(x), self.heads), k, v, context_mask, dropout)
        return self.output(join_heads(out))


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def redraw_features(model: nn.Module, step: int) -> None:
    """Give every FAVOR+ layer in `model` the features of optimizer step `step`.

    Call it before each step. The features depend only on the layer and on
    `step // redraw_every`, so all ranks agree, and so does a resumed run.
    """
    for module in model.modules():
        if isinstance(module, FavorAttention):
            module.redraw(step)


def check_embeddings(x: Tensor, dim: int) -> None:
    if x.dim() != 3 or x.shape[2] != dim or x.numel() == 0:
        raise ValueError(f"The input has shape {tuple(x.shape)}; pass [batch, length, {dim}].")
