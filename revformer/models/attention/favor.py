"""The kind `favor`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.attention.favor import draw_features, favor_attention, favor_scan
from revformer.errors import require_at_least, require_choice
from revformer.kernels.favor.spec import FEATURE_MAPS, RunningSums
from revformer.models.attention.base import SelfAttention, shared_options
from revformer.models.caches import Carry
from revformer.models.config import ModelConfig
from revformer.models.documents import Packed
from revformer.models.layers import trusted
from revformer.registry import register


@trusted
class FavorAttention(SelfAttention):
    """Performer attention (FAVOR+): an estimate of softmax attention, in linear time.

    It maps `[batch, length, dim]` to the same shape, and takes a `mask` that is true at real
    tokens.

    Args:
        dim: The width of the input and the output.
        heads: The number of heads.
        n_features: The number of random features. More give a closer estimate.
        feature_map: "softmax", or "relu" for the Performer's generalised attention.
        redraw_every: The steps between new features, which `redraw_features` draws. 0 is never.
        seed: Decides the features.
        head_dim: The size of a head; `dim // heads` by default.
        causal: Whether a token sees only earlier ones.
        rotary: Whether queries and keys get rotary positions.
        conv_taps: The width of a depthwise convolution before the projections, or 0 for none.
        attn_dropout: Dropout on the attention weights.

    Examples:
        >>> layer = revformer.FavorAttention(64, heads=2, n_features=32)
        >>> layer(torch.randn(2, 100, 64)).shape
        torch.Size([2, 100, 64])
    """

    features: Tensor
    can_split = True

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        n_features: int = 256,
        feature_map: str = "softmax",
        redraw_every: int = 0,
        seed: int = 0,
        head_dim: int | None = None,
        causal: bool = True,
        rotary: bool = True,
        conv_taps: int = 0,
        attn_dropout: float = 0.0,
    ) -> None:
        super().__init__(
            dim,
            heads,
            head_dim=head_dim,
            causal=causal,
            rotary=rotary,
            conv_taps=conv_taps,
            attn_dropout=attn_dropout,
        )
        require_at_least(1, n_features=n_features)
        require_at_least(0, redraw_every=redraw_every)
        require_choice(FEATURE_MAPS, feature_map=feature_map)
        self.n_features, self.feature_map = n_features, feature_map
        self.redraw_every, self.seed = redraw_every, seed
        self.can_pack &= self.causal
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

    def attend_packed(self, heads: list[Tensor], packed: Packed, dropout: float) -> Tensor:
        q, k, v = heads
        return favor_scan(
            q, k, v, self.features, self.feature_map, dropout=dropout, starts=packed.starts
        )[0]

    def step(
        self, heads: list[Tensor], carry: Carry, mask: Tensor | None, dropout: float
    ) -> Tensor:
        q, k, v = heads
        state = (
            RunningSums(*map(carry.before.__getitem__, RunningSums._fields))
            if "sums" in carry.before
            else None
        )
        out, state = favor_scan(q, k, v, self.features, self.feature_map, mask, state, dropout)
        carry.after.update(state._asdict())
        return out

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._draw = None  # the loaded features may be of any draw


def redraw_features(model: nn.Module, step: int) -> None:
    """Give every FAVOR+ layer in `model` the random features of an optimizer step.

    In your own loop, call it before each step. The features depend only on the layer and on `step
    // redraw_every`, so all ranks agree, and so does a resumed run.

    Args:
        model: Any module that has `FavorAttention` layers.
        step: The number of optimizer steps so far.

    Examples:
        >>> layer = revformer.FavorAttention(64, heads=2, redraw_every=1000)
        >>> revformer.redraw_features(layer, step=1000)
    """
    for module in model.modules():
        if isinstance(module, FavorAttention):
            module.redraw(step)


@register("attention", "favor")
def _build(config: ModelConfig, index: int) -> FavorAttention:
    return FavorAttention(
        n_features=config.n_features,
        feature_map=config.feature_map,
        redraw_every=config.redraw_every,
        seed=index,
        **shared_options(config),
    )
