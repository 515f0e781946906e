"""Which tokenizer a run has: a new one that its config names, or that of its checkpoint."""

from dataclasses import replace
from pathlib import Path

from revformer.data.tokenizer import FileTokenizer, Tokenizer, from_definition, read_tokenizer
from revformer.errors import ConfigError
from revformer.runs.config import RunConfig, is_on_hub
from revformer.runs.pretrained import pinned, pretrained_tokenizer
from revformer.training.checkpoints.format import TOKENIZER, Checkpoint, find_checkpoint


def named_tokenizer(name: str | None) -> Tokenizer:
    """Bytes, or from a file, a model's folder or the hub."""
    if name and (is_on_hub(name) or _is_other_folder(Path(name))):
        from revformer.hf.hub import tokenizer_definition

        return FileTokenizer(tokenizer_definition(name))
    return read_tokenizer(name)


def saved_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    config = checkpoint.config if checkpoint.is_from_config else {}
    if config.get("model", {}).get("pretrained"):
        return pretrained_tokenizer(RunConfig.from_checkpoint(checkpoint))
    if TOKENIZER not in checkpoint.files:
        return Tokenizer()
    tokenizer = from_definition((checkpoint.path / TOKENIZER).read_text("utf-8"))
    tokenizer.use_separator(config.get("data", {}).get("separator"))
    return tokenizer


def tokenizer_for(config: RunConfig) -> tuple[RunConfig, Tokenizer]:
    """Also returns the config with what follows from the tokenizer's source."""
    data = config.data
    if config.model.pretrained:
        return (config := pinned(config)), pretrained_tokenizer(config)
    if not (source := config.resume or config.init_from):
        tokenizer = named_tokenizer(data.tokenizer)
        if data.tokenizer:  # otherwise it may be an id, which the task checks
            tokenizer.use_separator(data.separator)
        return config, tokenizer
    checkpoint = find_checkpoint(Path(source).expanduser(), needs="settings")
    tokenizer, path = saved_tokenizer(checkpoint), data.tokenizer
    if path and Path(path).exists() and named_tokenizer(path).definition != tokenizer.definition:
        raise ConfigError(
            f"data.tokenizer={path} is not the tokenizer that {source} was trained with; set "
            "data.tokenizer=null to use the one in the checkpoint."
        )
    if data.separator is None and tokenizer.own_separator is not None:
        data = replace(data, separator=checkpoint.config["data"]["separator"])
    tokenizer.use_separator(data.separator)
    return replace(config, data=data), tokenizer


def _is_other_folder(path: Path) -> bool:
    """One whose tokenizer only transformers can put together."""
    return any(path.glob("*config.json")) and not (path / "tokenizer.json").exists()
