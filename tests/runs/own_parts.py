"""A user's module, with a part of each kind. It uses public names only."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import revformer


@revformer.register("attention", "running_mean")
class RunningMean(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        self.mix, self.gain = nn.Linear(config.dim, config.dim), config.options["gain"]

    def forward(self, x, mask=None):
        return self.gain * self.mix(x).cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


@revformer.register("feed_forward", "shifted")
class Shifted(nn.Module):
    """Looks at the token before, so it is not position-wise."""

    def __init__(self, config, index):
        super().__init__()
        self.mix = nn.Linear(config.dim, config.dim)
        self.register_buffer("fixed", torch.randn(config.dim), persistent=False)

    def forward(self, x):
        return self.mix(x + self.fixed * F.pad(x, (0, 0, 1, -1))).tanh()


@revformer.register("optimizer", "sgd")
def sgd(model, config):
    return torch.optim.SGD(model.parameters(), config.lr, config.options.get("momentum", 0.9))


class Bigram(nn.Embedding):
    def generate(self, prompt, max_new_tokens, temperature):
        for _ in range(max_new_tokens):
            prompt = torch.cat([prompt, self(prompt[:, -1:]).argmax(-1)], 1)
        return prompt


@revformer.register("task", "alphabet")
class Alphabet(revformer.DatasetTask):
    default_settings = {"trainer.batch_size": 6}

    def __init__(self, config):
        pairs = [(letter, letter + 1) for letter in range(ord("a"), ord("g"))]
        super().__init__(pairs, pairs, cross_entropy)
        config.task.options["size"] = np.int64(128)

    def metrics(self, totals):
        return super().metrics(totals) | {"count": np.float32(totals["count"])}

    @staticmethod
    def build_model(config):
        return Bigram(config.task.options["size"], 128)


@revformer.register("task", "halves")
class Halves(Alphabet):
    def __init__(self, config, scoring):
        scored = {"val": [(1, 2)], "test": [(3, 4), (5, 6)]}[scoring.split]
        revformer.DatasetTask.__init__(self, [(1, 2)], scored, cross_entropy)
        config.task.options["size"] = 8


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[0])


@revformer.register("task", "scaled")
class Scaled(Alphabet):
    """Derives settings from others, and completes its options in both places."""

    def __init__(self, config):
        super().__init__(config)
        config.trainer.batch_size *= 2
        config.trainer.max_epochs = 100
        config.task.options["names"] = {1: config.task.options.get("name", "a")}

    @staticmethod
    def build_model(config):
        config.task.options["first"] = config.task.options["names"][1]
        return Alphabet.build_model(config)


@revformer.register("optimizer", "by_part")
def by_part(model, config):
    """Tells the parts apart by their names and their shapes. Adagrad makes its state at once."""
    body = getattr(model, "base", None) or model.stack
    others = [p for p in model.parameters() if len(p) >= 256 and p not in {*body.parameters()}]
    others = others or model.head.parameters()
    return [torch.optim.Adagrad(body.parameters(), config.lr), torch.optim.SGD(others, config.lr)]


@revformer.register("feed_forward", "normed")
def normed(config, index):
    return nn.utils.parametrizations.weight_norm(nn.Linear(config.dim, config.dim))
