"""The optimizers and the schedule of their learning rate."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from revformer.errors import ConfigError, require_at_least, require_choice
from revformer.reversible.blocks import ReversibleBlock
from revformer.training.muon import Float32Muon


@dataclass
class OptimConfig:
    """docs/configuration.md explains each field."""

    name: str = "muon"
    lr: float = 1e-2
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    clip: float | None = 1.0
    warmup_steps: int = 20
    decay_steps: int | None = None
    decay_shape: str = "linear"
    final_lr_ratio: float = 0.02

    def __post_init__(self) -> None:
        def named(names: str) -> dict:
            return {f"optim.{name}": getattr(self, name) for name in names.split()}

        require_choice(("adamw", "muon"), **named("name"))
        require_choice(("linear", "cosine", "constant"), **named("decay_shape"))
        require_at_least(0, **named("lr weight_decay clip warmup_steps decay_steps final_lr_ratio"))
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1):
            raise ConfigError("optim.beta1 and optim.beta2 must be at least 0 and less than 1.")

    def learning_rate(self, step: int) -> float:
        """For the update after `step` finished ones. Stays at its final value after the decay."""
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        if self.decay_shape == "constant" or (self.decay_steps or 0) <= self.warmup_steps:
            return self.lr
        assert self.decay_steps is not None
        left = max(0, (self.decay_steps - step) / (self.decay_steps - self.warmup_steps))
        if self.decay_shape == "cosine":
            left = math.sin(left * math.pi / 2) ** 2
        return self.lr * (self.final_lr_ratio + (1 - self.final_lr_ratio) * left)


def build_optimizers(
    model: nn.Module, config: OptimConfig, precision: str
) -> list[torch.optim.Optimizer]:
    """AdamW, and with `name=muon`, Muon for the weights of the hidden linear layers."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ConfigError("The model has no parameter that requires a gradient; unfreeze some.")
    hidden = _hidden_matrices(model) if config.name == "muon" else set()
    matrices = [parameter for parameter in trainable if id(parameter) in hidden]
    rest = [parameter for parameter in trainable if id(parameter) not in hidden]
    groups = [
        {"params": [p for p in rest if p.dim() >= 2], "weight_decay": config.weight_decay},
        {"params": [p for p in rest if p.dim() < 2], "weight_decay": 0.0},
    ]
    betas = (config.beta1, config.beta2)
    optimizers: list[torch.optim.Optimizer] = []
    if rest:
        optimizers.append(torch.optim.AdamW(groups, config.lr, betas, fused=True))
    # Muon's updates are scaled to the size of AdamW's, so that one learning rate serves both.
    if matrices and precision == "fp32":
        optimizers.append(Float32Muon(matrices, config.lr, config.weight_decay))
    elif matrices:
        optimizers.append(
            torch.optim.Muon(
                matrices, config.lr, config.weight_decay, adjust_lr_fn="match_rms_adamw"
            )
        )
    return optimizers


def _hidden_matrices(model: nn.Module) -> set[int]:
    """Those inside reversible blocks or, in a model without any, all but the last layer's."""
    blocks: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, ReversibleBlock)
    ]
    layers = [m for root in blocks or [model] for m in root.modules() if isinstance(m, nn.Linear)]
    return {id(layer.weight) for layer in (layers if blocks else layers[:-1])}
