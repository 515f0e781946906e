"""The keyword arguments of the model classes, in the form that editors and type checkers read."""

from collections.abc import Sequence
from typing import Any, TypedDict


class StackOptions(TypedDict, total=False):
    """The fields of `ModelConfig` that `Reformer` and `Performer` take as `**options`."""

    head_dim: int | None
    max_len: int | None
    causal: bool
    pattern: str | Sequence[str]
    tie_layers: bool
    positions: str
    axial_shape: Sequence[int] | None
    embedding_std: float
    conv_taps: int
    ff_dim: int | None
    activation: str
    dropout: float
    attn_dropout: float
    layer_dropout: float
    n_hashes: int
    bucket_size: int
    n_buckets: int | None
    n_features: int
    feature_map: str
    redraw_every: int
    window: int
    local_heads: int
    memory: str
    memory_budget: int | str | None
    slice_len: int | None
    ff_chunks: int | None
    loss_chunks: int | None
    fraction_bits: int
    exact: bool
    feed_forward: str
    options: dict[str, Any]
    grow_buckets: bool | None
    gate_noise: float
    tie_embeddings: bool
    ngrams: Sequence[int]
    ngram_rows: int | None
    ngram_mib: int
    ngram_dropout: float
    template: list[int]
    channels: int | None
    scaling: list[list[float]] | None
    input_window: int
    input_stride: int
    input_noise: float


class ModelOptions(StackOptions, total=False):
    """The keyword arguments of the model classes. `ModelConfig` explains each, and has its default.

    Examples:
        >>> small: revformer.ModelOptions = {"dim": 64, "depth": 2, "heads": 2}
        >>> model = revformer.PerformerLM(256, **small)
    """

    dim: int
    depth: int
    heads: int
