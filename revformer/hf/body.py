"""A pretrained model inside one of ours, and such a model with a new head."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from revformer.attention.padding import Packing, as_mask
from revformer.hf.attention import keep_attention_fused
from revformer.hf.hub import Source
from revformer.hf.lora import merged_model, with_lora
from revformer.hf.quantized import keep_trainable
from revformer.hf.weights import Placement, is_saved_quantized, load_weights
from revformer.models.config import QUANTIZED, ModelConfig
from revformer.models.readouts import Readout
from revformer.reversible.guards import Guarded
from revformer.reversible.replay.saved import store_all
from revformer.reversible.replay.undo import undoing


class Pretrained(Guarded):
    """`base` is the transformers or peft model. The state dict holds only what is trained.

    It is loaded to suit `placement`, unless a `base` is given to stand in for it.
    """

    tokenizer: Any  # attached by whoever builds or loads it

    def __init__(
        self, config: ModelConfig, placement: Placement | None, generates: bool, base: Any
    ) -> None:
        super().__init__()
        assert config.pretrained is not None
        self.config, source = config, Source.find(config.pretrained, config.revision)
        self.source_dtype = source.config().dtype or torch.float32
        self.is_quantized = is_saved_quantized(source, config) or config.base_dtype in QUANTIZED
        self.base = (
            load_weights(source, config, placement or Placement(), generates)
            if base is None
            else base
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

    def _adapt(self) -> None:
        if self.config.lora_rank:
            self.base = with_lora(self.base, self.config)
            state = self.state_dict(keep_vars=True)
            self._unsaved = {name for name, tensor in state.items() if not tensor.requires_grad}


class PretrainedWithHead(Pretrained):
    """An encoder, the encoder of a pair, or a language model without its own head."""

    def __init__(
        self,
        config: ModelConfig,
        readout: Readout,
        placement: Placement | None = None,
        base: Any = None,
    ) -> None:
        super().__init__(config, placement, False, base)
        self._is_causal = any(getattr(m, "is_causal", False) for m in self.base.modules())
        with torch.no_grad():
            width = self.hidden_states(torch.full((1, 4), 5, device=self.base.device)).shape[2]
        self._adapt()
        self.readout, self.labels = readout, readout.labels
        self.head = nn.Linear(width, len(self.labels))

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        return self.readout.on(self, tokens, mask, targets, reduction)

    def prepare_for_tracing(self) -> int:
        """Merges the adapter in, for good. Returns the size of the vocabulary."""
        self.merge()
        return self.tokenizer.base_size

    @undoing
    def hidden_states(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, length, dim] in fp32, with zeros at padding."""
        if self.config.memory == "store":
            store_all()
        if (mask := as_mask(mask, tokens.shape)) is None:
            return self.base(input_ids=tokens, use_cache=False).last_hidden_state.float()
        packing = Packing(mask)  # at the end, padding shifts no position, and causality hides it
        given = None if self._is_causal else packing.mask
        output = self.base(input_ids=packing.pack(tokens), attention_mask=given, use_cache=False)
        return packing.unpack(output.last_hidden_state.float())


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
