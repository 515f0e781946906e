"""Our CPU kernels inside a transformers model. They change its results only by rounding, and by
which numbers attention's dropout draws."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from revformer.hf.fast import attention, elementwise, functions, lora
from revformer.hf.hub import gist
from revformer.hf.probes import (
    NOT_THE_MODELS,
    Faults,
    Gradients,
    faults_of,
    is_coarse,
    outputs_of,
    probe_tokens,
    sampled_gradients,
)
from revformer.kernels.build import kernels_are_on
from revformer.reversible.forwards import remove_forwards
from revformer.reversible.trials import noise_like

logger = logging.getLogger(__name__)

# Each installs its wrappers wherever they may apply.
PATHS: dict[str, Callable[[Any], Any]] = {
    "attention": attention.install,
    "LoRA": lora.install,
    "norms": elementwise.install_norms,
    "MLPs": elementwise.install_mlps,
    "rotary positions": functions.install_rotary,
    "the delta rule": functions.install_delta_rule,
    "the convolution": functions.install_convolution,
}


def use_fast_paths(model: Any, has_real_weights: bool = True) -> None:
    """Those with which a few tokens get the model's own gradients. A dry run's stand-in has zeros
    for weights, so it gets those that run."""
    if not (kernels_are_on() and all(p.is_cpu for p in model.parameters())):
        return
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.use_kernels:
            part.set_use_kernels(False)  # or each call of `train` would take our wrappers away

    @cache
    def expected(row: int) -> Gradients:
        return _gradients_with([], model, row) if has_real_weights else {}

    try:
        expected(0)
    except NOT_THE_MODELS:
        raise
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        logger.info("This model keeps its own code, since it cannot be probed (%s).", gist(error))
        return

    def faults_with(names: list[str], row: int) -> Faults:
        return faults_of(model, partial(_gradients_with, names, model, row), expected(row))

    def fault_with(names: list[str]) -> str:
        faults = faults_with(names, 0)
        if faults and is_coarse(model):
            # In 16 bits, rounding alone throws off a few of a deep model's many gradients. It hits
            # others on other tokens, while a wrong path spoils the same ones again.
            faults = {name: x for name, x in faults_with(names, 1).items() if name in faults}
        return next(iter(faults.values()), "")

    if not fault_with([*PATHS]):
        return
    faults = {name: fault_with([name]) for name in PATHS}
    for name in filter(faults.get, PATHS):
        logger.info("This model keeps its own code for %s, since with ours %s.", name, faults[name])
    if fault_with([name for name in PATHS if not faults[name]]):
        remove_fast_paths(model)


def remove_fast_paths(model: nn.Module) -> None:
    remove_forwards(model, lambda forward: forward.is_fast_path)


def _gradients_with(names: list[str], model: Any, row: int) -> Gradients:
    """The model is left with just these paths."""
    remove_fast_paths(model)
    for name in names:
        PATHS[name](model)
    return sampled_gradients(model, partial(_loss, model, row), is_training=False)


def _loss(model: Any, row: int) -> torch.Tensor:
    outputs = outputs_of(model, probe_tokens(model)[row, None]).double()
    return (outputs - noise_like(outputs)).square().mean()
