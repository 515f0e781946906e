"""Before a pretrained model's first step: show that it can be trained, and find the leanest way
that gives its own gradients."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from revformer.errors import ConfigError
from revformer.hf.adapter import keep_whole
from revformer.hf.attention import keep_attention_fused
from revformer.hf.body import Pretrained
from revformer.hf.fast import use_fast_paths
from revformer.hf.hub import gist
from revformer.hf.probes import NOT_THE_MODELS, Gradients, faults_of, find_reach, sampled_gradients
from revformer.patching import without_logs
from revformer.rewinding import remove_rewinding, rewind

logger = logging.getLogger(__name__)

Rewind = Callable[[Any], Any]


def freeze_unreached(model: Pretrained) -> bool:
    """Freeze parameters that get no gradient, for which DDP would wait. Returns whether the set of
    used parameters depends on the text, as with experts.
    """
    reach = find_reach(model.base, {})
    trained = {name: p for name, p in model.base.named_parameters() if p.requires_grad}
    if not reach.parameters:
        raise ConfigError("A text reaches none of the adapters; change model.lora_targets.")
    if idle := [name for name in trained if name not in reach.parameters]:
        logger.info(
            "A text does not reach %d tensors, such as %s; they stay frozen.", len(idle), idle[0]
        )
    for name in idle:
        trained[name].requires_grad_(False)
    return reach.varies


def take_leanest_way(model: Pretrained, rewind_as_asked: Rewind) -> None:
    """Each way is tried on a few tokens, beside the model as transformers runs it."""
    try:
        if model.config.fast_kernels:
            use_fast_paths(model.base)
        expected = sampled_gradients(model, partial(model.probe_loss, is_plain=True))
    except NOT_THE_MODELS:
        raise
    except Exception as error:
        raise ConfigError(
            f"transformers cannot train {model.source.name} ({gist(error)}); take another model."
        ) from error
    faults: list[str] = []
    for way, consequence in _WAYS:
        if not (fault := _try(way, model, expected)):
            way(model, rewind_as_asked)
            if faults:
                logger.warning("%s, because otherwise %s.", consequence, faults[-1])
            return
        faults.append(fault)
    raise ConfigError(
        f"{model.source.name} does not repeat its own gradients ({faults[-1]}); take another model."
    )


@without_logs()  # `rewind` would describe each attempt
def _try(way: Callable[..., None], model: Pretrained, expected: Gradients) -> str:
    def attempt() -> Gradients:
        way(model, rewind)  # as a budget would let every layer of so small an input run once
        return sampled_gradients(model, partial(model.probe_loss, is_plain=False))

    return next(iter(faults_of(model, attempt, expected).values()), "")


def _in_chunks(model: Pretrained, rewinding: Rewind) -> None:
    rewinding(model.base)


def _whole_layers(model: Pretrained, rewinding: Rewind) -> None:
    keep_whole(rewinding(model.base))
    model.defers_logits = False


def _stored(model: Pretrained, rewinding: Rewind) -> None:
    remove_rewinding(model.base)
    keep_attention_fused(model.base)
    model.defers_logits = False


_WAYS = (
    (_in_chunks, ""),
    (_whole_layers, "This model's MLPs and logits stay whole, which takes more memory"),
    (_stored, "This model stores all its activations, so its memory grows with depth"),
)
