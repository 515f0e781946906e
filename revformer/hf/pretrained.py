"""A pretrained causal language model with the interface of ours, for the trainer."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from revformer.errors import ConfigError
from revformer.hf.hub import Source
from revformer.hf.logits import deferred
from revformer.hf.tokenizers import PretrainedTokenizer
from revformer.models.config import ModelConfig
from revformer.models.decoding import Sampling
from revformer.models.token_model import checked_targets, cross_entropy, reduce
from revformer.reversible.guards import Guarded
from revformer.reversible.replay.saved import storing


class PretrainedLM(Guarded):
    """`base` is the transformers or peft model. The state dict holds only what is trained."""

    tokenizer: PretrainedTokenizer  # attached by whoever builds or loads it

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.pretrained is not None
        self.config, source = config, Source.find(config.pretrained, config.revision)
        dtype = torch.bfloat16 if config.base_dtype == "bf16" else torch.float32
        # A model's files may name attention kernels to download, which would be code.
        options = {"dtype": dtype, "attn_implementation": None, "output_loading_info": True}
        self.base, report = source.load(AutoModelForCausalLM, **options)
        if missing := sorted(report["missing_keys"]):
            raise ConfigError(
                f"model.pretrained={source.name} has no weights for {missing[0]}, so it is no "
                "whole causal language model; give one that is."
            )
        self._unsaved: set[str] = set()
        if config.lora_rank:
            self.base = _with_lora(self.base, config.lora_rank)
            state = self.state_dict(keep_vars=True)
            self._unsaved = {name for name, tensor in state.items() if not tensor.requires_grad}
        self.register_state_dict_post_hook(_drop_unsaved)
        self.register_load_state_dict_post_hook(_excuse_unsaved)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """As `ReformerLM.forward`."""
        inputs = {"input_ids": tokens, "attention_mask": mask, "use_cache": False}
        with storing() if self.config.memory == "store" else nullcontext():
            if targets is None:
                return self.base(**inputs).logits
            targets = checked_targets(targets, tokens.shape, mask, reduction)
            with deferred(self.base.get_output_embeddings(), self._watch):
                logits = self.base(**inputs).logits
            losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), "none")
        return (
            losses.view_as(targets)
            if reduction == "none"
            else reduce(losses.sum(), targets, reduction)
        )

    def hidden_states(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, length, dim] after the final norm."""
        decoder = self.base.get_decoder()
        return decoder(input_ids=tokens, attention_mask=mask, use_cache=False).last_hidden_state

    def generate(
        self,
        prompt: Tensor,
        max_new_tokens: int = 100,
        temperature: float = 1.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_token: int | None = None,
    ) -> Tensor:
        """Each row of `prompt`, followed by new tokens up to the end of a text or turn."""
        Sampling(temperature, top_k, top_p)  # checks them
        prompt = torch.atleast_2d(torch.as_tensor(prompt, device=self.base.device))
        room = (longest_input(self.base.config) or 2**62) - prompt.shape[1]
        if room < 0:
            raise ConfigError(f"The prompt is {-room} tokens too long for this model; shorten it.")
        if min(max_new_tokens, room) < 1:
            return prompt
        ends = self.base.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.separator, stop_token]
        drawing = {"temperature": temperature, "top_k": top_k or 0, "top_p": top_p or 1.0}
        return self.base.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(max_new_tokens, room),
            do_sample=temperature > 0,
            eos_token_id=[token for token in ends if token is not None],
            pad_token_id=self.tokenizer.separator,
            **drawing if temperature else {},
        )


def longest_input(config: Any) -> int | None:
    """Rotary positions have no end. Others have a table."""
    config = config.get_text_config()
    is_rotary = getattr(config, "rope_parameters", None)
    return None if is_rotary else getattr(config, "max_position_embeddings", None)


def _with_lora(model: Any, rank: int) -> Any:
    try:
        import peft
    except ModuleNotFoundError:
        raise ConfigError("model.lora_rank needs peft; run: pip install 'revformer[hf]'") from None
    is_transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())  # GPT-2
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=is_transposed,
        # Mamba's kernels read this layer's weight, and would pass an adapter by.
        exclude_modules=["out_proj"] if "mamba" in model.config.model_type else None,
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise ConfigError(f"peft refuses this model ({error}); unset model.lora_rank.") from None


def _drop_unsaved(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in model._unsaved:
        state.pop(prefix + name, None)


def _excuse_unsaved(model: Any, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if name not in model._unsaved]
