"""Write a model as a folder that transformers or peft loads, and check it by loading it there."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from revformer.allocator import return_free_memory
from revformer.data.tokenizer import IdTokenizer
from revformer.drafts import replacing
from revformer.errors import ConfigError, UnsupportedError
from revformer.hf.adapter_folder import ADAPTER_FILE, write_adapter
from revformer.hf.body import Pretrained
from revformer.hf.conversion import converted
from revformer.hf.lora import import_peft
from revformer.hf.merged_folder import SAMPLED, write_side_files, write_weights
from revformer.hf.probes import is_coarse, outputs_of, probe_tokens
from revformer.hf.streaming import leaving_weights
from revformer.hf.tensor_files import read_shards
from revformer.hf.weights import NO_DOWNLOADED_KERNELS, load_weights
from revformer.models.language_model import LanguageModel
from revformer.reversible.diagnostics import relative_error
from revformer.reversible.replay.repetition import sample

logger = logging.getLogger(__name__)

_LARGEST_ERROR = 1e-3  # merging an adapter rounds, by about 1e-6
_COARSE_ERROR = 0.1  # where the run or the export has weights of 16 bits or fewer


@torch.no_grad()
def export_transformers(model: Any, folder: Path) -> float:
    """Uses `model` up. Returns the relative error of its outputs after loading the folder."""
    _require_free(folder)
    if not isinstance(model, Pretrained):
        return _export_own(model, folder)
    tokens, expected = _prepared(model)
    was_coarse = is_coarse(model)
    with replacing(folder) as draft, TemporaryDirectory(".check", ".", folder.parent) as scratch:
        draft.mkdir()
        samples = write_weights(model, draft)
        write_side_files(model, draft)
        del model.base  # so that there is room for the copy
        return_free_memory()
        auto = model.kind.auto_class(model.source.config())
        with leaving_weights(Path(scratch)) if model.placement.is_streamed else nullcontext():
            loaded = auto.from_pretrained(draft, trust_remote_code=False, **NO_DOWNLOADED_KERNELS)
        _require_same_weights(loaded, samples)
        stored = (x for shard in read_shards(draft).values() for x in shard.values())
        was_coarse |= is_coarse(loaded) or any(x.itemsize == 2 for x in stored)
        outputs = outputs_of(loaded, tokens)
        return _checked_error(outputs, expected, _COARSE_ERROR if was_coarse else _LARGEST_ERROR)


@torch.no_grad()
def export_peft(model: Any, folder: Path) -> float:
    """The adapter alone. Uses `model` up, and returns what `export_transformers` does."""
    if not (isinstance(model, Pretrained) and model.config.lora_rank):
        raise UnsupportedError(
            "This run has no adapter, which comes from model.lora_rank; try --format transformers."
        )
    _require_free(folder)
    tokens, expected = _prepared(model)
    with replacing(folder) as draft:
        was_coarse = is_coarse(model)
        write_adapter(model, draft)
        model.tokenizer.original.save_pretrained(draft)
        del model.base
        kind = model.kind.published(model.source.config())
        config, placement = model.config, model.placement
        if kind.settings and model.export_dtype == torch.float32:
            config = replace(config, base_dtype=config.base_dtype.replace("bf16", "fp32"))
            placement = placement._replace(keeps_bf16=False)
        base, _ = load_weights(model.source, config, placement, kind)
        model.complete_settings(base.config)
        served = import_peft().PeftModel.from_pretrained(base, draft)
        _require_same_adapter(served, draft)
        if kind.settings:  # the labels, for which an adapter's own config has no place
            base.config.dtype = model.export_dtype
            base.config.save_pretrained(draft / "base")
        outputs = outputs_of(served, tokens)
        error = _checked_error(outputs, expected, _COARSE_ERROR if was_coarse else _LARGEST_ERROR)
    if model.config.trained_tokens:
        logger.warning(
            "This adapter also holds the embeddings of %d tokens. peft loads them, but llama.cpp, "
            "Ollama and vLLM do not; for those, merge it with --format transformers.",
            len(model.config.trained_tokens),
        )
    return error


def _export_own(model: Any, folder: Path) -> float:
    is_causal = isinstance(model, LanguageModel) and model.config.causal
    if not (is_causal and model.vocab_size >= model.tokenizer.base_size):
        raise UnsupportedError(
            f"This {type(model).__name__} is no causal model of text, and of our own models only "
            "those go to transformers; try --format onnx."
        )
    text = "1 0 0 1 1" if isinstance(model.tokenizer, IdTokenizer) else "One, two, three"
    tokens = torch.tensor([model.tokenizer.prompt(text)[: model.config.max_len]])
    expected = model.float()(tokens)
    with replacing(folder) as draft:
        for part in converted(model):
            part.save_pretrained(draft)
        logits = AutoModelForCausalLM.from_pretrained(draft)(tokens).logits
        return _checked_error(logits, expected, _LARGEST_ERROR)


def _prepared(model: Any) -> tuple[Tensor, Tensor]:
    """Some tokens, and what the run's model says of them."""
    expected = model(tokens := probe_tokens(model.base)[:1])
    model.prepare_for_transformers()
    return tokens, expected


def _require_free(folder: Path) -> None:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_free and folder.parent.is_dir()):
        raise ConfigError(f"{folder} is taken, or has no parent; give --output a new folder.")


def _require_same_weights(loaded: Any, samples: dict[str, Tensor]) -> None:
    """In 16 bits, the outputs alone would not show that a small update is missing."""
    state = loaded.state_dict()
    for name, numbers in samples.items():
        got = sample(state[name], SAMPLED)
        rounded = (numbers.to(dtype).to(got) for dtype in (got.dtype, torch.bfloat16, torch.half))
        if not any(torch.equal(got, x) for x in rounded):
            raise UnsupportedError(
                f"transformers does not read {name} back as it was saved, so nothing was written; "
                "try --format peft."
            )


def _require_same_adapter(served: Any, folder: Path) -> None:
    """For some architectures, peft renames an adapter's keys on loading until none fits."""
    loaded = import_peft().get_peft_model_state_dict(served, save_embedding_layers=False)
    for name, x in load_file(folder / ADAPTER_FILE).items():
        if not (name in loaded and torch.equal(loaded[name].to(x), x)):
            raise UnsupportedError(
                f"peft does not read {name} back as it was saved, so nothing was written; merge "
                "the adapter with --format transformers."
            )


def _checked_error(outputs: Tensor, expected: Tensor, tolerance: float) -> float:
    if not (error := relative_error(outputs.float(), expected.float())) <= tolerance:
        raise UnsupportedError(
            f"The exported model is {error:.1%} off, so nothing was written. A layer of yours may "
            "hold a tensor that is not in its state dict, or an adapter may be on a tied weight."
        )
    return error
