"""A pretrained model inside one of ours."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from revformer.hf.attention import keep_attention_fused
from revformer.hf.hub import Source
from revformer.hf.lora import merged_model, with_lora
from revformer.hf.quantized import keep_trainable
from revformer.hf.weights import Kind, Placement, is_saved_quantized, load_weights
from revformer.models.config import QUANTIZED, ModelConfig
from revformer.reversible.guards import Guarded


class Pretrained(Guarded):
    """`base` is the transformers or peft model. The state dict holds only what is trained.

    It is loaded to suit `placement`, unless a `base` is given to stand in for it.
    """

    tokenizer: Any  # attached by whoever builds or loads it

    def __init__(
        self, config: ModelConfig, placement: Placement | None, kind: Kind, base: Any
    ) -> None:
        super().__init__()
        assert config.pretrained is not None
        self.config, source = config, Source.find(config.pretrained, config.revision)
        self.source_dtype = source.config().dtype or torch.float32
        self.is_quantized = is_saved_quantized(source, config) or config.base_dtype in QUANTIZED
        self.base, self.fresh_modules = (
            (base, []) if base else load_weights(source, config, placement or Placement(), kind)
        )
        keep_trainable(self.base)
        keep_attention_fused(self.base)
        self._unsaved: set[str] = set()
        self.register_state_dict_post_hook(_drop_unsaved)
        self.register_load_state_dict_post_hook(_excuse_unsaved)

    @property
    def longest_input(self) -> float:
        return longest_input(self.base.config) or math.inf

    def merge(self) -> Any:
        """Make `base` a plain transformers model in fp32, with its adapter added in."""
        base = self.base if self.is_quantized else self.base.float()  # or the sums would round
        self.base = merged_model(base, self.is_quantized) if self.config.lora_rank else base
        return self.base

    def _adapt(self, new: Sequence[str] = ()) -> None:
        """The modules that are `new` are trained whole."""
        if self.config.lora_rank:
            self.base = with_lora(self.base, self.config, new)
            state = self.state_dict(keep_vars=True)
            self._unsaved = {name for name, tensor in state.items() if not tensor.requires_grad}


def longest_input(config: Any) -> int | None:
    """Rotary positions have no end. Others have a table."""
    config = config.get_text_config()
    is_rotary = getattr(config, "rope_parameters", None)
    most = None if is_rotary else getattr(config, "max_position_embeddings", None)
    is_shifted = any(name in config.model_type for name in ("roberta", "camembert", "mpnet", "esm"))
    return most - 2 if most and is_shifted else most  # their positions begin after that of padding


def _drop_unsaved(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in model._unsaved:
        state.pop(prefix + name, None)


def _excuse_unsaved(model: Any, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if name not in model._unsaved]
