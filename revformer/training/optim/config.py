"""The settings of the optimizers, and the schedule of their learning rate."""

import math
from dataclasses import dataclass
from typing import Any

from revformer.registry import find_part
from revformer.settings import Rules, Section, setting


@dataclass
class OptimConfig(Section):
    """docs/configuration.md explains each field."""

    _prefix = "optim."
    _resume = "by request"

    name: str = setting("muon", Rules(resume="fixed"))
    lr: float = setting(1e-2, Rules(least=0))
    weight_decay: float = setting(0.1, Rules(least=0))
    beta1: float = setting(0.9, Rules(is_probability=True))
    beta2: float = setting(0.95, Rules(is_probability=True))
    clip: float | None = setting(1.0, Rules(least=0))
    warmup_steps: int = setting(20, Rules(least=0))
    decay_steps: int | None = setting(None, Rules(least=0))
    decay_shape: str = setting("linear", Rules(choices=("linear", "cosine", "constant")))
    final_lr_ratio: float = setting(0.02, Rules(least=0))
    options: dict[str, Any] = setting({})

    def __post_init__(self) -> None:
        super().__post_init__()
        find_part("optimizer", self.name, "optim.name")

    def share_of_peak(self, step: int, steps: int) -> float:
        """Of the learning rate, for the update after `step` finished ones in a run of `steps`."""
        end = steps if self.decay_steps is None else self.decay_steps
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if self.decay_shape == "constant" or end <= self.warmup_steps:
            return 1.0
        left = max(0, (end - step) / (end - self.warmup_steps))
        if self.decay_shape == "cosine":
            left = math.sin(left * math.pi / 2) ** 2
        return self.final_lr_ratio + (1 - self.final_lr_ratio) * left
