"""Our language models as transformers models."""

from dataclasses import asdict
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from revformer.attention.padding import as_mask
from revformer.errors import CheckpointError, UnsupportedError
from revformer.models.config import ModelConfig
from revformer.models.language_model import LanguageModel
from revformer.models.token_model import IGNORED, cross_entropy

FORMAT = 1


class RevformerConfig(PreTrainedConfig):
    """`settings` holds the `model.*` keys."""

    model_type = "revformer"

    def __init__(self, settings: dict | None = None, format: int = FORMAT, **options: Any) -> None:
        if format > FORMAT:
            raise CheckpointError(
                f"This export has format {format}, and this revformer reads up to {FORMAT}; "
                "upgrade it."
            )
        model = ModelConfig.from_options(**settings or {})
        self.format, self.settings = format, asdict(model) | {"options": dict(model.options)}
        # The names under which other libraries look for these.
        options |= {
            "vocab_size": model.vocab_size or 256,
            "hidden_size": model.dim,
            "num_hidden_layers": model.depth,
            "max_position_embeddings": model.max_len,
            "tie_word_embeddings": model.tie_embeddings,
        }
        super().__init__(**options)


class RevformerForCausalLM(PreTrainedModel, GenerationMixin):
    """`model` is the `LanguageModel` itself, with settings such as `model.memory`."""

    config_class = RevformerConfig
    base_model_prefix = "model"
    _no_split_modules = ["Stack"]
    _tied_weights_keys = {"model.head.weight": "model.embedding.weight"}

    def __init__(self, config: RevformerConfig) -> None:
        super().__init__(config)
        self.model = LanguageModel(ModelConfig.from_options(**config.settings))
        self.register_state_dict_post_hook(_without_repeated_blocks)
        self.register_load_state_dict_post_hook(_excuse_repeated_blocks)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int = 0,
        layer_caches: Any = None,
        num_items_in_batch: Tensor | int | None = None,
        **options: Any,
    ) -> Any:
        """In training, a call with `labels` returns the loss without the logits."""
        if options.get("output_attentions") or options.get("output_hidden_states"):
            raise UnsupportedError(
                "A reversible model keeps no attentions and no hidden states but the last; call "
                "model.model.hidden_states(tokens, mask)."
            )
        model, logits, loss = self.model, None, None
        given: Any = input_ids if inputs_embeds is None else inputs_embeds
        mask = as_mask(attention_mask, given.shape[:2])
        if labels is not None:
            labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
            labels = labels if mask is None else labels.masked_fill(~mask, IGNORED)
        if inputs_embeds is None and labels is not None and self.training:
            loss = model(input_ids, mask, labels, "sum")
        else:
            if inputs_embeds is None and not layer_caches:
                hidden = model.hidden_states(given, mask)
            else:
                x = model.embed(given, mask) if inputs_embeds is None else inputs_embeds
                hidden = model.stack(x, mask, layer_caches)
            logits = model.head(hidden[:, -logits_to_keep:])
            if labels is not None:
                loss = cross_entropy(logits.flatten(0, 1), labels.flatten(), "sum")
        if labels is not None and loss is not None:
            count = (labels != IGNORED).sum().clamp(min=1)
            loss = loss / (count if num_items_in_batch is None else num_items_in_batch)
        output = CausalLMOutputWithPast(loss=loss, logits=logits)
        return output.to_tuple() if options.get("return_dict") is False else output

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.model.head

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        layer_caches: Any = None,
        **options: Any,
    ) -> dict[str, Any]:
        if layer_caches and layer_caches[0].lengths is not None:
            input_ids, attention_mask = input_ids[:, -1:], None
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        return inputs | {"layer_caches": layer_caches, "logits_to_keep": options["logits_to_keep"]}

    def _prepare_cache_for_generation(  # type: ignore[override]
        self, settings: Any, arguments: dict, mode: GenerationMode, batch_size: int, length: int
    ) -> None:
        """Our caches cannot be reordered or cut, so a beam search reads all tokens at each step."""
        is_plain = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
        if is_plain and settings.use_cache is not False and self.model.stack._can_cache():
            arguments["layer_caches"] = self.model.stack.new_caches(length)

    def _init_weights(self, module: nn.Module) -> None:
        """Our modules have initialised themselves."""


def _repeated_blocks(model: Any) -> tuple[str, ...]:
    """Tied layers are saved under their first name only."""
    blocks = list(model.model.stack.layers)
    later = (index for index, block in enumerate(blocks) if block in blocks[:index])
    return tuple(f"model.stack.layers.blocks.{index}." for index in later)


def _without_repeated_blocks(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    starts = tuple(prefix + start for start in _repeated_blocks(model))
    for name in [name for name in state if name.startswith(starts)]:
        del state[name]


def _excuse_repeated_blocks(model: Any, keys: Any) -> None:
    starts = _repeated_blocks(model)
    keys.missing_keys[:] = [key for key in keys.missing_keys if not any(s in key for s in starts)]


AutoConfig.register(RevformerConfig.model_type, RevformerConfig)
AutoModelForCausalLM.register(RevformerConfig, RevformerForCausalLM)
