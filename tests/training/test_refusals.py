"""Runs that would end well and be worthless are refused before they cost any time."""

import collections

import pytest
import torch
from torch import nn

import revformer
from revformer import CheckpointError, ConfigError
from revformer.training.checkpoints.format import list_checkpoints
from tests.support import slow
from tests.tiny_runs import train
from tests.training.regression import fit, make_model

WAYS = {
    "next token": lambda x, training: x.roll(-1, 1),
    "mean": lambda x, training: x - x.mean(1, keepdim=True),
    "only in training": lambda x, training: x.flip(1) if training else x,
    "within blocks": lambda x, _: torch.cat([part.flip(1) for part in x.split(4, 1)], 1),
}


@revformer.register("attention", "peeking")
@revformer.register("feed_forward", "peeking")
class Peeking(nn.Module):
    """Its gate starts at zero, so at first it looks harmless."""

    def __init__(self, config, index):
        super().__init__()
        self.way, self.gate = config.options["way"], nn.Parameter(torch.zeros(()))

    def forward(self, x, mask=None):
        return self.gate * WAYS[self.way](x, self.training)


@revformer.register("attention", "both_ways")
def both_ways(config, index):
    return revformer.FullAttention(config.dim, config.heads, causal=False)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["model.pattern=[local,peeking]", "model.feed_forward=peeking"])
@pytest.mark.parametrize("way", WAYS)
def test_a_layer_that_looks_ahead_is_refused_in_a_causal_model_only(way, place, tmp_path):
    keys = place, f"+model.options.way={way}", "trainer.steps=1"
    with pytest.raises(ConfigError, match="is causal, but its layer Peeking looks ahead"):
        train(tmp_path / "causal", *keys)
    assert not list_checkpoints(tmp_path / "causal")
    train(tmp_path / "masked", *keys, "task=mlm")


@pytest.mark.parametrize(
    "ranks", ["trainer.nproc=1", *slow("trainer.nproc=2 trainer.strategy=fsdp")]
)
def test_so_is_a_layer_of_ours_that_is_built_to_look_both_ways(ranks, tmp_path):
    with pytest.raises(ConfigError, match="FullAttention looks ahead"):
        train(
            tmp_path / "run", "model.pattern=[both_ways]", f"imports=[{__name__}]", *ranks.split()
        )


@pytest.mark.parametrize("is_lazy", [False, True])
def test_an_optimizer_whose_state_cannot_be_saved_is_refused_at_once(is_lazy, tmp_path):
    class Remembering(torch.optim.SGD):
        def remember(self):
            self.state[self.param_groups[0]["params"][0]]["last"] = collections.deque()

        def step(self):
            self.remember()
            super().step()

    def make(model):
        optimizer = Remembering(model.parameters(), 0.1)
        is_lazy or optimizer.remember()
        return optimizer

    with pytest.raises(CheckpointError, match="holds a deque"):
        fit(make_model(), tmp_path, optimizers=make)
    assert not list_checkpoints(tmp_path)
