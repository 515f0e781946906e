"""Which tokenizer a run has: a new one that its config names, or that of its checkpoint."""

import json
from dataclasses import replace
from pathlib import Path

from revformer.data.bpe import BpeTokenizer, is_our_bpe
from revformer.data.config import BPE, DataConfig
from revformer.data.tokenizer import (
    FileTokenizer,
    IdTokenizer,
    LevelTokenizer,
    Tokenizer,
    read_tokenizer,
)
from revformer.errors import ConfigError
from revformer.runs.backbones.pretrained import pinned, pretrained_tokenizer
from revformer.runs.config import RunConfig, is_on_hub
from revformer.training.checkpoints.format import TOKENIZER, Checkpoint, find_checkpoint


def named_tokenizer(name: str | None) -> Tokenizer:
    """Bytes, or from a file, a model's folder or the hub."""
    if name and (is_on_hub(name) or _is_other_folder(Path(name))):
        from revformer.hf.hub import tokenizer_definition

        return FileTokenizer(tokenizer_definition(name))
    found = read_tokenizer(name)
    return BpeTokenizer(text) if (text := found.definition) and is_our_bpe(text) else found


def saved_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    config = checkpoint.config if checkpoint.is_from_config else {}
    if config.get("model", {}).get("pretrained"):
        return pretrained_tokenizer(RunConfig.from_checkpoint(checkpoint))
    if TOKENIZER not in checkpoint.files:
        return Tokenizer()
    tokenizer = _from_definition((checkpoint.path / TOKENIZER).read_text("utf-8"))
    tokenizer.use_separator(config.get("data", {}).get("separator"))
    return tokenizer


def tokenizer_for(config: RunConfig, start: Checkpoint | None) -> tuple[RunConfig, Tokenizer]:
    """Also returns the config with what follows from the tokenizer's source.

    `start` is the checkpoint from which the run goes on, if there is one. For a BPE that is still
    to be trained, this gives bytes.
    """
    data, source = config.data, config.resume or config.init_from
    if config.model.pretrained:
        return (config := pinned(config)), pretrained_tokenizer(config)
    if data.tokenizer == BPE and not source:
        is_trained = start and start.config.get("data", {}).get("tokenizer") == BPE
        return config, saved_tokenizer(start) if start and is_trained else Tokenizer()
    if not source:
        tokenizer = named_tokenizer(data.tokenizer)
        if data.tokenizer:  # otherwise it may be an id, which the task checks
            tokenizer.use_separator(data.separator)
        return config, tokenizer
    checkpoint = find_checkpoint(Path(source).expanduser(), needs="settings")
    tokenizer = saved_tokenizer(checkpoint)
    if _names_another(data, tokenizer, checkpoint):
        raise ConfigError(
            f"data.tokenizer={data.tokenizer} is not the tokenizer that {source} was trained with; "
            "set data.tokenizer=null to use the one in the checkpoint."
        )
    if data.separator is None and tokenizer.own_separator is not None:
        data = replace(data, separator=checkpoint.config["data"]["separator"])
    tokenizer.use_separator(data.separator)
    return replace(config, data=data), tokenizer


def _names_another(data: DataConfig, saved: Tokenizer, checkpoint: Checkpoint) -> bool:
    if data.tokenizer == BPE:
        sizes = None, saved.base_size, checkpoint.config.get("data", {}).get("vocab_size")
        return not isinstance(saved, BpeTokenizer) or data.vocab_size not in sizes
    if not (data.tokenizer and Path(data.tokenizer).exists()):
        return False
    return named_tokenizer(data.tokenizer).definition != saved.definition


def _from_definition(definition: str) -> Tokenizer:
    if definition.startswith('{"format": 1, '):
        own = json.loads(definition)
        return LevelTokenizer(own["levels"]) if "levels" in own else IdTokenizer(own["bare_ids"])
    return BpeTokenizer(definition) if is_our_bpe(definition) else FileTokenizer(definition)


def _is_other_folder(path: Path) -> bool:
    """One whose tokenizer only transformers can put together."""
    return any(path.glob("*config.json")) and not (path / "tokenizer.json").exists()
