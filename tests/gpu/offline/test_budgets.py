"""Whole steps of the trainer on a fake GPU: what they launch, and how often they wait for it.

Unless a test says otherwise, the work is one sequence of 4,096 tokens at dim 512, in bf16.
"""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from revformer import OptimConfig, Task, TrainerConfig
from revformer.kernels.delta import library
from revformer.models.language_model import LanguageModel
from revformer.registry import find_part
from revformer.training.distributed.signals import StopSignals
from revformer.training.distributed.world import World
from revformer.training.limits import Limits, Progress
from revformer.training.step import Stepper
from tests.gpu.offline.fake_gpu import fake_gpu
from tests.tiny_runs import configure

KINDS = ["model=lsh", "model=favor", "model.pattern=[delta]", "model.pattern=[local]"]


class Tokens(Task):
    targets_per_example = 4096

    def __init__(self, is_packed=False):
        self.is_packed = is_packed

    def train_batch(self, indices):
        return torch.zeros(len(indices), 4096, dtype=torch.long)

    def loss(self, model, x):
        return model(x, targets=x, reduction="sum", documents=x if self.is_packed else None), 4096


class Healthy(World):
    """A fake device has no values, so this says that the loss is finite and no alarm has rung."""

    def sum(self, values):
        super().sum(values)
        return [1.0, 4096, 0, 0, 1.0, 1.0, 0, 0, 0, 0]


def stepper_for(model, task, optimizer="adamw"):
    world, optim = (
        Healthy(0, 1, torch.device("cuda", 0)),
        OptimConfig(name=optimizer, decay_steps=9),
    )
    make = lambda model: find_part("optimizer", optimizer, "")(model, optim)  # noqa: E731
    return Stepper(
        model, task, world, TrainerConfig(batch_size=1, micro_batch_size=1), optim, make, 0
    )


def second_step(gpu, stepper):
    """The first one fills caches. Returns the launches before the optimizer's, and those."""
    marks = []
    for optimizer in stepper.optimizers:
        optimizer.register_step_pre_hook(lambda *_: marks.append(len(gpu.launches)))
    with StopSignals() as signals:
        for step in range(2):
            gpu.clear()
            marks.clear()
            stepper.take(Progress(Limits(TrainerConfig(), Tokens()), step), signals)
    return gpu.launches[: marks[0]], gpu.launches[marks[-1] :]


def model_of(*overrides, **changes):
    sizes = "model.dim=512", "model.heads=8", "data.seq_len=4096"
    config = replace(configure(*sizes, *overrides).model, max_len=4096, **changes)

    def build():
        with torch.device("cuda", 0):
            return LanguageModel(config)

    return build


def per_layer(*overrides, is_packed=False, capability=90):
    """The launches that one more layer adds, by name. Each step must wait exactly once."""
    counts = []
    for build in [model_of(*overrides, depth=depth, tie_layers=False) for depth in (1, 2)]:
        with fake_gpu(capability) as gpu:
            launches, _ = second_step(gpu, stepper_for(build(), Tokens(is_packed)))
        assert gpu.waits == ["tolist"]
        assert len({launch.thread for launch in launches}) == 2  # autograd has one for the device
        counts.append(Counter(launch.name for launch in launches))
    return counts[1] - counts[0]


@pytest.mark.parametrize("model", [*KINDS, "+experiment=enwik8"])
def test_a_layer_takes_at_most_110_launches(model):
    counts = per_layer(model)
    assert 60 < counts.total() <= 110, counts


@pytest.mark.parametrize("model", KINDS)
def test_packed_documents_take_at_most_a_fifth_more(model):
    assert per_layer(model, is_packed=True).total() <= 1.2 * per_layer(model).total()


@pytest.mark.parametrize("model", ["reformer", "performer", "delta", "long", "transformer"])
def test_a_whole_step_of_each_preset_waits_once(model):
    build = model_of(f"model={model}", depth=4, dropout=0.1, attn_dropout=0.1)
    with fake_gpu() as gpu:
        second_step(gpu, stepper_for(build(), Tokens(), "muon"))
    assert gpu.waits == ["tolist"]


@pytest.mark.parametrize("model", ["lsh", "delta"])
def test_muon_takes_at_most_20_launches_a_layer(model):
    build = model_of(f"model={model}", depth=6)
    with fake_gpu() as gpu:
        _, launches = second_step(gpu, stepper_for(build(), Tokens(), "muon"))
    assert any(launch.name == "aten.baddbmm" for launch in launches)
    assert len(launches) <= 20 * 6


def test_without_fla_the_delta_rule_takes_at_most_600_launches(monkeypatch):
    monkeypatch.setattr(library, "takes", lambda inputs: False)
    counts = per_layer("model.pattern=[delta]")
    assert counts["aten.bmm"]
    assert counts.total() <= 600


@pytest.mark.parametrize(("model", "most"), zip(KINDS, [110, 120, 600, 110], strict=True))
def test_a_t4_takes_the_kernels(model, most):
    assert per_layer(model, capability=75).total() <= most
