"""The settings of the optimizers, and the schedule of their learning rate."""

import math
from dataclasses import dataclass
from typing import Any

from revformer.registry import find_part
from revformer.settings import Rules, Section, setting


@dataclass
class OptimConfig(Section):
    """The `optim.*` keys: the optimizer and the schedule of its learning rate.

    Examples:
        >>> optim = revformer.OptimConfig(name="adamw", lr=1e-3, warmup_steps=100)
    """

    _prefix = "optim."
    _resume = "by request"

    name: str = setting("muon", Rules(resume="fixed"))
    """`muon` for hidden matrices with AdamW for the rest, `adamw`, `adamw8bit`, or one that you
    have registered.
    """
    lr: float = setting(1e-2, Rules(least=0))
    """The peak learning rate. On the command line, `optim=adamw` takes 0.006."""
    weight_decay: float = setting(0.1, Rules(least=0))
    """The weight decay. Norms and biases get none."""
    beta1: float = setting(0.9, Rules(is_probability=True))
    """AdamW's decay of the mean gradient."""
    beta2: float = setting(0.95, Rules(is_probability=True))
    """AdamW's decay of the mean squared gradient."""
    clip: float | None = setting(1.0, Rules(least=0))
    """The largest norm of the gradient, or null for no clipping."""
    warmup_steps: int = setting(20, Rules(least=0))
    """The steps over which the learning rate rises to its peak."""
    decay_steps: int | None = setting(None, Rules(least=0))
    """The step at which the decay ends; the end of the run by default."""
    decay_shape: str = setting("linear", Rules(choices=("linear", "cosine", "constant")))
    """How the learning rate falls after the warm-up."""
    final_lr_ratio: float = setting(0.02, Rules(least=0))
    """The last learning rate, as a multiple of `lr`."""
    options: dict[str, Any] = setting({})
    """Settings for your own optimizer."""
    embedding_lr_ratio: float = setting(1.0, Rules(least=1e-6, resume="fixed"))
    """The learning rate of our models' untied input embeddings, as a multiple of `lr`."""
    ngram_lr_ratio: float = setting(5.0, Rules(least=0))
    """The learning rate of n-gram tables, as a multiple of `lr`."""
    clear_ngrams: bool = False
    """Whether n-gram tables are learned anew in each epoch. It is on for `task=lm` with tables."""
    head_lr_ratio: float = setting(1.0, Rules(least=1e-6, resume="fixed"))
    """The learning rate of a pretrained model's new head, as a multiple of `lr`."""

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
