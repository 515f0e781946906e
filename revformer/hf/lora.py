"""Add peft's LoRA adapters to a pretrained model."""

import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from revformer.errors import ConfigError
from revformer.models.config import ModelConfig
from revformer.quantizing import import_bitsandbytes

_ALL = "all-linear"
_UNLIKELY = 1e-3  # a chance of ending a finished answer below which the model has not learned to


def import_peft() -> Any:
    if not find_spec("peft"):
        raise ConfigError("model.lora_rank needs peft; run: pip install 'revformer[hf]'")
    if find_spec("bitsandbytes"):  # before peft imports it in its own way
        import_bitsandbytes("model.lora_rank")
    return import_module("peft")


def with_lora(model: Any, config: ModelConfig, new: Sequence[str] = ()) -> Any:
    """The modules that are `new` get no adapter, and are trained whole."""
    peft = import_peft()
    assert config.lora_rank is not None
    layers = map(model.get_submodule, adapted_names(model, targets := config.lora_targets))
    is_transposed = any(isinstance(layer, Conv1D) for layer in layers)  # GPT-2
    alpha: Any = config.lora_alpha or 2 * config.lora_rank
    settings = peft.LoraConfig(
        task_type=None if model.get_output_embeddings() is None else "CAUSAL_LM",
        modules_to_save=[*new] or None,
        r=config.lora_rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,  # as servers of adapters want it
        target_modules=[*map(str, targets)] if isinstance(targets, list) else targets or _ALL,
        fan_in_fan_out=is_transposed,
        # Mamba's kernels read this layer's weight, and would pass an adapter by.
        exclude_modules=["out_proj"] if "mamba" in model.config.model_type else None,
        trainable_token_indices=_token_tables(model, config.trained_tokens or []),
    )
    try:
        return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise ConfigError(
            f"peft refuses this model ({error}); change model.lora_targets, or unset "
            "model.lora_rank."
        ) from None


def linear_layers(model: Any) -> dict[str, Any]:
    """All but the head, by name."""
    head, kinds = model.get_output_embeddings(), (nn.Linear, Conv1D)
    return {name: m for name, m in model.named_modules() if isinstance(m, kinds) and m is not head}


def adapted_names(model: Any, targets: Any) -> set[str]:
    """Also refuses a name that matches nothing, which peft would pass over."""
    if targets in (None, _ALL):
        return {*linear_layers(model)}
    found, is_list = set(), isinstance(targets, list)
    for target in targets if is_list and targets else [targets]:
        pattern, matches = rf"(.*\.)?{re.escape(str(target))}" if is_list else str(target), set()
        with suppress(re.error):
            matches = {name for name, _ in model.named_modules() if re.fullmatch(pattern, name)}
        if not matches:
            choices = dict.fromkeys(name.rpartition(".")[2] for name in linear_layers(model))
            raise ConfigError(
                f"In model.lora_targets, {target} matches no layer. Give a list from "
                f"[{','.join(choices)}], or one regular expression for whole names."
            )
        found |= matches
    return found


@torch.no_grad()
def merged_model(model: Any, is_quantized: bool) -> Any:
    """The transformers model with the adapters added to its weights, which end up unquantized.

    peft would quantize each sum again, and so round most of what was learned away.
    """
    from peft.tuners.lora import LoraLayer
    from peft.utils.integrations import dequantize_module_weight

    layers: Any = dict(model.named_modules()) if is_quantized else {}
    for name, layer in layers.items():
        base = layer.base_layer if (is_adapted := isinstance(layer, LoraLayer)) else layer
        if name.endswith(".base_layer") or not _is_quantized(base):
            continue
        weight = dequantize_module_weight(base).float()
        weight = weight + layer.get_delta_weight("default") if is_adapted else weight
        is_transposed = getattr(base, "source_cls", None) is Conv1D
        with torch.device("meta"):
            plain = Conv1D(*weight.shape) if is_transposed else nn.Linear(*weight.T.shape)
        plain.weight = nn.Parameter(weight.T.contiguous() if is_transposed else weight)
        plain.bias = base.bias
        model.set_submodule(name, plain)
    if is_quantized:
        model.get_base_model().hf_quantizer.remove_quantization_config(model.get_base_model())
    return model.merge_and_unload().float()


def _is_quantized(layer: nn.Module) -> bool:
    is_linear = isinstance(layer, nn.Linear)
    return is_linear and (type(layer.weight) is not nn.Parameter or layer.weight.itemsize == 1)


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
    if not tokens:
        return None
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    trained = [table] if head.weight is table.weight else [table, head]
    return {name: tokens for name, m in model.named_modules() if m in trained}
