"""Choose the weights of a pretrained model that get LoRA adapters, and have peft add them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from revformer.errors import ConfigError
from revformer.hf.probes import find_reach, holds_floats
from revformer.models.config import ModelConfig
from revformer.quantizing import import_bitsandbytes
from revformer.reversible.replay.undo import defer, undoing

ALL_LINEAR = "all-linear"
_UNLIKELY = 1e-3  # a chance of ending a finished answer below which the model has not learned to
_INDEX = re.compile(r"\.\d+\.")


def import_peft() -> Any:
    if not find_spec("peft"):
        raise ConfigError("model.lora_rank needs peft; run: pip install 'revformer[hf]'")
    if find_spec("bitsandbytes"):  # before peft imports it in its own way
        import_bitsandbytes("model.lora_rank")
    return import_module("peft")


@undoing
def default_targets(model: Any) -> dict[str, Any]:
    """The linear layers and stacks of experts that a text reaches in the repeated layers, but not
    their routers."""
    layers = {name: m for name, m in linear_layers(model).items() if _INDEX.search(name)}
    for stack in (p for p in model.parameters() if p.dim() == 3 and holds_floats(p)):
        defer(Tensor.requires_grad_, stack, stack.requires_grad)
        Tensor.requires_grad_(stack)  # so that it shows in the graph, though it may stay on disk
    reach = find_reach(model, layers)
    refused = _refused_by_peft(model)
    modules = {n for n in reach.layers - reach.routers if n.rpartition(".")[2] not in refused}
    stacks = {name for name in reach.parameters if _is_stack(model, name)}
    if not (modules or stacks):
        raise ConfigError(
            "A text reaches no linear layer of this model that LoRA could adapt; unset "
            "model.lora_rank to train all its weights."
        )
    return selection(model, modules, stacks)


def selection(model: Any, modules: Collection[str], parameters: Collection[str]) -> dict[str, Any]:
    """The settings with which peft picks just these of `model`, by their names within a layer."""
    endings = sorted({_within_layer(name) for name in modules})
    matched = [name for name, _ in model.named_modules() if _ends_in(name, endings)]
    # Those that are not wanted in any layer are excluded together.
    wanted = Counter(_in_any_layer(name) for name in modules)
    excluded = {
        re.escape(name) if wanted[_in_any_layer(name)] else _in_any_layer(name)
        for name in matched
        if name not in modules
    }
    stacks = sorted({_within_layer(name) for name in parameters})
    if any(_ends_in(n, stacks) and n not in parameters for n, _ in model.named_parameters()):
        stacks = sorted(parameters)
    return {
        "target_modules": endings,
        "exclude_modules": "|".join(sorted(excluded)) or None,
        "target_parameters": stacks or None,
    }


def _within_layer(name: str) -> str:
    return _INDEX.split(name)[-1]


def _in_any_layer(name: str) -> str:
    return r"\.\d+\.".join(map(re.escape, _INDEX.split(name)))


def _ends_in(name: str, endings: Collection[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def _is_stack(model: Any, name: str) -> bool:
    """Whether this parameter holds a matrix for each expert."""
    shape, owner = model.get_parameter(name).shape, model.get_submodule(name.rpartition(".")[0])
    is_alone = len([*owner.parameters()]) == len([*owner.parameters(recurse=False)])
    is_convolution = hasattr(owner, "kernel_size")
    return (
        is_alone
        and not is_convolution
        and len(shape) == 3
        and min(shape) > 1
        and bool(_INDEX.search(name))
    )


def _refused_by_peft(model: Any) -> list[str]:
    """The names of layers that it will not adapt in this architecture. GPU kernels, such as
    Mamba's, read their weights and would skip an adapter, which no probe on a CPU could see."""
    peft, refused = import_peft(), []
    for name in sorted({name.rpartition(".")[2] for name in linear_layers(model)}):
        with torch.device("meta"):
            holder: Any = nn.Module()
            holder.add_module(name, nn.Linear(1, 1))
            holder.config = model.config
            try:
                peft.inject_adapter_in_model(peft.LoraConfig(target_modules=[name]), holder)
            except ValueError as error:
                refused += [name] * ("incompatible" in str(error))
    return refused


