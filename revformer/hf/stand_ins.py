"""Models of a pretrained one's make, from its config alone, on which a dry run measures."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from revformer.errors import ConfigError
from revformer.hf.adapter import LAYER_CLASS
from revformer.hf.hub import Source
from revformer.hf.lora import linear_layers
from revformer.hf.streaming import SMALLEST
from revformer.hf.weights import Kind, is_saved_quantized
from revformer.models.config import ModelConfig
from revformer.streaming.tensor import LARGE_HEAD

_BITS = {"int8": 8, "nf4": 4.5}  # with a scale in fp32 for every 64 weights


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, LAYER_CLASS)]


def shallowest(model: Any, build: Callable[[int], nn.Module]) -> int:
    """The fewest first layers that hold one of each kind, or all if `build` cannot cut it so."""
    layers = layers_of(model)
    types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
    shapes = ([p.shape for p in layer.parameters()] for layer in layers)
    kinds = [*zip(types, shapes, strict=False)]
    period = max((kinds.index(kind) + 1 for kind in kinds), default=1)
    with suppress(Exception):  # its config may have further settings for each layer
        if all(len(layers_of(build(depth))) == depth for depth in (max(2, period), 2 * period + 1)):
            return period
    return len(layers) or 1


def saved_by_quantizing(model: Any, source: Source, settings: ModelConfig) -> float:
    """The bytes that the real weights take less than those of `model`, which are floats."""
    sizes = _quantized_sizes(model, source, settings)
    return sum(matrix.nbytes - size for matrix, size in sizes.items())


def saved_by_streaming(model: Any, device: torch.device) -> float:
    """All its large frozen weights but the one in use, and on a GPU the one on its way there."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    in_use = [p.nbytes for layer in layers_of(model) for p in _streamed(layer)]
    in_use += [head.nbytes] if head is not None and head.numel() <= LARGE_HEAD else []
    held = max(in_use, default=0) * (1 if device.type == "cpu" else 2)
    return max(0, sum(p.nbytes for p in _streamed(model)) - held)


def stored_bytes(model: Any, source: Source, settings: ModelConfig) -> tuple[float, float]:
    """What the files hold of its layers and of its head, after any quantizing."""
    sizes = _quantized_sizes(model, source, settings)
    itemsize = (source.config().dtype or torch.float32).itemsize

    def of(*modules: Any) -> float:
        weights = (p for module in filter(None, modules) for p in _streamed(module))
        return sum(sizes.get(p, p.numel() * itemsize) for p in weights)

    return of(*layers_of(model)), of(model.get_output_embeddings())


def _streamed(module: nn.Module) -> list[Tensor]:
    return [p for p in module.parameters() if not p.requires_grad and p.numel() >= SMALLEST]


def _quantized_sizes(model: Any, source: Source, settings: ModelConfig) -> dict[Tensor, float]:
    matrices = {layer.weight for layer in linear_layers(model).values()}
    bits = _BITS.get(settings.base_dtype)
    if is_saved_quantized(source, settings):  # where it does not say, the least that is usual
        how = source.config().quantization_config
        bits = 8 if how.get("load_in_8bit") else how.get("bits") or 4
        if how.get("quant_method") != "bitsandbytes":  # which alone leaves fused experts out
            matrices = {p for layer in layers_of(model) for p in layer.parameters() if p.dim() > 1}
    return {x: x.numel() * bits / 8 for x in matrices if bits and not x.requires_grad}


def random_model(
    source: Source, kind: Kind, dtype: torch.dtype, device: Any, depth: int | None = None
) -> Any:
    """Of the same make, with only the first `depth` layers."""
    config = deepcopy(source.config())
    config.update(kind.settings)
    if depth:
        text = config.get_text_config()
        text.num_hidden_layers = depth
        if vars(text).get("layer_types"):
            text.layer_types = text.layer_types[:depth]
    options = {"dtype": dtype, "attn_implementation": None, "trust_remote_code": False}
    try:
        with torch.device(device):
            model = kind.auto_class(config).from_config(config, **options)
    except ValueError:
        raise ConfigError(
            f"model.pretrained={source.name} is a {config.model_type}, which transformers cannot "
            "run for this task; give one that it can."
        ) from None
    return kind.trimmed(model)
