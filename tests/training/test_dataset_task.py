import copy
import multiprocessing
import os
import random
import signal
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ChainDataset, Dataset, TensorDataset

from revformer import CheckpointError, DatasetTask, RevformerError
from tests.tiny_runs import assert_same_run, column
from tests.training.regression import fit


class Augmented(Dataset):
    """Draws from all three generators, as augmentation does."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        noise = torch.randn(8) + np.random.rand() + random.random()
        return {"x": torch.arange(8.0).mul(index).sin() + noise, "index": index}


def squared(model, batch):
    return (model(batch["x"]) - batch["x"].flip(-1)).square().sum(), batch["x"].numel()


def make_task(**options):
    return DatasetTask(Augmented(), Augmented(), squared, **options)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2))


def test_each_epoch_has_every_example_once_in_a_new_order_with_new_augmentation():
    first, second = (make_task().train_batch(range(n, n + 10)) for n in (0, 10))
    assert sorted(first["index"].tolist()) == sorted(second["index"].tolist()) == [*range(10)]
    assert first["index"].tolist() != second["index"].tolist()
    assert len(torch.cat([first["x"], second["x"]]).unique(dim=0)) == 20


def test_validation_is_the_mean_over_every_example(tmp_path):
    data, model = TensorDataset(x := torch.randn(7, 8)), make_model()
    task = DatasetTask(
        data,
        data,
        lambda m, x: (m(x).abs().sum(), len(x)),
        lambda rows: torch.stack([r[0] for r in rows]),
    )
    assert fit(model, tmp_path, task)["loss"] == pytest.approx(
        model.eval()(x).abs().sum().item() / 7
    )


def test_workers_a_resume_and_ranks_change_nothing(tmp_path):
    fit(make_model(), whole := tmp_path / "whole", make_task(), steps=5)
    fit(make_model(), run := tmp_path / "run", make_task(workers=2), steps=2)
    fit(make_model(), run, make_task(workers=1), steps=5)
    assert_same_run(run, whole)
    fit(make_model(), tmp_path / "ranks", make_task(workers=1), steps=5, nproc=2)
    assert column(tmp_path / "ranks") == pytest.approx(column(whole), rel=1e-5)


class Signalled(Augmented):
    """Each worker gets a signal, and so does its rank, as when a scheduler ends a job."""

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)
        return super().__getitem__(index)


def test_workers_outlast_a_signal_so_that_the_step_is_saved(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        fit(make_model(), tmp_path / "run", DatasetTask(Signalled(), None, squared, workers=1))
    fit(make_model(), tmp_path / "run", DatasetTask(Signalled(), None, squared))
    fit(make_model(), tmp_path / "whole", make_task())
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_changed_examples_are_noticed(tmp_path):
    examples = [{"x": torch.randn(8)} for _ in range(20)]
    fit(make_model(), tmp_path, DatasetTask(examples, None, squared))
    fit(make_model(), tmp_path, DatasetTask(copy.deepcopy(examples), None, squared), steps=5)
    with pytest.raises(CheckpointError, match="The data has changed"):
        fit(make_model(), tmp_path, DatasetTask(examples[::-1], None, squared), steps=6)


@pytest.mark.parametrize(
    ("train", "loss", "message"),
    [
        (ChainDataset([]), squared, "pass a Dataset with __len__ and __getitem__"),
        ([], squared, "The training dataset is empty"),
        (Augmented(), lambda model, batch: model(batch["x"]).sum(), "must be a pair"),
    ],
)
def test_mistakes_are_explained(train, loss, message, tmp_path):
    with pytest.raises(RevformerError, match=message):
        fit(make_model(), tmp_path, DatasetTask(train, None, loss))


class Broken(Augmented):
    def __getitem__(self, index):
        return 1 / 0


def test_an_error_in_a_worker_leaves_none_running(tmp_path):
    before = set(multiprocessing.active_children())
    with pytest.raises(ZeroDivisionError) as caught:  # which keeps the traceback alive
        fit(make_model(), tmp_path, DatasetTask(Broken(), None, squared, workers=1, fingerprint=""))
    assert "worker" in str(caught.value)
    assert set(multiprocessing.active_children()) <= before


def scaled(model, batch, gain):
    return gain * model(batch["x"]).sum(), 1


def test_another_loss_is_another_run(tmp_path):
    fit(make_model(), tmp_path, DatasetTask(Augmented(), None, partial(scaled, gain=1)))
    with pytest.raises(CheckpointError, match=r"partial\(scaled, gain=1\)"):
        fit(make_model(), tmp_path, DatasetTask(Augmented(), None, partial(scaled, gain=2)))
