"""What the trainer does with a directory that is not empty."""

import json

import pytest
from torch import nn

import revformer
from revformer import CheckpointError
from revformer.training.checkpoints.format import find_checkpoint, list_checkpoints, step_of
from tests.support import Mlp, make_stack, sample_text
from tests.tiny_runs import column, train
from tests.training.regression import Regression, fit, make_model


class Other(Regression):
    pass


def with_another_activation():
    model = make_model()
    model[1].g.dropout = nn.Identity()
    return model


@pytest.mark.parametrize(
    ("make", "task", "difference"),
    [
        (lambda: make_stack(2, lambda: Mlp(dropout=0.5)), Regression(), r"dropout\.p=0 \(not 0.5"),
        (with_another_activation, Regression(), r"g\.dropout=Dropout"),
        (make_model, Other(), r"task=Regression \(not Other"),
        (make_model, Regression(gain=2.0), r"task\.gain=1.0"),
    ],
)
def test_another_model_or_task_from_python_is_another_run(make, task, difference, tmp_path, caplog):
    fit(make_model(), tmp_path)
    with pytest.raises(CheckpointError, match=f"belongs to a run with .*{difference}"):
        fit(make(), tmp_path, task)
    fit(make(), tmp_path, task, resume=tmp_path, steps=5)
    assert "was trained with" in caplog.text


def test_the_same_run_in_another_memory_mode_goes_on(tmp_path):
    fit(make_model(), tmp_path)
    fit(make_stack(2, lambda: Mlp(dropout=0), memory="store"), tmp_path, steps=6)
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5, 6]


def test_metrics_without_a_checkpoint_are_set_aside(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(rows := '{"step": 9, "train/loss": 1.5}\n')
    fit(make_model(), tmp_path)
    assert (tmp_path / "metrics.jsonl.unused-1").read_text() == rows
    assert column(tmp_path, "step") == [1, 2, 3, 4]


def test_foreign_lines_among_the_metrics_stay_and_do_no_harm(tmp_path):
    fit(make_model(), tmp_path)
    foreign = [b"# a note", b"[1, 2]", json.dumps({"step": "last"}).encode(), b"\xff"]
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(b"\n".join(foreign))
    fit(make_model(), tmp_path, steps=5)
    assert (tmp_path / "metrics.jsonl").read_bytes().splitlines()[4:8] == foreign
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5]


def test_a_directory_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="file/run cannot be written"):
        fit(make_model(), tmp_path / "file" / "run")


def test_scores_on_other_tokens_do_not_compete_for_the_best_checkpoint(tmp_path):
    # The first few tokens are easy, so the early checkpoint's score stays the lowest.
    (tmp_path / "val.txt").write_text(sample_text(32) + "QZXJ" * 50)
    early = f"data.val_path={tmp_path / 'val.txt'}", "trainer.eval_tokens=20", "trainer.keep_last=1"
    run = train(tmp_path / "run", *early, "optim.lr=0.03")
    train(run, f"resume={run}", "trainer.eval_tokens=null", "trainer.steps=7")
    first, second = column(run, "val/bpb")
    assert first < second
    assert find_checkpoint(run, best=True).step == 7
    assert [*map(step_of, list_checkpoints(run))] == [6, 7]
    assert revformer.load(run, best=True).head.weight.equal(revformer.load(run).head.weight)
