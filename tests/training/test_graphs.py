"""One wait for the device in a step, and micro-batches that are captured and replayed.

Each test of replays runs on real CUDA graphs where there is a GPU. Its twin on the CPU's stand-in
shows only that we move batches, gradients and buffers rightly, not that CUDA captures the pass.
"""

import copy
import random
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch import nn

from revformer import OptimConfig, TrainerConfig
from revformer.hf.pretrained import PretrainedLM
from revformer.models.config import ModelConfig
from revformer.training import graphs
from revformer.training.callbacks.ngram_tables import NgramTables
from revformer.training.distributed.signals import StopSignals
from revformer.training.distributed.world import World
from revformer.training.limits import Limits, Progress
from revformer.training.step import Stepper
from tests.hf.tiny import save_base
from tests.support import Lambda, assert_equal
from tests.tiny_runs import ROOT, column, command, tiny, train, weights
from tests.training import recorder
from tests.training.regression import Regression, fit, make_model

GRAPHS = "trainer.cuda_graphs=true"
STAND_IN = """
import sys
from revformer.training import graphs
from tests.training import recorder
graphs.CAPTURES["cpu"] = lambda work: print("captured", file=sys.stderr) or recorder.capture(work)
"""


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def where(request, monkeypatch):
    """The trainer's options for a device that has graphs."""
    if request.param == "cuda":
        return {"device": "cuda", "deterministic": True}
    monkeypatch.setitem(graphs.CAPTURES, "cpu", recorder.capture)
    return {}


@pytest.fixture
def replays():
    with patch.object(
        graphs._Graph, "replay", autospec=True, side_effect=graphs._Graph.replay
    ) as spy:
        yield spy


class Dense(Regression):
    def loss(self, model, batch):
        x, real = batch
        return ((model(x).float() - x.flip(-1)).square() * real[..., None]).sum(), real.sum()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("batch_size", [2, 12])
def test_a_step_waits_once_however_many_micro_batches_it_has(batch_size, precision):
    task, waits, optim = Dense(), [], OptimConfig(decay_steps=10)
    batch = task.train_batch(range(1, 3))
    task.train_batch = lambda _: batch
    config = TrainerConfig(batch_size=batch_size, precision=precision)
    make = lambda model: torch.optim.AdamW(model.parameters(), fused=True)  # noqa: E731
    stepper = Stepper(make_model(), task, World.join("cpu"), config, optim, make, 0)
    progress = Progress(Limits(config, task))
    with StopSignals() as signals:
        stepper.take(progress, signals)
        with recorder.noting_waits(waits.append):
            stepper.take(progress, signals)
    assert waits == ["tolist"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "model.max_len=64 model.ff_chunks=3 model.loss_chunks=2",
        "model=performer model.redraw_every=2 trainer.precision=bf16",
        "model=performer model.slice_len=12 trainer.batch_size=5",
        "model.pattern=[full] model.memory=auto model.positions=axial trainer.precision=fp16",
        "model=delta data.start_len=16 data.growth_steps=2 trainer.steps=7",
        "task=mlm model.tie_layers=true model.depth=4",
    ],
)
def test_replays_train_as_ordinary_passes_do_bit_for_bit(
    options, where, replays, tmp_path, monkeypatch
):
    monkeypatch.setattr(NgramTables, "_can_be_sparse", lambda _: False)  # as on a GPU
    options = *options.split(), *(f"trainer.{key}={value}" for key, value in where.items())
    eager, graphed = train(tmp_path / "eager", *options), train(tmp_path / "b", *options, GRAPHS)
    assert replays.call_count >= 8
    assert column(graphed) == column(eager)
    assert_equal(weights(graphed), weights(eager))


@pytest.mark.parametrize("batch_size", [6, 2])  # at 2, the second rank has no examples
@pytest.mark.slow
def test_replays_on_two_ranks_train_as_ddp_does(batch_size, tmp_path):
    ranks = "trainer.nproc=2", f"trainer.batch_size={batch_size}"
    # Without the stand-in this falls back to DDP, with the dense gradients that a GPU has.
    eager, graphed = train(tmp_path / "eager", *ranks, GRAPHS), tmp_path / "graphed"
    (hook := tmp_path / "stand_in.py").write_text(STAND_IN)
    own = GRAPHS, f"imports=[{hook}]", f"hydra.run.dir={graphed}"
    said = command("revformer.train", *tiny(tmp_path, *ranks, *own), cwd=ROOT).stderr
    assert "captured" in said
    assert "cuda_graphs" not in said
    assert column(graphed) == column(eager)
    assert_equal(weights(graphed), weights(eager))


