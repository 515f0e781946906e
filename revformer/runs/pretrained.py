"""What `model.pretrained` changes in a run. Only such a run imports transformers."""

from dataclasses import replace
from typing import Any

from torch import nn

from revformer.data.chats import ChatReading
from revformer.data.corpus import reading_of
from revformer.data.files import find_files
from revformer.data.records import first_row
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError
from revformer.free_memory import default_budget
from revformer.models.config import ModelConfig
from revformer.rewinding import rewind
from revformer.runs.config import RunConfig


def pinned(config: RunConfig) -> RunConfig:
    """With the exact revision of the model, and with the task that the data calls for."""
    from revformer.hf.hub import Source

    data, task = config.data, config.task
    assert config.model.pretrained is not None
    if data.tokenizer or data.separator:
        key = "data.tokenizer" if data.tokenizer else "data.separator"
        raise ConfigError(f"A pretrained model brings its own tokenizer; unset {key}.")
    if task.name == "lm" and data.path and data.format not in ("text", "bytes"):
        chats = reading_of(data, ChatReading.of(data.text_field))
        row = first_row(find_files(data.path), chats)
        if row and ChatReading.of(data.text_field).recognises(row.values):
            task = replace(task, name="chat")
    name, revision = Source.find(config.model.pretrained, config.model.revision)
    return replace(
        config, task=task, model=replace(config.model, pretrained=name, revision=revision)
    )


def pretrained_tokenizer(config: RunConfig) -> Tokenizer:
    from revformer.hf.hub import Source
    from revformer.hf.tokenizers import ChatTokenizer, PretrainedTokenizer

    assert config.model.pretrained is not None
    kind = ChatTokenizer if config.task.name == "chat" else PretrainedTokenizer
    return kind(Source.find(config.model.pretrained, config.model.revision))


def check_length(tokenizer: Any, length: int) -> None:
    from revformer.hf.pretrained import longest_input

    if (most := longest_input(tokenizer.source.config())) and length > most:
        raise ConfigError(
            f"{tokenizer.source.name} has positions for {most} tokens, fewer than {length}; use "
            f"data.seq_len={most} or less."
        )


def pretrained_model(config: RunConfig) -> nn.Module:
    """For conversations under LoRA, this completes `config.model.trained_tokens`."""
    from revformer.hf.pretrained import PretrainedLM

    is_open = config.task.name == "chat" and config.model.trained_tokens is None
    return PretrainedLM(config.model, pretrained_tokenizer(config) if is_open else None)


def rewind_for_training(model: Any, config: ModelConfig, device: Any) -> None:
    """Under `model.memory=store` too, whose bits are the same only with the same chunks."""
    if config.memory == "auto":
        rewind(model.base, memory_budget=config.memory_budget or default_budget(device))
    elif config.memory == "reversible":
        rewind(model.base, snapshots=config.snapshots)
    else:
        rewind(model.base, snapshots=model.base.config.get_text_config().num_hidden_layers)
