"""The optimizer `adamw`."""

import torch
from torch import nn

from revformer.registry import register
from revformer.training.optim.config import OptimConfig


@register("optimizer", "adamw")
def _build(model: nn.Module, config: OptimConfig) -> torch.optim.AdamW:
    return adamw([p for p in model.parameters() if p.requires_grad], config)


def adamw(parameters: list[nn.Parameter], config: OptimConfig) -> torch.optim.AdamW:
    """Norms and biases do not decay."""
    groups = [
        {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, config.lr, (config.beta1, config.beta2), fused=True)
