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
    """The settings of a model: the `model.*` keys, and the keyword arguments of the model classes.

    None stands for a value that is derived from others. A built model has its settings as `config`.

    Examples:
        >>> revformer.ReformerLM(dim=64, depth=2, heads=2).config.pattern
        ['lsh', 'local']
    """

    _prefix = "model."

    vocab_size: int | None = setting(None, replace(_DERIVED_LENGTH, of_task=True))
    """The number of token ids. By default it follows from the tokenizer and the task."""
    dim: int = setting(512, _WIDTH)
    """The width of the model."""
    depth: int = setting(6, Rules(least=1, most=10_000))
    """The number of reversible blocks."""
    heads: int = setting(8, _WIDTH)
    """The number of attention heads."""
    head_dim: int | None = setting(None, Rules(least=1, most=2**16))
    """The size of a head; `dim / heads` by default."""
    max_len: int | None = setting(None, _DERIVED_LENGTH)
    """The length for which LSH's buckets and learned positions are sized. By default it is
    `data.seq_len`, or 4096 in Python.
    """
    causal: bool = setting(True, Rules(of_task=True))
    """Whether a token sees only earlier ones. Each task sets this."""
    pattern: list[str] = setting(["lsh"])
    """The kinds of attention, repeated over the layers: `delta`, `lsh`, `favor`, `local`, `full`,
    or one that you have registered.
    """
    tie_layers: bool = False
    """Whether all repeats of the pattern share their weights."""

    positions: str = setting("rotary", Rules(choices=("rotary", "axial", "learned", "none")))
    """How the model knows positions. Images and short arrays get `learned`."""
    axial_shape: list[int] | None = None
    """The two sizes of axial positions; nearly square by default."""
    embedding_std: float = setting(1.0, Rules(least=0))
    """The standard deviation of the embeddings at the start."""
    conv_taps: int = setting(3, Rules(least=0, most=2**16))
    """The width of the convolution before attention, or 0 for none."""
    ff_dim: int | None = setting(None, Rules(least=1, most=2**22))
    """The width of the feed-forward layers; `4 * dim` by default. SwiGLU gets two thirds of it."""
    activation: str = setting("swiglu", Rules(choices=("gelu", "swiglu", "relu2")))
    """The activation function of the feed-forward layers."""
    dropout: float = setting(0.0, _PROBABILITY)
    """Dropout on the output of each sublayer."""
    attn_dropout: float = setting(0.0, _PROBABILITY)
    """Dropout on the attention weights."""
    layer_dropout: float = setting(0.0, _PROBABILITY)
    """The chance of skipping a whole block in training."""

    n_hashes: int = setting(4, Rules(least=1, most=256))
    """LSH's rounds of hashing. More rounds find more matches, and take more time."""
    bucket_size: int = setting(64, _LENGTH)
    """In LSH, a query sees the latest `1.5 * bucket_size` keys of its bucket."""
    n_buckets: int | None = setting(None, Rules(least=1, most=2**24))
    """LSH's number of buckets; `max_len / (2 * bucket_size)` by default."""
    n_features: int = setting(256, _WIDTH)
    """The number of random features of FAVOR+."""
    feature_map: str = setting("softmax", Rules(choices=FEATURE_MAPS))
    """The attention kernel that FAVOR+ estimates."""
    redraw_every: int = setting(0, Rules(least=0))
    """The steps between new draws of FAVOR+'s features, or 0 for never."""
    window: int = setting(128, Rules(least=1))
    """Local attention sees the tokens that are less than this far away."""
    local_heads: int = setting(0, Rules(least=0))
    """How many heads of each global layer are local instead."""

    memory: str = setting(
        "reversible", Rules(choices=STACK_MEMORY_MODES, resume="free", of_pretrained=True)
    )
    """What the model keeps for the backward pass. No choice changes a result."""
    memory_budget: str | None = setting(None, Rules(resume="free", of_pretrained=True))
    """The memory for activations under `memory=auto`, as in `8GB`. By default it is half of what is
    free.
    """
    slice_len: int | None = setting(None, Rules(least=1, resume="free", of_task=True))
    """Process a long sequence in slices of this many tokens, to save memory."""
    ff_chunks: int | None = setting(None, _CHUNKS)
    """The chunks of positions in a feed-forward layer; by size and budget by default."""
    loss_chunks: int | None = setting(None, _CHUNKS)
    """The chunks of positions in the loss; by size and budget by default."""
    fraction_bits: int = setting(18, Rules(least=0, most=30, resume="free"))
    """The streams hold multiples of `2**-fraction_bits`. One bit less doubles their range."""
    exact: bool = setting(True, Rules(resume="by request"))
    """False gives float streams, with unlimited range and approximate gradients."""

    feed_forward: str = "mlp"
    """The kind of feed-forward layer: `mlp`, or one that you have registered."""
    options: dict[str, Any] = setting({})
    """Settings for your own layers, as in `+model.options.experts=4`."""
    grow_buckets: bool | None = setting(None, Rules(is_derived=True))
    """Whether shorter rows get fewer LSH buckets in training. It is on with `data.start_len`."""
    gate_noise: float = setting(2.0, Rules(least=0))
    """The standard deviation of the noise on the delta rule's gates in training."""
    tie_embeddings: bool = setting(False, Rules(of_task=True))
    """Whether the input and output embeddings share their weights."""

    ngrams: list[int] = setting([])
    """The orders of n-gram embeddings, as in `[2,3]`."""
    ngram_rows: int | None = setting(None, _DERIVED_LENGTH)
    """The rows of each n-gram table; by `ngram_mib` and the size of the data by default."""
    ngram_mib: int = setting(64, Rules(least=1, most=2**20))
    """The most memory for all n-gram tables, in MiB."""
    ngram_dropout: float = setting(0.0, _PROBABILITY)
    """The chance that training leaves out an n-gram of a token."""

    template: list[int] = setting([], Rules(of_task=True))
    """For aligned variants of one sequence: the token that all have at each position, or -1 where
    the model reads. It follows from the data.
    """
    channels: int | None = setting(None, replace(_WIDTH, is_derived=True))
    """For a model of measurements, the numbers in one time step."""
    scaling: list[list[float]] | None = setting(None, Rules(is_derived=True))
    """The means and the standard deviations of those channels, from the training split."""
    input_window: int = setting(1, Rules(least=1, most=2**16))
    """The time steps that the input layer reads at once."""
    input_stride: int = setting(1, Rules(least=1, most=2**16))
    """The time steps by which that window moves."""
    input_noise: float = setting(0.0, Rules(least=0))
    """Noise on measurements in training, in standard deviations."""

    # The revision identifies the model, so its folder may move.
    pretrained: str | None = setting(
        None, replace(_PRETRAINED, is_path=True, may_be_a_name=True, resume="by request")
    )
    """The name on the Hugging Face hub, or the folder, of a model to fine-tune. Of the keys above,
    only `memory` and `memory_budget` apply to it.
    """
    revision: str | None = setting(None, replace(_PRETRAINED, is_text=True))
    """The commit of the pretrained model. A run records the one that it has used."""
    lora_rank: int | None = setting(None, replace(_PRETRAINED, least=1, most=2**16))
    """Train LoRA adapters of this rank, and freeze the pretrained weights."""
    base_dtype: str = setting(
        "auto", replace(_PRETRAINED, choices=("auto", "fp32", "bf16", *QUANTIZED), is_derived=True)
    )
    """The dtype of the frozen weights. `auto` is bf16 if they were saved in it and the run computes
    in it, and otherwise fp32.
    """
    weights: str = setting(
        "auto", replace(_PRETRAINED, choices=("auto", "memory", "disk"), resume="free")
    )
    """Where the frozen weights live. `auto` leaves them on disk if they would not fit in memory."""
    trained_tokens: list[int] | None = setting(
        None, replace(_PRETRAINED, of_task=True, is_derived=True, resume="free")
    )
    """Token ids whose embeddings train beside LoRA. By default, the chat template's tokens if the
    model has not learned them.
    """
    snapshots: int | None = setting(None, replace(_PRETRAINED, least=1, resume="free"))
    """How many layer inputs a pretrained model keeps under `memory=reversible`."""
    lora_alpha: float | None = setting(None, replace(_PRETRAINED, least=1e-6))
    """LoRA's scale is `lora_alpha / lora_rank`. By default it is twice the rank."""
    lora_targets: Any = setting(None, replace(_PRETRAINED, is_derived=True))
    """The layers that get adapters: a list such as `[q_proj,v_proj]`, a regular expression, or
    `all-linear`. By default, all that a text reaches in the repeated layers.
    """
    lora_options: dict[str, Any] = setting({}, _PRETRAINED)
    """Further settings for peft, as in `+model.lora_options.use_dora=true`."""
    fast_kernels: bool = setting(False, replace(_PRETRAINED, resume="by request"))
    """On a CPU, run a pretrained model on our kernels. This is on with `pretrained`."""
    head: str = setting("mean", replace(_PRETRAINED, choices=("mean", "native"), of_task=True))
    """A new head is transformers' own (`native`), or a linear layer on the hidden states or their
    mean. A run takes `native` if there is one.
    """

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
