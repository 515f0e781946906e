"""Redraws the random features of FAVOR+ layers, by the step's number."""

from collections.abc import Iterable

from torch.optim import Optimizer

from revformer.models.attention.favor import redraw_features
from revformer.training.callbacks.base import Callback
from revformer.training.limits import Progress


class FeatureRedraws(Callback):
    def before_step(self, progress: Progress, optimizers: Iterable[Optimizer]) -> None:
        redraw_features(self.session.model, progress.step)
