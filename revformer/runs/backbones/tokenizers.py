"""The tokenizers of our own models: one that a config names, and one that a checkpoint holds."""

import json
from pathlib import Path

from revformer.data.bpe import BpeTokenizer, is_our_bpe
from revformer.data.config import BPE, DataConfig
from revformer.data.tokenizer import (
    FileTokenizer,
    IdTokenizer,
    LevelTokenizer,
    Measurements,
    Tokenizer,
    read_definition,
)
from revformer.errors import ConfigError
from revformer.runs.config import is_on_hub
from revformer.training.checkpoints.format import TOKENIZER, Checkpoint


def named_tokenizer(name: str | None) -> Tokenizer:
    """Bytes, or from a file, a model's folder or the hub."""
    if name is None:
        return Tokenizer()
    needs_transformers = any(Path(name).glob("*config.json")) and not Path(name, TOKENIZER).exists()
    if is_on_hub(name) or needs_transformers:
        from revformer.hf.hub import tokenizer_definition

        return _from_definition(tokenizer_definition(name), name)
    return _from_definition(read_definition(name), name)


def stored_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if TOKENIZER not in checkpoint.files:
        return Tokenizer()
    file = checkpoint.path / TOKENIZER
    tokenizer = _from_definition(file.read_text("utf-8"), str(file))
    if checkpoint.is_from_config:
        tokenizer.use_separator(checkpoint.config["data"].get("separator"))
    return tokenizer


def require_same(data: DataConfig, stored: Tokenizer, checkpoint: Checkpoint) -> Tokenizer:
    """Returns `stored`, unless `data` names another. A file that it names may be gone."""
    if data.tokenizer == BPE:
        sizes = None, stored.base_size, checkpoint.config["data"].get("vocab_size")
        is_same = isinstance(stored, BpeTokenizer) and data.vocab_size in sizes
    else:
        is_there = data.tokenizer and Path(data.tokenizer).exists()
        is_same = not is_there or named_tokenizer(data.tokenizer).definition == stored.definition
    if not is_same:
        raise ConfigError(
            f"data.tokenizer={data.tokenizer} is not the tokenizer that {checkpoint.path} was "
            "trained with; set data.tokenizer=null to use the one in the checkpoint."
        )
    stored.use_separator(data.separator)
    return stored


def _from_definition(definition: str, label: str) -> Tokenizer:
    if definition.startswith('{"format": 1, '):
        own = json.loads(definition)
        if "measurements" in own:
            return Measurements()
        return LevelTokenizer(own["levels"]) if "levels" in own else IdTokenizer(own["bare_ids"])
    return (BpeTokenizer if is_our_bpe(definition) else FileTokenizer)(definition, label=label)
