"""`rewind`: train an ordinary model, unchanged, in memory that does not grow with depth."""

import logging
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from revformer.allocator import keep_pool_open
from revformer.errors import ConfigError, InputError, InputTypeError, require_at_least
from revformer.free_memory import default_budget
from revformer.reversible.budget import parse_budget
from revformer.reversible.forwards import remove_forwards
from revformer.reversible.layers import RewoundLayer, find_stacks, given_stack
from revformer.reversible.snapshots import fewest_for_one_repeat
from revformer.reversible.sources.chain import Allowance

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)


def rewind(
    model: Model,
    layers: nn.Module | Iterable[nn.Module] | None = None,
    snapshots: int | None = None,
    memory_budget: int | str | None = None,
) -> Model:
    """Make `model` keep only a few of its layers' inputs, and recompute all other activations.

    The model is changed in place and returned. A second call replaces the first.

    Args:
        model: Any module with a list of repeated layers, such as a transformers model.
        layers: By default the model's repeated layers. A module without any is itself the layer,
            as suits a cell that is applied in a loop.
        snapshots: How many layer inputs each stack holds. By default the fewest at which no layer
            runs more than three times. The number changes time and memory, never a bit.
        memory_budget: Instead, as many as fit this size beside one layer's activations, in bytes
            or as in "2GiB". With what is left, the last layers keep their activations and run once.
            "auto" takes half of the memory that is free beside gradients and AdamW's state, but
            never fewer snapshots than the default.

    Examples:
        >>> layer = nn.TransformerEncoderLayer(64, 2, batch_first=True)
        >>> model = revformer.rewind(nn.TransformerEncoder(layer, num_layers=6))
        >>> model(torch.randn(2, 100, 64)).sum().backward()
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"rewind takes an nn.Module, not a {type(model).__name__}.")
    if snapshots is not None and type(snapshots) is not int:
        raise InputTypeError(f"snapshots={snapshots!r} is no whole number; use 4, say.")
    require_at_least(1, snapshots=snapshots)
    if is_auto := memory_budget == "auto":
        memory_budget = _spare_memory(model)
    if (budget := parse_budget(memory_budget)) and snapshots:
        raise ConfigError("memory_budget decides the number of snapshots; give only one of them.")
    hf = _adapter_for(model)
    if layers is not None:
        stacks = [given_stack(model, layers)]
    elif not (stacks := find_stacks(model, hf and hf.LAYER_CLASS)):
        if hf:
            raise InputError(
                f"{type(model).__name__} has no list of repeated layers; name some in `layers`."
            )
        stacks = [given_stack(model, model)]

    remove_rewinding(model)
    done: set[nn.Module] = set()
    for stack in stacks:
        fewest = fewest_for_one_repeat(len(stack)) if is_auto else snapshots
        allowance = Allowance(fewest, budget, len(stacks))
        for index, layer in enumerate(stack):
            if layer not in done:
                done.add(layer)
                RewoundLayer(layer, index, len(stack), allowance, hf and hf.has_cache)
    parts = [_describe(stack, snapshots, memory_budget) for stack in stacks]
    parts += hf.adapt(model, done) if hf else []
    # A warning, because Python shows nothing less unless logging has been set up.
    logger.warning("%s: rewinding %s.", type(model).__name__, "; ".join(parts))
    return model


def speed_up(
    model: Model, snapshots: int | None = None, memory_budget: int | str | None = None
) -> Model:
    """Train a transformers or peft model as our own trainer does: rewound, with free memory spent
    on time and, on a CPU, with our kernels and the memory pool.

    Call it once the model has its adapters, as in `speed_up(trainer.model)`. Unlike `rewind`, it
    changes the rounding. A few tokens first show which kernels give the model's own gradients.

    Args:
        model: A transformers or peft model. It is changed in place and returned.
        snapshots: As for `rewind`, for the least memory.
        memory_budget: As for `rewind`, but by default "auto".

    Examples:
        >>> base = transformers.AutoModelForCausalLM.from_pretrained(name)
        >>> model = revformer.speed_up(peft.get_peft_model(base, peft.LoraConfig()))
    """
    if not (isinstance(model, nn.Module) and _adapter_for(model) and hasattr(model, "config")):
        raise InputTypeError(
            f"speed_up takes a transformers or peft model; give a {type(model).__name__} to rewind."
        )
    from revformer.hf.fast import use_fast_paths

    use_fast_paths(undo_rewind(model))
    if all(parameter.is_cpu for parameter in model.parameters()):
        keep_pool_open(model)
    budget = memory_budget or (None if snapshots else "auto")
    return rewind(model, snapshots=snapshots, memory_budget=budget)


def undo_rewind(model: Model) -> Model:
    """Take back `rewind` or `speed_up`. Backward passes that are still pending keep working.

    Args:
        model: It is changed in place and returned.

    Examples:
        >>> model = revformer.rewind(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
        >>> model = revformer.undo_rewind(model)
    """
    remove_forwards(model, lambda _: True)
    return model


def remove_rewinding(model: nn.Module) -> None:
    """As `undo_rewind`, but faster kernels stay."""
    remove_forwards(model, lambda forward: not forward.is_fast_path)


def _spare_memory(model: nn.Module) -> int:
    parameters = [*model.parameters()]
    to_come = 3 * sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    device = parameters[0].device if parameters else torch.device("cpu")
    return max(2**20, default_budget(device) - to_come // 2)


def _adapter_for(model: nn.Module) -> Any:
    """Whoever has a transformers model has imported transformers."""
    library = sys.modules.get("transformers.modeling_utils")
    if not (library and any(isinstance(m, library.PreTrainedModel) for m in model.modules())):
        return None
    from revformer.hf import adapter

    return adapter


def _describe(stack: list[nn.Module], snapshots: int | None, budget: int | str | None) -> str:
    kinds = " or ".join(dict.fromkeys(type(layer).__name__ for layer in stack))
    once = f"each call of {kinds}, which saves nothing unless it is called in a loop,"
    layers = f"{len(stack)} x {kinds}" if len(stack) > 1 else once
    if budget:
        size = f"{budget / 2**20:,.0f}MiB" if isinstance(budget, int) else budget
        return f"{layers} except those whose activations fit in {size}"
    if not snapshots and len(stack) == 1:
        return f"{layers} from snapshots that grow with the square root of the calls"
    count = snapshots or fewest_for_one_repeat(len(stack))
    return f"{layers} from {count} snapshot{'s' * (count > 1)}"
