"""Our language models as transformers models."""

from dataclasses import asdict
from typing import Any

import torch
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
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from revformer.attention.padding import as_mask
from revformer.errors import CheckpointError, UnsupportedError
from revformer.models.config import ModelConfig
from revformer.models.head import IGNORED, cross_entropy
from revformer.models.language_model import LanguageModel
from revformer.reversible.auxiliary import add_auxiliary_loss, auxiliary_losses

FORMAT = 1
# These say again what `position_ids` or the mask say, or only concern other attention kernels.
_REDUNDANT = {"cache_position", "token_type_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"}
_REDUNDANT |= {"max_length_q", "max_length_k"}
_ADVICE = dict.fromkeys(["use_cache", "past_key_values"], "`generate` keeps a cache of its own")
_ADVICE["output_hidden_states"] = "`base_model` gives the last ones, and no others are kept"


class RevformerConfig(PreTrainedConfig):
    """`settings` holds the `model.*` keys."""

    model_type = "revformer"

    def __init__(self, settings: dict | None = None, format: int = FORMAT, **options: Any) -> None:
        if format > FORMAT:
            raise CheckpointError(
                f"This export has format {format}, and this revformer reads up to {FORMAT}; "
                "upgrade it."
            )
        settings = dict(settings or {})
        # `resize_token_embeddings` knows only the name that other libraries use.
        settings["vocab_size"] = options.get("vocab_size") or settings.get("vocab_size") or 256
        model = ModelConfig.from_options(**settings)
        self.format, self.settings = format, asdict(model) | {"options": dict(model.options)}
        # The names under which other libraries look for these.
        options |= {
            "vocab_size": model.vocab_size,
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
        logits_to_keep: int | Tensor = 0,
        layer_caches: Any = None,
        num_items_in_batch: Tensor | int | None = None,
        position_ids: Tensor | None = None,
        shift_labels: Tensor | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        """In training, a call with labels returns the loss without the logits."""
        _refuse(options)
        model, logits, loss = self.model, None, None
        given: Any = input_ids if inputs_embeds is None else inputs_embeds
        mask, targets = as_mask(attention_mask, given.shape[:2]), shift_labels
        if targets is None and labels is not None:
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        if targets is not None and mask is not None:
            targets = targets.masked_fill(~mask, IGNORED)
        with auxiliary_losses() as extra:
            if inputs_embeds is None and targets is not None and self.training:
                loss = model(
                    given, mask, targets, "sum", documents=_documents(position_ids, mask, given)
                )
            else:
                body = self.base_model(input_ids, mask, inputs_embeds, position_ids, layer_caches)
                kept = (
                    slice(-logits_to_keep, None)
                    if isinstance(logits_to_keep, int)
                    else logits_to_keep
                )
                logits = model.head(body.last_hidden_state[:, kept])
                if targets is not None:
                    loss = cross_entropy(logits.flatten(0, 1), targets.flatten(), "sum")
        if targets is not None and loss is not None:
            count = (targets != IGNORED).sum().clamp(min=1)
            loss = loss + sum(extra) * count if self.training else loss
            loss = loss / (count if num_items_in_batch is None else num_items_in_batch)
        elif self.training:
            for term in extra:  # the caller takes the loss, and so must collect these too
                add_auxiliary_loss(term)
        output = CausalLMOutputWithPast(loss=loss, logits=logits)
        return output.to_tuple() if return_dict is False else output

    @property
    def base_model(self) -> "_Body":
        """TRL's trainers call this, and apply the output layer themselves."""
        return _Body(self.model)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def set_input_embeddings(self, value: Any) -> None:
        self.model.embedding = value
        self.model.vocab_size = self.model.config.vocab_size = value.num_embeddings
        self.config.settings["vocab_size"] = value.num_embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self.model.head

    def set_output_embeddings(self, new_embeddings: Any) -> None:
        self.model.head = new_embeddings

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        """A reversible model already keeps less than checkpointing would."""

    def gradient_checkpointing_disable(self) -> None:
        """There is nothing to switch off."""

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
        _refuse({name: options.get(name) for name in ("inputs_embeds", "past_key_values")})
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


class _Body(nn.Module):
    """The model up to its last hidden states."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        layer_caches: Any = None,
        **options: Any,
    ) -> BaseModelOutputWithPast:
        _refuse(options)
        model, given = self.model, input_ids if inputs_embeds is None else inputs_embeds
        mask = as_mask(attention_mask, given.shape[:2])
        documents = _documents(position_ids, mask, given)
        if inputs_embeds is None and not layer_caches:
            hidden: Any = model.hidden_states(given, mask, documents=documents)
        else:
            if inputs_embeds is not None and model.ngrams:
                raise UnsupportedError(
                    "This model embeds n-grams of its tokens, which inputs_embeds does not name; "
                    "pass input_ids, or train with model.ngrams=[]."
                )
            x = inputs_embeds
            x = model.embed(given, mask, documents, layer_caches) if x is None else x
            hidden = model.stack(x, mask, layer_caches, documents=documents)
        return BaseModelOutputWithPast(last_hidden_state=hidden)


def _documents(position_ids: Tensor | None, mask: Tensor | None, given: Tensor) -> Tensor | None:
    """In a packed row, positions start again from 0 with each document."""
    if position_ids is None:
        return None
    positions = position_ids.expand(given.shape[:2])
    real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask
    steps = (positions - real.cumsum(1))[real]  # constant while the positions count real tokens
    is_start = (positions == 0) & real
    if ((steps != steps.roll(1)) & ~is_start[real] & (real.cumsum(1) > 1)[real]).any():
        raise UnsupportedError(
            "These position_ids skip positions; give ones that count up, and start from 0 with "
            "each document."
        )
    return is_start.cumsum(1) if (is_start & (real.cumsum(1) > 1)).any() else None


def _refuse(options: dict[str, Any]) -> None:
    """Arguments that other models honour, and that this one must not ignore."""
    for name, value in options.items():
        is_given = value is not None and value is not False
        if is_given and name not in _REDUNDANT:
            advice = _ADVICE.get(name, "leave it out")
            raise UnsupportedError(f"A reversible model cannot honour {name}; {advice}.")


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
