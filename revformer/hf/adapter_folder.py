"""Write a run's adapter for the class that its base model is published as."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from revformer.hf.body import Pretrained
from revformer.hf.lora import selection
from revformer.hf.stand_ins import random_model

ADAPTER_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."  # of peft's keys
_TASKS = {"classifier": "SEQ_CLS", "tagger": "TOKEN_CLS", "language model": "CAUSAL_LM"}


def write_adapter(model: Pretrained, folder: Path) -> None:
    """Changes the model's peft config to that of the export."""
    source, adapted = model.source, model.base
    published = random_model(source, model.kind.published(source.config()), torch.float32, "meta")
    rename, tuner = _renaming(model.unwrapped, published), adapted.base_model
    adapted.save_pretrained(folder, save_embedding_layers=False)
    tensors = load_file(file := folder / ADAPTER_FILE, backend="pread")
    renamed = {_PREFIX + rename(key.removeprefix(_PREFIX)): x for key, x in tensors.items()}
    save_file(renamed, file, {"format": "pt"})

    config = adapted.active_peft_config
    targets = tuner.targeted_module_names, tuner.targeted_parameter_names
    vars(config).update(selection(published, *({*map(rename, names)} for names in targets)))
    if tables := config.trainable_token_indices:
        config.trainable_token_indices = {rename(name): ids for name, ids in tables.items()}
    config.revision = None if Path(source.name).is_absolute() else source.revision
    config.task_type, config.inference_mode = _TASKS[model.kind.name], True
    config.save_pretrained(folder)


def _renaming(own: Any, published: Any) -> Callable[[str], str]:
    """A model that also sees or hears has our body and our head among its parts."""
    if type(own) is type(published):
        return lambda name: name
    names = {module: name for name, module in (*own.named_modules(), *published.named_modules())}
    body = next(part for part in own.children() if isinstance(part, PreTrainedModel))
    twin = next(part for part in published.modules() if type(part) is type(body))
    pairs = (body, twin), (own.get_output_embeddings(), published.get_output_embeddings())

    def rename(name: str) -> str:
        for old, new in ((names[a], names[b]) for a, b in pairs):
            if f"{name}.".startswith(f"{old}."):
                return new + name.removeprefix(old)
        return name

    return rename
