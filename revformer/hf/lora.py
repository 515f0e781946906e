"""Add peft's LoRA adapters to a pretrained model."""

from typing import Any

import torch
from huggingface_hub import constants as hub
from torch import nn

from revformer.errors import ConfigError
from revformer.models.config import ModelConfig
from revformer.reversible.replay.undo import defer, undoing

_UNLIKELY = 1e-3  # a chance of ending a finished answer below which the model has not learned to


@undoing
def with_lora(model: Any, config: ModelConfig) -> Any:
    # peft imports bitsandbytes, which on some CPUs would then ask the hub for a kernel to run.
    defer(setattr, hub, "HF_HUB_OFFLINE", hub.HF_HUB_OFFLINE)
    hub.HF_HUB_OFFLINE = True
    try:
        import peft
    except ModuleNotFoundError:
        raise ConfigError("model.lora_rank needs peft; run: pip install 'revformer[hf]'") from None
    assert config.lora_rank is not None
    is_transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())  # GPT-2
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=2 * config.lora_rank,
        target_modules="all-linear",
        fan_in_fan_out=is_transposed,
        # Mamba's kernels read this layer's weight, and would pass an adapter by.
        exclude_modules=["out_proj"] if "mamba" in model.config.model_type else None,
        trainable_token_indices=_token_tables(model, config.trained_tokens or []),
    )
    try:
        return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise ConfigError(f"peft refuses this model ({error}); unset model.lora_rank.") from None


@torch.no_grad()
def merged_model(model: Any, is_quantized: bool) -> Any:
    """The transformers model with the adapters added to its weights, which end up unquantized.

    peft would quantize each sum again, and so round most of what was learned away.
    """
    from peft.tuners.lora import LoraLayer
    from peft.utils.integrations import dequantize_module_weight

    if is_quantized:
        adapted: Any = [(n, m) for n, m in model.named_modules() if isinstance(m, LoraLayer)]
        for name, layer in adapted:
            weight = dequantize_module_weight(layer.base_layer).float()
            plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
            plain.weight = nn.Parameter(weight + layer.get_delta_weight("default"))
            plain.bias = layer.base_layer.bias
            model.set_submodule(name, plain)
        model.get_base_model().hf_quantizer.remove_quantization_config(model.get_base_model())
    return model.merge_and_unload().float()


@torch.no_grad()
def untrained_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The added tokens of a chat template, if the model has not learned to end its turn.

    A base model may never have seen them. LoRA alone cannot change their embeddings, so the tuned
    model would not stop.
    """
    tokens, is_scored = tokenizer.example()
    end = int(is_scored.nonzero()[0][-1])
    prompt = torch.from_numpy(tokens[None, :end]).to(model.device)
    if model(input_ids=prompt).logits[0, -1].float().softmax(-1)[tokens[end]] > _UNLIKELY:
        return []
    added = set(tokenizer.original.get_added_vocab().values())
    return sorted(added & set(tokens.tolist()) | set(tokenizer.stop_tokens))


def _token_tables(model: Any, tokens: list[int]) -> dict[str, list[int]] | None:
    """peft follows a head that is tied to the embeddings by itself."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    trained = [table] if head.weight is table.weight else [table, head]
    return {name: tokens for name, m in model.named_modules() if m in trained} if tokens else None
