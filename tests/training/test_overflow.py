"""A run outlives an overflow of its streams."""

import copy

import pytest
import torch
from torch import nn

import revformer
from revformer.training.checkpoints.format import list_checkpoints
from tests.support import Mlp, assert_equal, make_stack, plain_forward
from tests.tiny_runs import assert_same_run, column, weights
from tests.training.regression import Regression, fit, make_model


class Spike(Regression):
    """Example 14, in the second micro-batch of step 3, lies beyond the default range."""

    def __init__(self, at=14, size=20_000.0):
        super().__init__()
        self.at, self.size = at, size

    def train_batch(self, indices):
        x, real = super().train_batch(indices)
        return x * torch.tensor([self.size if n == self.at else 1 for n in indices])[
            :, None, None
        ], real


class InFloats(nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def forward(self, x):
        return plain_forward(self.stack, x)


@pytest.mark.parametrize("options", [{}, {"nproc": 2}, {"nproc": 2, "strategy": "fsdp"}], ids=str)
def test_the_step_is_taken_again_in_a_wider_range_as_floats_would_take_it(options, tmp_path):
    model = make_model()
    fit(InFloats(copy.deepcopy(model)), tmp_path / "floats", Spike())
    fit(model, run := tmp_path / "run", Spike(), **options)
    assert column(run, "train/fraction_bits") == [model.fraction_bits] == [16]
    for key in "train/loss", "train/grad_norm":
        assert column(run, key) == pytest.approx(column(tmp_path / "floats", key), rel=1e-3)


def test_a_resume_before_or_after_the_widening_equals_the_unbroken_stored_run(tmp_path, capsys):
    model, options = make_stack(2, Mlp), {"steps": 6, "save_every": 1, "keep_last": 6}
    (stored := copy.deepcopy(model)).memory = "store"
    fit(stored, whole := tmp_path / "whole", Spike(), **options)
    assert "step 3: a stream overflowed" in capsys.readouterr().out
    for step in 2, 4:
        start, branch = list_checkpoints(whole)[step - 1], tmp_path / str(step)
        fit(copy.deepcopy(model), branch, Spike(), resume=start, **options)
        assert column(branch) == column(whole)[step:]
        assert_equal(weights(branch), weights(whole))
    assert revformer.load(whole, model=make_model()).fraction_bits == 16


def test_the_spoilt_try_leaves_no_trace_in_buffers(tmp_path):
    model = nn.Sequential(make_model(), nn.BatchNorm1d(4))
    fit(model, tmp_path, Spike())
    assert column(tmp_path, "train/fraction_bits")
    assert model[1].num_batches_tracked == 4 * 3


def test_an_overflow_in_validation_does_not_change_the_training(tmp_path):
    task, model = Regression(), make_model()
    fit(copy.deepcopy(model), tmp_path / "plain", task)
    task.val_batch = Spike(at=3).train_batch
    score = fit(model, tmp_path / "run", task, eval_every=1)["loss"]
    assert_same_run(tmp_path / "run", tmp_path / "plain")
    total, count = task.loss(InFloats(model), task.val_batch(range(7)))
    assert score == pytest.approx((total / count).item(), rel=1e-4)
    assert model.fraction_bits == 18


def test_a_value_beyond_any_range_ends_the_run(tmp_path):
    with pytest.raises(revformer.StreamOverflowError, match=r"has diverged.*lower optim\.lr"):
        fit(make_model(), tmp_path, Spike(size=1e12))


class Tiny(Regression):
    def loss(self, model, batch):
        return super().loss(lambda x: model(x * 1e-6) * 1e6, batch)


@pytest.mark.parametrize("options", [{}, {"nproc": 2}], ids=str)
def test_inputs_far_below_the_grid_train_as_floats_would(options, tmp_path):
    model = make_stack(2, lambda: nn.Linear(8, 8, bias=False))
    fit(InFloats(copy.deepcopy(model)), tmp_path / "floats", Tiny())
    fit(model, tmp_path / "run", Tiny(), **options)
    for key in "train/loss", "val/loss":
        assert column(tmp_path / "run", key) == pytest.approx(
            column(tmp_path / "floats", key), rel=1e-4
        )
