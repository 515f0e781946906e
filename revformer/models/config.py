"""Every setting of a model. The constructors and the `model.*` keys share these names."""

import math
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from revformer.errors import (
    ConfigError,
    InputTypeError,
    require_at_least,
    require_choice,
    require_probability,
)
from revformer.kernels.favor.spec import FEATURE_MAPS
from revformer.kernels.hashing.spec import bucket_factors
from revformer.reversible.blocks import STACK_MEMORY_MODES
from revformer.reversible.budget import parse_budget
from revformer.reversible.streams import check_fraction_bits

ATTENTION_KINDS = ("lsh", "favor", "local", "full")
DEFAULT_MAX_LEN = 4096


@dataclass
class ModelConfig:
    """docs/configuration.md explains each field. None stands for a value derived from others."""

    vocab_size: int | None = None
    dim: int = 512
    depth: int = 6
    heads: int = 8
    head_dim: int | None = None
    max_len: int | None = None
    causal: bool = True
    pattern: list[str] = field(default_factory=lambda: ["lsh"])
    tie_layers: bool = False

    positions: str = "rotary"
    axial_shape: list[int] | None = None
    embedding_std: float = 1.0
    conv_taps: int = 3
    ff_dim: int | None = None
    activation: str = "swiglu"
    dropout: float = 0.0
    attn_dropout: float = 0.0
    layer_dropout: float = 0.0

    n_hashes: int = 4
    bucket_size: int = 64
    n_buckets: int | None = None
    n_features: int = 256
    feature_map: str = "softmax"
    redraw_every: int = 1000
    window: int = 128
    local_heads: int = 0

    memory: str = "reversible"
    memory_budget: str | None = None
    slice_len: int | None = None
    ff_chunks: int | None = None
    loss_chunks: int | None = None
    fraction_bits: int = 18
    exact: bool = True

    def __post_init__(self) -> None:
        self.pattern = [self.pattern] if isinstance(self.pattern, str) else list(self.pattern)
        sizes = (
            "vocab_size dim depth heads head_dim max_len ff_dim n_hashes bucket_size n_buckets "
            "n_features window slice_len ff_chunks loss_chunks"
        )
        require_at_least(1, **self._named(sizes))
        require_at_least(0, **self._named("embedding_std conv_taps redraw_every local_heads"))
        require_probability(**self._named("dropout attn_dropout layer_dropout"))
        require_choice(("rotary", "axial", "learned", "none"), **self._named("positions"))
        require_choice(("gelu", "swiglu", "relu2"), **self._named("activation"))
        require_choice(FEATURE_MAPS, **self._named("feature_map"))
        require_choice(STACK_MEMORY_MODES, **self._named("memory"))
        parse_budget(self.memory_budget, "model.memory_budget")
        for kind in self.pattern or ["[]"]:
            require_choice(ATTENTION_KINDS, **{"model.pattern": kind})
        check_fraction_bits(self.fraction_bits)
        bucket_factors(self.n_buckets or 1)
        check_heads(self.dim, self.heads, self.head_dim, self.positions == "rotary", "model.")
        if self.local_heads >= self.heads:
            raise ConfigError(
                f"model.local_heads={self.local_heads} leaves none of model.heads={self.heads} "
                "global; use fewer, or model.pattern=[local]."
            )
        if self.axial_shape is not None:
            self.axial_shape = shape = list(self.axial_shape)
            if len(shape) != 2 or min(shape) < 1 or math.prod(shape) < (self.max_len or 1):
                raise ConfigError(
                    f"model.axial_shape={shape} does not cover model.max_len={self.max_len}; give "
                    "two sizes whose product is at least that, or null to derive them."
                )
        if self.slice_len:
            self._check_sliceable()

    @classmethod
    def from_options(cls, **options: Any) -> "ModelConfig":
        names = [option.name for option in fields(cls)]
        for name in options.keys() - set(names):
            close = get_close_matches(name, names, n=1)
            hint = f"did you mean {close[0]}?" if close else f"use one of {', '.join(names)}."
            raise InputTypeError(f"{name} is no option of a model; {hint}")
        return cls(**options)

    def _check_sliceable(self) -> None:
        if not (self.causal and set(self.pattern) <= {"favor", "local"}):
            raise ConfigError(
                f"model.slice_len={self.slice_len} needs a causal model whose pattern has only "
                f"favor and local, such as model=performer; this one has pattern={self.pattern} "
                f"and causal={self.causal}."
            )
        if self.layer_dropout:
            raise ConfigError(
                "model.layer_dropout would skip other blocks in each slice; set it to 0, or "
                "model.slice_len to null."
            )

    def _named(self, names: str) -> dict[str, Any]:
        return {f"model.{name}": getattr(self, name) for name in names.split()}


def check_heads(dim: int, heads: int, head_dim: int | None, rotary: bool, prefix: str = "") -> int:
    """Return the size of a head."""
    if head_dim is None and dim % heads:
        below = dim // heads * heads
        nearest = " or ".join(f"dim={size}" for size in (below, below + heads) if size)
        raise ConfigError(
            f"{prefix}dim={dim} is not a multiple of {prefix}heads={heads}; use {nearest}."
        )
    head_dim = head_dim or dim // heads
    if rotary and head_dim < 2:
        raise ConfigError(
            f"Heads of size {head_dim} are too small for rotary positions; raise {prefix}dim or "
            f"lower {prefix}heads."
        )
    return head_dim
