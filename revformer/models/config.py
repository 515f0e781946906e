"""Every setting of a model. The constructors and the `model.*` keys share these names."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any

from revformer.errors import (
    ConfigError,
    InputTypeError,
    require_at_most,
    require_choice,
)
from revformer.kernels.favor.spec import FEATURE_MAPS
from revformer.kernels.hashing.spec import bucket_factors
from revformer.registry import find_part
from revformer.reversible.blocks import STACK_MEMORY_MODES
from revformer.reversible.budget import parse_budget
from revformer.settings import Rules, Section, setting

DEFAULT_MAX_LEN = 4096
QUANTIZED = "int8", "nf4"  # values of `base_dtype`
_LORA_TARGETS = "target_modules", "exclude_modules", "target_parameters"
# The settings of peft's `LoraConfig` that are allowed. Of its others, some change the base's
# weights, which an exported adapter would not, and some import modules, which no checkpoint may do.
_LORA_OPTIONS = (
    "lora_dropout", "use_dora", "use_rslora", "bias", "rank_pattern", "alpha_pattern",
    "modules_to_save", "layers_to_transform", "layers_pattern", "exclude_modules",
    "target_parameters",
)  # fmt: skip

# Limits that lie far above any real model, and refuse a slip of the finger at once.
_WIDTH = Rules(least=1, most=2**20)
_LENGTH = Rules(least=1, most=2**30)
_DERIVED_LENGTH = replace(_LENGTH, is_derived=True)
_PROBABILITY = Rules(is_probability=True)
_CHUNKS = Rules(least=1, most=2**30, resume="free")
_PRETRAINED = Rules(of_pretrained=True)


@dataclass
class ModelConfig(Section):
    """docs/configuration.md explains each field. None stands for a value derived from others."""

    _prefix = "model."

    vocab_size: int | None = setting(None, replace(_DERIVED_LENGTH, of_task=True))
    dim: int = setting(512, _WIDTH)
    depth: int = setting(6, Rules(least=1, most=10_000))
    heads: int = setting(8, _WIDTH)
    head_dim: int | None = setting(None, Rules(least=1, most=2**16))
    max_len: int | None = setting(None, _DERIVED_LENGTH)
    causal: bool = setting(True, Rules(of_task=True))
    pattern: list[str] = setting(["lsh"])
    tie_layers: bool = False

    positions: str = setting("rotary", Rules(choices=("rotary", "axial", "learned", "none")))
    axial_shape: list[int] | None = None
    embedding_std: float = setting(1.0, Rules(least=0))
    conv_taps: int = setting(3, Rules(least=0, most=2**16))
    ff_dim: int | None = setting(None, Rules(least=1, most=2**22))
    activation: str = setting("swiglu", Rules(choices=("gelu", "swiglu", "relu2")))
    dropout: float = setting(0.0, _PROBABILITY)
    attn_dropout: float = setting(0.0, _PROBABILITY)
    layer_dropout: float = setting(0.0, _PROBABILITY)

    n_hashes: int = setting(4, Rules(least=1, most=256))
    bucket_size: int = setting(64, _LENGTH)
    n_buckets: int | None = setting(None, Rules(least=1, most=2**24))
    n_features: int = setting(256, _WIDTH)
    feature_map: str = setting("softmax", Rules(choices=FEATURE_MAPS))
    redraw_every: int = setting(0, Rules(least=0))
    window: int = setting(128, Rules(least=1))
    local_heads: int = setting(0, Rules(least=0))

    memory: str = setting(
        "reversible", Rules(choices=STACK_MEMORY_MODES, resume="free", of_pretrained=True)
    )
    memory_budget: str | None = setting(None, Rules(resume="free", of_pretrained=True))
    slice_len: int | None = setting(None, Rules(least=1, resume="free", of_task=True))
    ff_chunks: int | None = setting(None, _CHUNKS)
    loss_chunks: int | None = setting(None, _CHUNKS)
    fraction_bits: int = setting(18, Rules(least=0, most=30, resume="free"))
    exact: bool = setting(True, Rules(resume="by request"))

    feed_forward: str = "mlp"
    options: dict[str, Any] = setting({})
    grow_buckets: bool | None = setting(None, Rules(is_derived=True))
    gate_noise: float = setting(2.0, Rules(least=0))
    tie_embeddings: bool = setting(False, Rules(of_task=True))

    ngrams: list[int] = setting([])
    ngram_rows: int | None = setting(None, _DERIVED_LENGTH)
    ngram_mib: int = setting(64, Rules(least=1, most=2**20))
    ngram_dropout: float = setting(0.0, _PROBABILITY)

    # Of the input of a model with a head.
    template: list[int] = setting([], Rules(of_task=True))
    channels: int | None = setting(None, replace(_WIDTH, is_derived=True))
    scaling: list[list[float]] | None = setting(None, Rules(is_derived=True))
    input_window: int = setting(1, Rules(least=1, most=2**16))
    input_stride: int = setting(1, Rules(least=1, most=2**16))
    input_noise: float = setting(0.0, Rules(least=0))

    # The revision identifies the model, so its folder may move.
    pretrained: str | None = setting(
        None, replace(_PRETRAINED, is_path=True, may_be_a_name=True, resume="by request")
    )
    revision: str | None = setting(None, replace(_PRETRAINED, is_text=True))
    lora_rank: int | None = setting(None, replace(_PRETRAINED, least=1, most=2**16))
    base_dtype: str = setting(
        "auto", replace(_PRETRAINED, choices=("auto", "fp32", "bf16", *QUANTIZED), is_derived=True)
    )
    weights: str = setting(
        "auto", replace(_PRETRAINED, choices=("auto", "memory", "disk"), resume="free")
    )
    trained_tokens: list[int] | None = setting(
        None, replace(_PRETRAINED, of_task=True, is_derived=True, resume="free")
    )
    snapshots: int | None = setting(None, replace(_PRETRAINED, least=1, resume="free"))
    lora_alpha: float | None = setting(None, replace(_PRETRAINED, least=1e-6))
    # A list of names, a regular expression, or peft's own settings for its targets.
    lora_targets: Any = setting(None, replace(_PRETRAINED, is_derived=True))
    lora_options: dict[str, Any] = setting({}, _PRETRAINED)
    fast_kernels: bool = setting(False, replace(_PRETRAINED, resume="by request"))
    head: str = setting("mean", replace(_PRETRAINED, choices=("mean", "native"), of_task=True))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pattern = [self.pattern] if isinstance(self.pattern, str) else list(self.pattern)
        for kind in self.pattern or ["[]"]:
            find_part("attention", kind, "model.pattern")
        find_part("feed_forward", self.feed_forward, "model.feed_forward")
        self.ngrams = _checked_orders(self.ngrams)
        parse_budget(self.memory_budget, "model.memory_budget")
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
            require_at_most(2**31, **{"The product of model.axial_shape": math.prod(shape)})
        if self.channels and (self.ngrams or self.template):
            raise ConfigError(
                "model.ngrams and model.template are for tokens, and this model reads numbers; "
                "unset them, or set data.numbers=tokens."
            )
        if self.input_window < self.input_stride:
            raise ConfigError(
                f"model.input_window={self.input_window} would skip steps at "
                f"model.input_stride={self.input_stride}; make it at least that."
            )
        if self.slice_len and not self.causal:
            raise ConfigError(
                f"model.slice_len={self.slice_len} needs a causal model; set it to null."
            )
        for name in "revision", "lora_rank", "snapshots":
            if getattr(self, name) and not self.pretrained:
                raise ConfigError(f"model.{name} has no effect without model.pretrained; unset it.")
        if self.base_dtype not in ("auto", "fp32") and not self.lora_rank:
            raise ConfigError(
                f"Small updates would be lost on {self.base_dtype} weights; use "
                f"model.base_dtype={self.base_dtype} only with model.lora_rank."
            )
        for name in "lora_alpha", "lora_targets", "lora_options":
            if getattr(self, name) not in (None, {}) and not self.lora_rank:
                raise ConfigError(f"model.{name} has no effect without model.lora_rank; set that.")
        if self.weights == "disk" and not self.lora_rank:
            raise ConfigError(
                "Only frozen weights can stay on disk; use model.weights=disk with model.lora_rank."
            )
        for name in self.lora_options:
            require_choice(_LORA_OPTIONS, **{"A key of model.lora_options": name})
        for name in self.lora_targets if isinstance(self.lora_targets, dict) else ():
            require_choice(_LORA_TARGETS, **{"A key of model.lora_targets": name})

    def count_ngram_rows(self, n_tokens: int | None = None) -> int:
        """Of each table: as many as fit `ngram_mib`, but no more than a corpus has tokens."""
        fitting = self.ngram_mib * 2**20 // (4 * self.dim * max(1, len(self.ngrams)))
        return self.ngram_rows or max(1, min(fitting, n_tokens or fitting))

    @classmethod
    def from_options(cls, **options: Any) -> "ModelConfig":
        names = [option.name for option in fields(cls)]
        for name in options.keys() - set(names):
            close = get_close_matches(name, names, n=1)
            hint = f"did you mean {close[0]}?" if close else f"use one of {', '.join(names)}."
            raise InputTypeError(f"{name} is no option of a model; {hint}")
        return cls(**options)


def _checked_orders(orders: Any) -> list[int]:
    is_list = isinstance(orders, Sequence) and all(n in range(2, 33) for n in orders)
    if not is_list or len(set(orders)) < len(orders):
        raise ConfigError(
            f"model.ngrams={orders} is not valid; give a list of distinct orders from 2 to 32, as "
            "in [2,3], or [] for none."
        )
    return [*map(int, orders)]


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
