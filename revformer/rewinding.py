"""`rewind`: train an ordinary model, unchanged, in memory that does not grow with depth."""

import logging
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from revformer.errors import ConfigError, InputError, InputTypeError, require_at_least
from revformer.reversible.budget import parse_budget
from revformer.reversible.forwards import forwards_of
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
    """Make `model` hold a few of its layers' inputs, and compute all else again when it is needed.

    The model is changed in place and returned. A second call replaces the first.

    Args:
        layers: By default the model's repeated layers. A module without any is itself the layer,
            as suits a cell that is applied in a loop.
        snapshots: How many layer inputs each stack holds. By default the fewest at which no layer
            runs more than three times. The number changes time and memory, never a bit.
        memory_budget: Instead, as many as fit this size beside one layer's activations, in bytes
            or as in "2GiB". With what is left, the last layers keep their activations and run once.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"rewind takes an nn.Module, not a {type(model).__name__}.")
    if snapshots is not None and type(snapshots) is not int:
        raise InputTypeError(f"snapshots={snapshots!r} is no whole number; use 4, say.")
    require_at_least(1, snapshots=snapshots)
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

    undo_rewind(model)
    done: set[nn.Module] = set()
    for stack in stacks:
        allowance = Allowance(snapshots, budget, len(stacks))
        for index, layer in enumerate(stack):
            if layer not in done:
                done.add(layer)
                RewoundLayer(layer, index, len(stack), allowance, hf and hf.has_cache)
    parts = [_describe(stack, snapshots, memory_budget) for stack in stacks]
    parts += hf.adapt(model, done) if hf else []
    # A warning, because Python shows nothing less unless logging has been set up.
    logger.warning("%s: rewinding %s.", type(model).__name__, "; ".join(parts))
    return model


def undo_rewind(model: Model) -> Model:
    """Leave `model` as it was before `rewind`. Backward passes that are pending still work."""
    for module in model.modules():
        for forward in reversed(forwards_of(module)):
            forward.remove()
    return model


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
        return f"{layers} as far as they do not fit {size}"
    if not snapshots and len(stack) == 1:
        return f"{layers} from snapshots that grow with the square root of the calls"
    count = snapshots or fewest_for_one_repeat(len(stack))
    return f"{layers} from {count} snapshot{'s' * (count > 1)}"
