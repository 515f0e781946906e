"""What a pretrained model's config tells of its size, without its weights."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from revformer.errors import ConfigError
from revformer.hf.adapter import mlps_stay_whole
from revformer.hf.hub import Source
from revformer.hf.lora import adapted_layers, linear_layers
from revformer.hf.pretrained import longest_packed
from revformer.models.config import ModelConfig


class Sizes(NamedTuple):
    """In numbers, not bytes."""

    parameters: int
    linear: int  # of those, in the layers that can be quantized
    embeddings: int  # in tables, a tied head among them
    head: int
    adapter: int  # for each unit of LoRA's rank
    saved_bits: int | None  # of a linear weight, if the model comes quantized
    dim: int
    depth: int
    width: int  # that a position has inside its MLP, or inside all its experts
    is_mlp_whole: bool
    longest_packed: int

    @classmethod
    def of(cls, source: Source, settings: ModelConfig) -> "Sizes":
        config = source.config()
        model, text = random_model(source, torch.float32, "meta"), config.get_text_config()
        tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
        shapes = [layer.weight.shape for layer in linear_layers(model).values()]
        adapted = adapted_layers(model, settings.lora_targets)
        quantization = getattr(config, "quantization_config", None)
        bits = quantization and (
            4 if quantization.get("load_in_4bit") else quantization.get("bits", 8)
        )
        width = getattr(text, "moe_intermediate_size", None) or max(map(max, shapes))
        return cls(
            parameters=sum(p.numel() for p in model.parameters()),
            linear=sum(shape.numel() for shape in shapes),
            embeddings=sum(table.numel() for table in tables),
            head=model.get_output_embeddings().weight.numel(),
            adapter=sum(sum(m.weight.shape) for m in adapted if hasattr(m, "weight")),
            saved_bits=bits or None,
            dim=text.hidden_size,
            depth=text.num_hidden_layers,
            width=width * (getattr(text, "num_experts_per_tok", None) or 1),
            is_mlp_whole=mlps_stay_whole(model),
            longest_packed=longest_packed(config),
        )


def random_model(source: Source, dtype: torch.dtype, device: Any, depth: int | None = None) -> Any:
    """Of the same make, with only the first `depth` layers."""
    config = deepcopy(source.config())
    if depth:
        text = config.get_text_config()
        text.num_hidden_layers = depth
        if vars(text).get("layer_types"):
            text.layer_types = text.layer_types[:depth]
    options = {"dtype": dtype, "attn_implementation": None, "trust_remote_code": False}
    try:
        with torch.device(device):
            return AutoModelForCausalLM.from_config(config, **options)
    except ValueError:
        raise ConfigError(
            f"model.pretrained={source.name} is a {config.model_type}, which transformers cannot "
            "run as a causal language model; give one that it can."
        ) from None
