"""A pretrained model inside one of ours."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING, AutoModel

from revformer.errors import ConfigError, RevformerError
from revformer.hf.attention import keep_attention_fused
from revformer.hf.hub import Source, gist
from revformer.hf.lora import default_targets, with_lora
from revformer.hf.probes import outputs_of, probe_tokens
from revformer.hf.quantized import drop_unused_inputs, restore_layers_read_directly
from revformer.hf.weights import Kind, Placement, load_weights
from revformer.models.config import ModelConfig
from revformer.reversible.guards import Guarded


class Pretrained(Guarded, ABC):
    """`base` is the transformers or peft model. The state dict holds only what is trained.

    It is loaded to suit `placement`, unless a `base` is given to stand in for it.
    """

    tokenizer: Any  # attached by whoever builds or loads it
    defers_logits = True  # whether large ones exist only a tile at a time

    def __init__(
        self, config: ModelConfig, placement: Placement | None, kind: Kind, base: Any
    ) -> None:
        super().__init__()
        assert config.pretrained is not None
        self.config, self.kind, self.placement = config, kind, placement or Placement()
        self.source = Source.find(config.pretrained, config.revision)
        self.base, self._fresh_modules = (
            (base, []) if base else load_weights(self.source, config, self.placement, kind)
        )
        self.complete_settings(self.base.config)
        keep_attention_fused(self.base)
        drop_unused_inputs(self.base)
        self._require_text_alone()
        self._unsaved: set[str] = set()
        self.register_state_dict_post_hook(_drop_unsaved)
        self.register_load_state_dict_post_hook(_excuse_unsaved)

    @abstractmethod
    def probe_loss(self, is_plain: bool) -> Tensor:
        """Of a few tokens, by the model's own code alone or as training computes it."""

    @abstractmethod
    def require_trainable(self, is_sharded: bool) -> None:
        """Refuse a model that would learn the wrong thing."""

    def complete_settings(self, settings: Any) -> None:
        """Add to transformers' config what this use of the model needs."""

    def prepare_for_transformers(self) -> None:
        """Make `base` alone compute what this model does."""

    @property
    def export_dtype(self) -> torch.dtype:
        """Of the weights that the base's files do not decide."""
        is_number = self.kind.settings.get("problem_type") == "regression"  # needs its digits
        return (not is_number and self.source.config().dtype) or torch.float32

    @property
    def unwrapped(self) -> Any:
        """The transformers model, with any adapters inside it."""
        return self.base.get_base_model() if hasattr(self.base, "peft_config") else self.base

    @property
    def longest_input(self) -> float:
        return longest_input(self.source) or math.inf

    def _adapt(self, new: Sequence[str] = ()) -> None:
        """The modules that are `new` are trained whole."""
        if not self.config.lora_rank:
            return
        if self.config.lora_targets is None:
            targets = default_targets(self.base)
            self.config = replace(self.config, lora_targets=targets)
        self.base = with_lora(self.base, self.config, new)
        state = self.state_dict(keep_vars=True)
        self._unsaved = {name for name, tensor in state.items() if not tensor.requires_grad}

    def _require_text_alone(self) -> None:
        try:
            restore_layers_read_directly(self.base)
            outputs_of(self.base, probe_tokens(self.base)[:1])
        except (RevformerError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ConfigError(
                f"transformers cannot run {self.source.name} as a {self.kind.name} on text alone "
                f"({gist(error)}); take another model."
            ) from error


@cache
def longest_input(source: Source) -> int | None:
    """Rotary positions have no end. Others have a table, whose rows up to that of padding may be
    no positions."""
    config = source.config().get_text_config()
    if getattr(config, "rope_parameters", None):
        return None
    most = getattr(config, "max_position_embeddings", None)
    if not (most and most > 0 and type(config) in MODEL_MAPPING):
        return most if most and most > 0 else None
    with torch.device("meta"):
        model = AutoModel.from_config(config, attn_implementation=None, trust_remote_code=False)
    tables: Any = (m for m in model.modules() if getattr(m, "padding_idx", None) is not None)
    sizes = ((len(m.weight), m.padding_idx) for m in tables if hasattr(m, "weight"))
    shifts = [padding + 1 for size, padding in sizes if size == most]
    return most - sum(shifts[most == getattr(config, "vocab_size", None) :][:1])


def _drop_unsaved(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in model._unsaved:
        state.pop(prefix + name, None)


def _excuse_unsaved(model: Any, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if name not in model._unsaved]
