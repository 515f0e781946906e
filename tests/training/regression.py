"""A user's own task and model, for the trainer from Python."""

import math

import torch

from revformer import OptimConfig, Task, Trainer, TrainerConfig
from tests.support import Mlp, make_stack


class Regression(Task):
    """Example n has n % 5 real positions, so micro-batches hold different counts, at times none."""

    def __init__(self, gain=1.0, spoilt_from=math.inf):
        self.gain, self.spoilt_from = gain, spoilt_from

    def train_batch(self, indices):
        x = torch.stack([torch.arange(32.0).mul(n + 1).sin().view(4, 8) for n in indices])
        real = torch.arange(4) < torch.tensor([n % 5 for n in indices])[:, None]
        return x * (math.nan if indices[0] >= self.spoilt_from else 1), real

    def loss(self, model, batch):
        x, real = batch
        return (model(x).float() - x.flip(-1))[real].square().sum() * self.gain, real.sum()

    def val_size(self):
        return 7

    val_batch = train_batch


def make_model():
    return make_stack(2, lambda: Mlp(dropout=0))


def fit(model, directory, task=None, optim=None, optimizers=None, resume=None, **options):
    options = {
        "steps": 4,
        "batch_size": 6,
        "log_every": 1,
        "precision": "fp32",
        "device": "cpu",
    } | options
    optim = optim or OptimConfig(
        "adamw", 1e-2, weight_decay=0, clip=0.5, warmup_steps=0, decay_shape="constant"
    )
    parts = model, task or Regression(), directory, TrainerConfig(**options), optim
    return Trainer(*parts, optimizers=optimizers).fit(resume)