def with_lora(model: Any, config: ModelConfig, new: Sequence[str] = ()) -> Any:
    """The modules that are `new` get no adapter, and are trained whole."""
    peft, targets, options = import_peft(), config.lora_targets, dict(config.lora_options)
    assert config.lora_rank is not None
    layers = map(model.get_submodule, adapted_names(model, targets))
    is_transposed = any(isinstance(layer, Conv1D) for layer in layers)  # GPT-2
    if not isinstance(targets, dict):
        names = [*map(str, targets)] if isinstance(targets, list) else targets
        targets = {"target_modules": names, "exclude_modules": _refused_by_peft(model) or None}
    whole = options.pop("modules_to_save", None) or []
    if whole := [whole] if isinstance(whole, str) else whole:
        adapted_names(model, whole, "model.lora_options.modules_to_save")
    head = model.get_output_embeddings()
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    alpha: Any = config.lora_alpha or 2 * config.lora_rank
    try:
        settings = peft.LoraConfig(
            task_type=None if head is None else "CAUSAL_LM",
            modules_to_save=[*new, *whole] or None,
            ensure_weight_tying=bool(whole) and is_tied,
            r=config.lora_rank,
            lora_alpha=int(alpha) if alpha == int(alpha) else alpha,  # as servers want it
            fan_in_fan_out=is_transposed,
            trainable_token_indices=_token_tables(model, config.trained_tokens or []),
            **targets | options,
        )
        return peft.get_peft_model(model, settings)
    except (ValueError, TypeError) as error:
        advice = (
            "to leave the experts without adapters, add +model.lora_options.target_parameters=[]"
            if "ParamWrapper" in str(error)
            else "change model.lora_targets or model.lora_options"
        )
        raise ConfigError(f"peft refuses this adapter ({error}); {advice}.") from None


def linear_layers(model: Any) -> dict[str, Any]:
    """All but the head, by name."""
    head, kinds = model.get_output_embeddings(), (nn.Linear, Conv1D)
    return {name: m for name, m in model.named_modules() if isinstance(m, kinds) and m is not head}


def adapted_names(model: Any, targets: Any, key: str = "model.lora_targets") -> set[str]:
    """Also refuses a name that matches nothing, which peft would pass over."""
    if targets == ALL_LINEAR or isinstance(targets, dict):
        return {*linear_layers(model)}
    found, is_list = set(), isinstance(targets, list)
    for target in targets if is_list and targets else [targets]:
        pattern, matches = rf"(.*\.)?{re.escape(str(target))}" if is_list else str(target), set()
        with suppress(re.error):
            matches = {name for name, _ in model.named_modules() if re.fullmatch(pattern, name)}
        if not matches:
            choices = dict.fromkeys(name.rpartition(".")[2] for name in linear_layers(model))
            raise ConfigError(
                f"In {key}, {target} matches no layer. Give a list from "
                f"[{','.join(choices)}], or one regular expression for whole names."
            )
        found |= matches
    return found


@torch.no_grad()
def untrained_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The added tokens of a chat template, if the model has not learned to end its turn.

    A base model may never have seen them. LoRA alone cannot change their embeddings, so the tuned
    model would not stop.
    """
    tokens, is_scored = tokenizer.example()
    end = int(is_scored.nonzero()[0][-1])
    prompt = torch.from_numpy(tokens[None, :end]).to(model.device)
    if model(input_ids=prompt).logits[0, -1].float().softmax(-1)[tokens[end]] > _UNLIKELY:
        return []
    added = set(tokenizer.original.get_added_vocab().values())
    return sorted(added & set(tokens.tolist()) | set(tokenizer.stop_tokens))


def _token_tables(model: Any, tokens: list[int]) -> dict[str, list[int]] | None:
    """peft follows a head that is tied to the embeddings by itself."""
    if not tokens:
        return None
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    trained = [table] if head.weight is table.weight else [table, head]
    return {name: tokens for name, m in model.named_modules() if m in trained}
