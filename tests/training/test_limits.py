"""When a run ends. `trainer.max_minutes` is tested on a clock that only the task moves."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from revformer import OptimConfig
from revformer.errors import ConfigError
from revformer.runs import opening
from revformer.training import limits
from tests.tiny_runs import column, configure, train
from tests.training.regression import Regression, fit, make_model

LINEAR = OptimConfig("adamw", 1e-2, warmup_steps=0, final_lr_ratio=0.1)


class Slow(Regression):
    """A step takes 10 seconds on rank 0, and on any other rank an hour."""

    def __init__(self, stop_at=None):
        super().__init__()
        self._stop_at, self._now = stop_at, 0.0

    def val_size(self):  # which each rank asks before it reads its clock
        limits.time = SimpleNamespace(monotonic=lambda: self._now, time=lambda: 0.0)
        return super().val_size()

    def train_batch(self, indices):
        self._now += 3600 if dist.is_initialized() and dist.get_rank() else 10
        if indices[0] == self._stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().train_batch(indices)


@pytest.fixture(autouse=True)
def _real_clock_afterwards(monkeypatch):
    monkeypatch.setattr(limits, "time", limits.time)


def timed(directory, task=None, nproc=1, **options):
    options = {"steps": None, "max_minutes": 1.75, "micro_batch_size": 6 // nproc} | options
    return fit(make_model(), directory, task or Slow(), LINEAR, nproc=nproc, **options)


@pytest.mark.parametrize("nproc", [1, 2])
def test_the_last_step_that_fits_has_the_final_rate_on_all_ranks(nproc, tmp_path):
    assert "loss" in timed(tmp_path, nproc=nproc)
    seconds = [0, 10, *range(30, 100, 10), 105]  # it takes two steps to know how long one is
    assert column(tmp_path, "train/seconds") == seconds
    rates = [1e-2 * (0.1 + 0.9 * (1 - s / 105)) for s in seconds]
    assert column(tmp_path, "train/lr") == pytest.approx(rates)


def test_steps_that_end_sooner_complete_the_schedule_too(tmp_path):
    timed(tmp_path, steps=4)
    assert column(tmp_path, "train/lr") == pytest.approx([0.01, 0.00775, 0.0055, 0.00325])


def test_a_resumed_run_has_the_time_that_was_left_and_goes_on_only_with_more(tmp_path, capsys):
    with pytest.raises(SystemExit):
        timed(tmp_path, Slow(stop_at=24))
    assert column(tmp_path, "train/seconds")[-1] == 50
    for _ in range(2):
        timed(tmp_path)
        assert column(tmp_path, "step")[-1] == 10
    assert "finished at step 10; raise trainer.max_minutes" in capsys.readouterr().out
    rates = column(tmp_path, "train/lr")
    assert rates == sorted(rates, reverse=True)
    timed(tmp_path, max_minutes=2.5)
    assert column(tmp_path, "step")[-1] == 14
    assert column(tmp_path, "train/lr")[-1] == pytest.approx(1e-3)


def test_preparing_the_data_counts(tmp_path, monkeypatch, capsys):
    readings = iter([0, 3600])
    hour = SimpleNamespace(monotonic=lambda: next(readings), time=limits.time.time)
    monkeypatch.setattr(opening, "time", hour)
    run = train(tmp_path / "run", "trainer.max_minutes=59")
    assert column(run, "step") == [1]
    assert "the start has used up trainer.max_minutes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("trainer.max_minutes=5", None),
        ("trainer.max_minutes=5 +experiment=enwik8", None),
        ("trainer.max_minutes=5 trainer.steps=9", 9),
        ("trainer.max_epochs=2", None),
        ("+experiment=quick", None),
        ("+experiment=quick trainer.steps=9", 9),
    ],
)
def test_a_time_takes_the_place_of_steps_that_nobody_named_with_it(overrides, steps):
    assert configure(*overrides.split()).trainer.steps == steps


def test_a_growing_length_needs_its_own_number_of_steps(tmp_path):
    with pytest.raises(ConfigError, match=r"set data\.growth_steps"):
        train(tmp_path / "run", "trainer.max_minutes=1", "data.start_len=8")


def test_epochs_end_a_run_and_its_schedule(tmp_path, capsys):
    run = train(tmp_path / "run", "trainer.steps=99", "trainer.max_epochs=0.5")
    assert column(run, "step")[-1] == (5409 // 32 - 1) // 2 // 6
    assert column(run, "train/lr")[-1] < 0.11 * max(column(run, "train/lr"))
    train(run, f"resume={run}")
    assert "raise trainer.max_epochs to go on" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="no epochs"):
        fit(make_model(), tmp_path / "other", max_epochs=1)
