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
    embedding_lr_ratio: float = setting(1.0, Rules(least=1e-6, resume="fixed"))
    ngram_lr_ratio: float = setting(5.0, Rules(least=0))
    clear_ngrams: bool = False
    head_lr_ratio: float = setting(1.0, Rules(least=1e-6, resume="fixed"))

    def __post_init__(self) -> None:
        super().__post_init__()
        find_part("optimizer", self.name, "optim.name")

    def share_of_peak(self, step: int, steps: int | None, time_left: float = 1.0) -> float:
        """The fraction of the peak learning rate, after `step` finished steps in a run of `steps`.

        The decay follows the steps or the time that is left, whichever is further on.
        """
        end, left = steps if self.decay_steps is None else self.decay_steps, time_left
        if end is not None and end > self.warmup_steps:
            left = min(left, max(0, (end - step) / (end - self.warmup_steps)))
        if self.decay_shape == "cosine":
            left = math.sin(left * math.pi / 2) ** 2
        decayed = self.final_lr_ratio + (1 - self.final_lr_ratio) * left
        share = 1.0 if self.decay_shape == "constant" or left == 1 else decayed
        return min(share, (step + 1) / self.warmup_steps) if step < self.warmup_steps else share