def test_an_overflow_in_a_replay_widens_the_range_as_in_an_ordinary_pass(where, replays, tmp_path):
    class Growing(Dense):
        def train_batch(self, indices):
            x, real = super().train_batch(indices)
            return x * (1e4 if indices[0] >= 18 else 1), real

    eager, graphed = (model := make_model()), copy.deepcopy(model)
    fit(eager, tmp_path / "eager", Growing(), **where, steps=7)
    fit(graphed, tmp_path / "graphed", Growing(), **where, steps=7, cuda_graphs=True)
    assert replays.call_count >= 15
    assert graphed.fraction_bits == eager.fraction_bits < 18
    assert_equal(graphed.state_dict(), eager.state_dict())


class Averaging(nn.Module):
    """Replaces its buffer in each pass."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        self.mean = (self.mean + x.detach().mean((0, 1))) / 2
        return x - self.mean


class Counting(nn.Module):
    """Depends on how often it has run, which only Python knows."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("layer", "is_replayed"),
    [
        (Averaging(), True),
        (nn.BatchNorm1d(4), True),
        (Lambda(lambda x: x / max(1.0, x.abs().max().item())), False),
        (Lambda(lambda x: x + 0 * random.random()), False),
    ],
    ids=["a new buffer", "a buffer in place", "reads a value", "draws on the host"],
)
def test_a_users_layer_is_replayed_rightly_or_not_at_all(
    layer, is_replayed, where, replays, tmp_path, caplog
):
    eager, graphed = (
        copy.deepcopy(model := nn.Sequential(make_model(), layer)),
        copy.deepcopy(model),
    )
    fit(eager, tmp_path / "eager", Dense(), **where)
    fit(graphed, tmp_path / "graphed", Dense(), **where, cuda_graphs=True)
    assert replays.called == is_replayed
    assert caplog.text.count("cuda_graphs") == (not is_replayed)
    assert_equal(graphed.state_dict(), eager.state_dict())


def test_a_replay_that_differs_is_not_used(where, replays, tmp_path, caplog):
    fit(nn.Sequential(make_model(), Counting()), tmp_path, Dense(), **where, cuda_graphs=True)
    assert "a replay differed" in caplog.text
    assert replays.call_count == 1


def test_what_cannot_be_captured_trains_with_a_warning(tmp_path, caplog, monkeypatch):
    train(tmp_path / "cpu", GRAPHS, "trainer.steps=1")
    assert "the device is no GPU" in caplog.text
    monkeypatch.setitem(graphs.CAPTURES, "cpu", None)
    train(tmp_path / "skipping", GRAPHS, "model.layer_dropout=0.1", "trainer.steps=1")
    assert "layer_dropout decides on the host" in caplog.text


def test_an_optimizer_that_replaces_the_weights_tensors_ends_the_replays(where, tmp_path, caplog):
    class Rebinding(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data = p.data - 0.1 * p.grad

    eager, graphed = (model := make_model()), copy.deepcopy(model)
    options = {"task": Dense(), "optimizers": lambda m: Rebinding(m.parameters()), "batch_size": 8}
    options |= where
    fit(eager, tmp_path / "eager", **options)
    fit(graphed, tmp_path / "graphed", **options, cuda_graphs=True)
    assert "a parameter has been replaced" in caplog.text
    assert_equal(graphed.state_dict(), eager.state_dict())


def test_a_buffer_that_grows_between_steps_ends_the_replays(where, tmp_path, caplog):
    class Growing(Dense):
        def measure(self, model, batch):
            model.table = model.table.new_zeros(len(model.table) + 1)
            return super().measure(model, batch)

    (model := make_model()).register_buffer("table", torch.zeros(1))
    fit(model, tmp_path, Growing(), **where, cuda_graphs=True, eval_every=2)
    assert "a buffer resized" in caplog.text


def test_in_a_rehearsal_a_llama_reads_no_value(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    model = PretrainedLM(ModelConfig(pretrained=str(save_base(tmp_path)))).train()
    x, documents = torch.randint(9, (2, 12)), (torch.arange(12) // 5).expand(2, 12)
    outside, inside = [], []
    for waits, context in (outside, nullcontext()), (inside, graphs._warming_up()):
        with context, recorder.noting_waits(waits.append):
            for options in {}, {"documents": documents}:
                model(x, targets=x, **options).backward()
    assert outside
    assert inside == []
