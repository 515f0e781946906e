"""Write a language model as a folder that the `Auto` classes of transformers or peft load."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from revformer.data.bpe import CHARACTER_OF
from revformer.data.tokenizer import IdTokenizer, Tokenizer
from revformer.drafts import replacing
from revformer.errors import ConfigError, UnsupportedError
from revformer.hf.modeling import RevformerConfig, RevformerForCausalLM
from revformer.hf.pretrained import PretrainedLM
from revformer.models.language_model import LanguageModel
from revformer.reversible.diagnostics import relative_error

_LARGEST_ERROR = 1e-3  # merging an adapter rounds, by about 1e-6
_QUANTIZED_ERROR = 0.1  # 8-bit layers also round their inputs, which the export does not
_SEPARATOR = "<|separator|>"


def export_transformers(model: Any, folder: Path) -> float:
    """Uses `model` up. Returns the relative error of the logits after loading the folder."""
    is_ours = isinstance(model, LanguageModel) and model.config.causal
    reads_text = is_ours and model.vocab_size >= model.tokenizer.base_size
    if not (reads_text or isinstance(model, PretrainedLM)):
        raise UnsupportedError(
            f"This {type(model).__name__} is no causal model of text, and only those go to "
            "transformers; try --format onnx."
        )
    _require_free(folder)
    tokens = _probe(model)
    with torch.no_grad():
        expected = (model if _is_quantized(model) else model.float())(tokens).float()
    exported, tokenizer = _converted(model) if is_ours else _merged(model)
    with torch.no_grad():
        merged = exported(tokens).logits.float()
        _require_close(
            merged, expected, _QUANTIZED_ERROR if _is_quantized(model) else _LARGEST_ERROR
        )
        if not is_ours:  # only now, since this rounds
            _cast_weights(exported, model.source_dtype)
            merged = exported(tokens).logits.float()
    with replacing(folder) as draft:
        exported.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        exported.to("meta")  # so that there is room for the copy
        with torch.no_grad():
            logits = AutoModelForCausalLM.from_pretrained(draft)(tokens).logits.float()
        _require_close(logits, merged, _LARGEST_ERROR)
    return relative_error(logits, expected)


def export_peft(model: Any, folder: Path) -> float:
    """The adapter alone. Uses `model` up, and returns what `export_transformers` does."""
    if not (isinstance(model, PretrainedLM) and model.config.lora_rank):
        raise UnsupportedError(
            "This run has no adapter of a language model, which comes from model.lora_rank; try "
            "--format transformers, or for a model with a new head, --format onnx."
        )
    _require_free(folder)
    adapted, tokens = model.base, _probe(model)
    is_on_hub = not Path(adapted.get_base_model().name_or_path).is_absolute()
    adapted.active_peft_config.revision = model.config.revision if is_on_hub else None
    with torch.no_grad(), replacing(folder) as draft:
        expected = model(tokens).float()
        adapted.save_pretrained(draft, save_embedding_layers=False)
        model.tokenizer.original.save_pretrained(draft)
        logits = type(adapted).from_pretrained(adapted.unload(), draft)(tokens).logits.float()
        _require_close(logits, expected, _LARGEST_ERROR)
    return relative_error(logits, expected)


def _require_free(folder: Path) -> None:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_free and folder.parent.is_dir()):
        raise ConfigError(f"{folder} is taken, or has no parent; give --output a new folder.")


def _probe(model: Any) -> Tensor:
    text = "1 0 0 1 1" if isinstance(model.tokenizer, IdTokenizer) else "One, two, three"
    return torch.tensor([model.tokenizer.prompt(text)[: model.config.max_len]])


def _require_close(logits: Tensor, expected: Tensor, tolerance: float) -> None:
    if (error := relative_error(logits, expected)) > tolerance:
        raise UnsupportedError(
            f"The exported model is {error:.1%} off, so nothing was written. A layer of yours may "
            "hold a tensor that is not in its state dict."
        )


def _is_quantized(model: Any) -> bool:
    return isinstance(model, PretrainedLM) and model.is_quantized


def _merged(model: PretrainedLM) -> tuple[Any, Any]:
    base = model.merge()
    base.generation_config.eos_token_id = model.tokenizer.stop_tokens
    return base, model.tokenizer.original


def _cast_weights(model: Any, dtype: torch.dtype) -> None:
    """Not the buffers: transformers keeps those of rotary positions in fp32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.config.dtype = dtype


def _converted(model: LanguageModel) -> tuple[Any, Any]:
    tokenizer = _tokenizer(model.tokenizer)
    settings = asdict(model.config) | {"vocab_size": model.vocab_size}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    exported = RevformerForCausalLM(RevformerConfig(settings, **ids))
    exported.model.load_state_dict(model.state_dict())
    return exported.eval(), tokenizer


def _tokenizer(ours: Tokenizer) -> Any:
    """It gives the ids that ours does. Without a separator, the zero byte ends and pads a text."""
    if isinstance(ours, IdTokenizer):
        numbers = {str(id): id for id in range(ours.base_size)}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "0"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    elif ours.definition:
        backend = tokenizers.Tokenizer.from_str(ours.definition)
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = tokenizers.processors.Sequence([])
    else:
        characters = {character: byte for byte, character in CHARACTER_OF.items()}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(characters, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    has_separator = ours.separator == ours.base_size
    end = _SEPARATOR if has_separator else backend.id_to_token(ours.own_separator or 0)
    special = dict.fromkeys(["bos_token", "eos_token", "pad_token"], end)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, split_special_tokens=True, padding_side="left", **special
    )
    if has_separator and tokenizer.eos_token_id != ours.base_size:
        raise UnsupportedError(
            f"The tokenizer has gaps in its ids, or a token {_SEPARATOR} of its own, so the "
            "separator cannot keep its id; try --format onnx."
        )
    return tokenizer
