"""Load a pretrained model's weights one at a time, straight into the dtype that they keep."""

from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers import (
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForTextEncoding,
    BitsAndBytesConfig,
    modeling_utils,
)

from revformer.allocator import cpu_pool
from revformer.errors import ConfigError
from revformer.hf.hub import Source
from revformer.models.config import QUANTIZED, ModelConfig
from revformer.quantizing import import_bitsandbytes
from revformer.reversible.replay.undo import defer, undoing


class Placement(NamedTuple):
    """Where a model is quantized, and whether all that stays unquantized stays in bf16."""

    device: torch.device = torch.device("cpu")
    keeps_bf16: bool = False

    def float_dtype(self, config: ModelConfig) -> torch.dtype:
        is_narrow = (
            self.keeps_bf16 if config.base_dtype in QUANTIZED else config.base_dtype == "bf16"
        )
        return torch.bfloat16 if is_narrow else torch.float32


def is_saved_quantized(source: Source, config: ModelConfig) -> bool:
    """Also refuses the settings that such a model cannot follow."""
    if not getattr(source.config(), "quantization_config", None):
        return False
    if not config.lora_rank:
        raise ConfigError(
            f"model.pretrained={source.name} is quantized, so its weights cannot be trained; "
            "set model.lora_rank, or take the model before its quantization."
        )
    if config.base_dtype in QUANTIZED:
        raise ConfigError(
            f"model.pretrained={source.name} is quantized already; leave out model.base_dtype."
        )
    return True


def auto_class(source: Source, generates: bool) -> Any:
    """Unless the model `generates`, one without a head, and if it can be, without a decoder."""
    if generates:
        return AutoModelForCausalLM
    is_known = type(source.config()) in MODEL_FOR_TEXT_ENCODING_MAPPING
    return AutoModelForTextEncoding if is_known else AutoModel


def body_of(model: Any) -> Any:
    """All that leads to the last hidden states. DDP would wait for any other part's gradient."""
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    has_both = hasattr(model, "encoder") and hasattr(model, "decoder")
    return model.get_encoder() if has_both else model


@undoing
def load_weights(source: Source, config: ModelConfig, placement: Placement, generates: bool) -> Any:
    dtype = placement.float_dtype(config)
    # A model's files may name attention kernels to download, which would be code.
    options: dict[str, Any] = {
        "dtype": dtype,
        "attn_implementation": None,
        "output_loading_info": True,
    }
    if config.base_dtype in QUANTIZED:
        import_bitsandbytes(f"model.base_dtype={config.base_dtype}")
        options["device_map"] = {"": placement.device}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_8bit=config.base_dtype == "int8",
            load_in_4bit=config.base_dtype == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
        )
    # transformers would map the files, whose pages count as memory until the last is converted.
    defer(setattr, modeling_utils, "safe_open", modeling_utils.safe_open)
    vars(modeling_utils)["safe_open"] = lambda *args, **kwargs: safe_open(
        *args, **kwargs | {"backend": "pread"}
    )
    with cpu_pool():  # or the temporaries would leave holes, several times the size of the weights
        model, report = source.load(auto_class(source, generates), **options)
    model = model if generates else body_of(model)
    if missing := sorted(key for key in report["missing_keys"] if "pooler." not in key):
        whole = "causal language model" if generates else "model"
        raise ConfigError(
            f"model.pretrained={source.name} has no weights for {missing[0]}, so it is no "
            f"whole {whole}; give one that is."
        )
    model.name_or_path = model.config.name_or_path = source.name  # not the cache's folder
    return model
