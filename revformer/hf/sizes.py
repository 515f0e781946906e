"""What a pretrained model's config tells of its size, without its weights."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from revformer.errors import ConfigError
from revformer.hf.adapter import LAYER_CLASS, mlps_stay_whole
from revformer.hf.hub import Source
from revformer.hf.lora import adapted_layers, linear_layers
from revformer.hf.weights import auto_class, body_of, is_saved_quantized
from revformer.models.config import ModelConfig


class Sizes(NamedTuple):
    """In numbers, not bytes."""

    parameters: int
    in_layers: int  # of those, all but embeddings and the head
    quantized: int  # that `model.base_dtype` can quantize, or that come quantized
    embeddings: int  # in tables, a tied head among them
    head: int
    adapter: int  # for each unit of LoRA's rank
    saved_bits: int | None  # of a quantized weight, if the model comes so
    is_saved_in_bf16: bool
    dim: int
    depth: int
    width: int  # that a position has inside its MLP, or inside all its experts
    is_mlp_whole: bool

    @classmethod
    def of(cls, source: Source, settings: ModelConfig, generates: bool = True) -> "Sizes":
        config, model = source.config(), random_model(source, generates, torch.float32, "meta")
        text, head = config.get_text_config(), model.get_output_embeddings() if generates else None
        head = torch.empty(0) if head is None else head.weight
        tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
        inner = [p for p in model.parameters() if p not in tables | {head}]
        linear = [layer.weight for layer in linear_layers(model).values()]
        adapted = [p for m in adapted_layers(model, settings.lora_targets) for p in m.parameters()]
        if not settings.lora_targets:  # peft then adapts fused experts too
            adapted += [p for n, p in model.named_parameters() if "expert" in n and p.dim() == 3]
        quantized, bits = linear, None
        if is_saved_quantized(source, settings):  # where it does not say, the least that is usual
            how = config.quantization_config
            bits = 8 if how.get("load_in_8bit") else how.get("bits") or 4
            quantized = linear if how.get("quant_method") == "bitsandbytes" else inner
        widths = (getattr(text, f"{kind}intermediate_size", None) for kind in ("moe_", ""))
        width = next((w for w in widths if isinstance(w, int)), max(max(p.shape) for p in linear))
        return cls(
            parameters=_count(model.parameters()),
            in_layers=_count(inner),
            quantized=_count(quantized),
            embeddings=_count(tables),
            head=head.numel(),
            adapter=sum(p.shape[:-2].numel() * sum(p.shape[-2:]) for p in adapted if p.dim() > 1),
            saved_bits=bits,
            is_saved_in_bf16=config.dtype == torch.bfloat16,
            dim=model.get_input_embeddings().embedding_dim,
            depth=count_layers(model),
            width=width * (getattr(text, "num_experts_per_tok", None) or 1),
            is_mlp_whole=mlps_stay_whole(model),
        )


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(x.numel() for x in tensors)


def count_layers(model: Any) -> int:
    return sum(isinstance(module, LAYER_CLASS) for module in model.modules()) or 1


def random_model(
    source: Source, generates: bool, dtype: torch.dtype, device: Any, depth: int | None = None
) -> Any:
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
            model = auto_class(source, generates).from_config(config, **options)
    except ValueError:
        raise ConfigError(
            f"model.pretrained={source.name} is a {config.model_type}, which transformers cannot "
            "run for this task; give one that it can."
        ) from None
    return model if generates else body_of(model)
