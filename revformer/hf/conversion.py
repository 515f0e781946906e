"""One of our language models, and its tokenizer, as transformers' classes."""

from dataclasses import asdict
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from revformer.data.bpe import CHARACTER_OF
from revformer.data.tokenizer import IdTokenizer, Tokenizer
from revformer.errors import UnsupportedError
from revformer.hf.modeling import RevformerConfig, RevformerForCausalLM
from revformer.models.language_model import LanguageModel

_SEPARATOR = "<|separator|>"


def converted(model: LanguageModel) -> tuple[Any, Any]:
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
