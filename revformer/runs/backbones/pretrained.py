"""What `model.pretrained` changes in a run. Only such a run imports transformers."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from revformer.data.chats import ChatReading
from revformer.data.corpus import reading_of
from revformer.data.files import find_files
from revformer.data.records import first_row
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError
from revformer.free_memory import default_budget
from revformer.models.config import ModelConfig
from revformer.models.readouts import Readout
from revformer.registry import find_part
from revformer.reversible.replay.undo import defer, undoing
from revformer.rewinding import rewind
from revformer.runs.config import RunConfig
from revformer.training.distributed.world import has_bf16, pick_device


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
    model = replace(config.model, pretrained=name, revision=revision)
    return with_base_dtype(replace(config, task=task, model=model))


def with_base_dtype(config: RunConfig) -> RunConfig:
    """For "auto": bf16 where the model was saved in it and the run computes in it, else fp32."""
    model = config.model
    if model.base_dtype != "auto":
        return config
    is_narrow = model.lora_rank and _placement(config).keeps_bf16
    return replace(config, model=replace(model, base_dtype="bf16" if is_narrow else "fp32"))


def pretrained_tokenizer(config: RunConfig) -> Tokenizer:
    from revformer.hf.tokenizers import ChatTokenizer, FramingTokenizer, PretrainedTokenizer

    kind = PretrainedTokenizer if generates(config) else FramingTokenizer
    return (ChatTokenizer if config.task.name == "chat" else kind)(source_of(config))


def generates(config: RunConfig) -> bool:
    """Otherwise the task puts a new head on the model's body."""
    return not hasattr(find_part("task", config.task.name, "task.name"), "readout")


def pretrained_with_head(config: RunConfig, readout: Readout) -> nn.Module:
    from revformer.hf.body import PretrainedWithHead

    return PretrainedWithHead(config.model, readout, _placement(config))


def source_of(config: RunConfig) -> Any:
    from revformer.hf.hub import Source

    assert config.model.pretrained is not None
    return Source.find(config.model.pretrained, config.model.revision)


def longest_input_of(name: str, revision: str | None) -> int | None:
    from revformer.hf.hub import Source
    from revformer.hf.pretrained import longest_input

    return longest_input(Source.find(name, revision).config())


def check_length(config: RunConfig) -> None:
    name, length = str(config.model.pretrained), config.data.seq_len
    if (most := longest_input_of(name, config.model.revision)) and length > most:
        raise ConfigError(
            f"{name} has positions for {most} tokens, fewer than {length}; use "
            f"data.seq_len={most} or less."
        )


def pretrained_model(config: RunConfig) -> nn.Module:
    """For conversations under LoRA, this completes `config.model.trained_tokens`."""
    from revformer.hf.pretrained import PretrainedLM

    is_open = config.task.name == "chat" and config.model.trained_tokens is None
    tokenizer = pretrained_tokenizer(config) if is_open else None
    return PretrainedLM(config.model, tokenizer, _placement(config))


@undoing
def shallow_model(config: RunConfig, depth: int, device: torch.device) -> nn.Module | None:
    """A stand-in with random weights and few layers, if the architecture allows one."""
    from revformer.hf.lora import with_lora
    from revformer.hf.sizes import count_layers, random_model

    dtype = _placement(config).float_dtype(config.model)
    build = partial(random_model, source_of(config), generates(config), dtype)
    try:
        if count_layers(build("meta", depth)) != depth:
            return None
    except Exception:  # its config may have further settings for each layer
        return None
    model = build(device, depth)
    if config.model.lora_rank:
        model = with_lora(model, replace(config.model, lora_targets=None))
    defer(logging.disable, logging.root.manager.disable)
    logging.disable()  # `rewind` would describe it
    return rewind(model.train(), snapshots=depth)


def _placement(config: RunConfig) -> Any:
    from revformer.hf.weights import Placement

    device = pick_device(config.trainer.device)
    if device.type == "cuda":  # this rank's
        device = torch.device("cuda", torch.cuda.current_device())
    computes_in_bf16 = config.trainer.precision in ("auto", "bf16") and has_bf16(device)
    return Placement(
        device, computes_in_bf16 and source_of(config).config().dtype == torch.bfloat16
    )


def rewind_for_training(model: Any, config: ModelConfig, device: Any) -> None:
    """Under `model.memory=store` too, whose bits are the same only with the same chunks."""
    if config.memory == "auto":
        rewind(model.base, memory_budget=config.memory_budget or default_budget(device))
    elif config.memory == "reversible":
        rewind(model.base, snapshots=config.snapshots)
    else:
        from revformer.hf.sizes import count_layers

        rewind(model.base, snapshots=count_layers(model.base))
