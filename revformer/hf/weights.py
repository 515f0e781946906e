"""Load a pretrained model's weights one at a time, straight into the dtype that they keep."""

from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import torch
from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSequenceClassification,
    AutoModelForTextEncoding,
    AutoModelForTokenClassification,
    BitsAndBytesConfig,
    logging,
    modeling_utils,
)

from revformer.allocator import cpu_pool
from revformer.errors import ConfigError
from revformer.hf.hub import Source
from revformer.hf.quantized import keep_trainable
from revformer.hf.streaming import leaving_weights
from revformer.models.config import QUANTIZED, ModelConfig
from revformer.patching import replaced
from revformer.quantizing import import_bitsandbytes

# Those would be code. A model's files may name some for attention, and transformers has its own.
NO_DOWNLOADED_KERNELS = {"attn_implementation": None, "use_kernels": False}
_AUTO_CLASSES: dict[str, Any] = {
    "language model": AutoModelForCausalLM,
    "multimodal model": AutoModelForMultimodalLM,
    "classifier": AutoModelForSequenceClassification,
    "tagger": AutoModelForTokenClassification,
}


class Placement(NamedTuple):
    """Where a model computes, and how it holds its weights."""

    device: torch.device = torch.device("cpu")
    keeps_bf16: bool = False  # whether all that stays unquantized stays in bf16
    is_streamed: bool = False  # whether the weights stay in their files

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


class Kind(NamedTuple):
    """What a model is loaded as, and the settings of its config that go with that."""

    name: Literal["language model", "multimodal model", "body", "classifier", "tagger"]
    settings: dict[str, Any] = {}

    def auto_class(self, config: Any) -> Any:
        """A body has no head and, if it can be, no decoder. A language model has no towers for
        images or sound, if transformers has a class without them."""
        if self.name == "language model" and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            is_multimodal = type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
            return AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM
        if self.name != "body":
            return _AUTO_CLASSES[self.name]
        is_known = type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING
        return AutoModelForTextEncoding if is_known else AutoModel

    def published(self, config: Any) -> "Kind":
        """What servers load it as."""
        whole: Any = MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
        is_whole = whole and whole.__name__ in (config.architectures or [whole.__name__])
        return Kind("multimodal model") if is_whole and self.name == "language model" else self

    def new_modules(self, config: Any) -> list[str] | None:
        """Of a classifier or a tagger, those that a saved model may have no weights for."""
        if not self.settings:
            return None
        with torch.device("meta"):
            model = self.auto_class(config).from_config(config)
        heads = [name for name, part in model.named_children() if part is not model.base_model]
        return [*heads, f"{model.base_model_prefix}.pooler"]

    def trimmed(self, model: Any) -> Any:
        """Of a body, only what leads to the last hidden states. DDP would wait for the rest."""
        if self.name != "body":
            return model
        if getattr(model, "pooler", None) is not None:
            model.pooler = None
        has_both = hasattr(model, "encoder") and hasattr(model, "decoder")
        return model.get_encoder() if has_both and model.config.is_encoder_decoder else model


def has_native_head(config: Any, is_per_token: bool) -> bool:
    """That of an encoder-decoder would run the decoder too, for nothing."""
    classes = _AUTO_CLASSES["tagger" if is_per_token else "classifier"]
    return type(config) in classes._model_mapping and not config.is_encoder_decoder


def load_weights(
    source: Source, config: ModelConfig, placement: Placement, kind: Kind
) -> tuple[Any, list[str]]:
    """Also returns the modules of its body for which the source has no weights."""
    dtype = placement.float_dtype(config)
    options: dict[str, Any] = {
        **NO_DOWNLOADED_KERNELS,
        "dtype": dtype,
        "output_loading_info": True,
        "ignore_mismatched_sizes": bool(kind.settings),  # of an earlier head
        **kind.settings,
    }
    is_quantized = is_saved_quantized(source, config) or config.base_dtype in QUANTIZED
    # The device decides a quantizer's kernels. And the host then never holds a GPU's whole model.
    if is_quantized or placement.device.type != "cpu":
        options["device_map"] = {"": placement.device}
    if config.base_dtype in QUANTIZED:
        import_bitsandbytes(f"model.base_dtype={config.base_dtype}")
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_8bit=config.base_dtype == "int8",
            load_in_4bit=config.base_dtype == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=kind.new_modules(source.config()),  # for 4 bits too
        )
    with ExitStack() as scopes:
        # transformers would map the files, whose pages count as memory until the last is converted.
        scopes.enter_context(replaced(modeling_utils, "safe_open", _open_unmapped))
        scopes.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()  # it would list a new head's weights, which we check below
        scopes.enter_context(cpu_pool())  # or temporaries would leave large holes in the heap
        if placement.is_streamed:
            scopes.enter_context(leaving_weights())
        model, report = source.load(kind.auto_class(source.config()), **options)
    if placement.is_streamed and not config.lora_rank:  # for FSDP, which reads a block at a time
        for parameter in filter(torch.is_floating_point, model.parameters()):
            torch.Tensor.requires_grad_(parameter)
    if (quantizer := getattr(model, "hf_quantizer", None)) and not _passes_gradients(quantizer):
        raise ConfigError(
            f"model.pretrained={source.name} is quantized in a form through which transformers "
            "cannot train; take the model before its quantization, with model.base_dtype=nf4."
        )
    keep_trainable(model)
    model = kind.trimmed(model)
    model.name_or_path = model.config.name_or_path = source.name  # not the cache's folder
    prefix = f"{model.base_model_prefix}." if kind.settings else ""
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    missing = sorted(key for key in absent if key.startswith(prefix))
    for key in (key for key in missing if "pooler." not in key):
        raise ConfigError(
            f"model.pretrained={source.name} has no weights for {key}, so it is no whole "
            f"{'causal language model' if kind.name == 'language model' else 'model'}; give one "
            "that is."
        )
    return model, [f"{prefix}pooler"] if missing and kind.settings else []


def _open_unmapped(*args: Any, **kwargs: Any) -> Any:
    return safe_open(*args, **kwargs | {"backend": "pread"})


def _passes_gradients(quantizer: Any) -> bool:
    """Where a form's kernels cannot run, transformers may have made the weights floats again."""
    return quantizer.is_trainable or getattr(quantizer.quantization_config, "dequantize", False)
