"""A run never opens as a worse model than it once was, however it ended."""

import logging
import os
import signal

import pytest

import revformer
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.opening import open_task
from revformer.runs.train import run, run_task
from revformer.training.callbacks.ngram_tables import CLEARED
from revformer.training.checkpoints.format import find_checkpoint
from revformer.training.reporting.metrics import read_metrics
from tests.data.files import as_jsonl, save
from tests.hf.test_finetune import write_chats
from tests.hf.tiny import save_base
from tests.support import assert_equal, sample_text
from tests.tiny_runs import column, command, configure, tiny, train, weights


@pytest.fixture(scope="module")
def worsening(tmp_path_factory):
    """The better it knows its text, the worse it does on validation."""
    folder = tmp_path_factory.mktemp("worsening")
    (folder / "val.txt").write_text("QZXJ" * 20)
    keys = f"data.val_path={folder / 'val.txt'}", "trainer.eval_every=1", "optim.lr=0.05"
    done = command("revformer.train", *tiny(folder, *keys), "hydra.run.dir=run", cwd=folder)
    scores = column(folder / "run", "val/bpb")
    assert min(scores) < 0.97 * scores[-1]
    return folder / "run", scores.index(min(scores)) + 1, done.stdout


def test_a_run_that_ends_well_above_its_best_says_so(worsening, tmp_path, capsys):
    assert f"of step {worsening[1]}. The commands open that step" in worsening[2].splitlines()[-1]
    train(tmp_path / "run")
    assert capsys.readouterr().out.endswith("Reached trainer.steps at step 6.\n")


@pytest.mark.parametrize(
    "arguments",
    [
        "evaluate",
        "predict --data a.jsonl --output out.jsonl",
        "generate --max-new-tokens 1",
        pytest.param("export --format transformers", marks=pytest.mark.slow),
    ],
)
def test_each_command_opens_the_best_checkpoint_and_says_so(arguments, worsening, tmp_path):
    (folder, best, _), (name, *flags) = worsening, arguments.split()
    save(tmp_path, {"a.jsonl": as_jsonl([{"text": "a"}])})
    for step, more in (best, []), (6, ["--last"]):
        more += [f"--output=out{step}"] * (name == "export")
        said = command(f"revformer.{name}", folder, *flags, *more, cwd=tmp_path).stderr
        assert (
            f"Opened {folder}/checkpoints/step-{step:08}, the {'newest' if step == 6 else 'best'}"
            in said
        )


def test_load_init_from_and_the_score_of_a_run_are_of_the_best_checkpoint(
    worsening, tmp_path, caplog
):
    folder, best, _ = worsening
    with caplog.at_level(logging.WARNING):
        first, last = revformer.load(folder), revformer.load(folder, best=False)
    assert caplog.text.count("The newest is step 6.") == 1
    by_name = revformer.load(folder / f"checkpoints/step-{best:08}")
    assert_equal(first.state_dict(), by_name.state_dict())
    keys = f"init_from={folder}", "optim.lr=0", "trainer.steps=1", "trainer.precision=fp32"
    assert run(configure(*keys), tmp_path / "best") == min(column(folder, "val/bpb"))
    command("revformer.train", *keys, "--last", "hydra.run.dir=last", cwd=tmp_path)
    assert_equal(weights(tmp_path / "last"), last.state_dict())
    assert run(configure(f"resume={folder}"), folder) == find_checkpoint(folder, True).score


def test_a_run_from_anothers_weights_never_opens_worse_than_it_began(worsening, tmp_path):
    tuned = tmp_path / "tuned"
    keys = "optim.lr=0.1", "trainer.steps=6", "trainer.precision=fp32"
    run(configure(f"init_from={worsening[0]}", *keys), tuned)
    assert min(column(tuned, "val/bpb")) > evaluate(worsening[0], EvaluationOptions())["bpb"]
    assert (
        evaluate(tuned, EvaluationOptions())["bpb"]
        == evaluate(worsening[0], EvaluationOptions())["bpb"]
    )


@pytest.mark.parametrize(("tables", "epochs"), [("[]", 3), ("[2]", 1)])
def test_a_run_from_trained_weights_is_as_long_as_suits_its_data(tables, epochs, tmp_path):
    first = train(tmp_path / "first", f"model.ngrams={tables}", "trainer.steps=1")

    def steps(size, *keys):
        path = save(tmp_path, {f"{size}.txt": sample_text(size).encode()})
        keys = f"init_from={first}", f"data.path={path}", f"data.dir={tmp_path}", *keys
        return open_task(configure(*keys)).config.trainer.steps

    assert steps(6400) == epochs * 5760 // 32 // 6
    assert (
        steps(400_000),
        steps(6400, "trainer.steps=900"),
        steps(6400, "trainer.max_epochs=9"),
    ) == (700, 900, None)


def test_a_pretrained_model_sees_few_conversations_three_times(tmp_path):
    keys = f"model.pretrained={save_base(tmp_path)}", f"data.path={write_chats(tmp_path)}"
    task, config, *_ = open_task(configure(*keys, f"data.dir={tmp_path}"))
    assert config.trainer.steps == 3 * task.train_size() // 8 < 200


TABLES = (
    "model.ngrams=[2,3]",
    "model.ngram_rows=4001",
    "trainer.batch_size=34",
    "trainer.micro_batch_size=34",
)


@pytest.mark.parametrize("stop", [6, 11])  # an epoch is five steps
def test_a_stop_just_after_the_tables_were_cleared_costs_nothing(stop, tmp_path, monkeypatch):
    opened = open_task(configure(*tiny(tmp_path, *TABLES, "trainer.steps=15", "optim.lr=0.03")))
    inner = opened.task.train_batch

    def stopping(indices):
        if indices[0] == 34 * (stop - 1):
            os.kill(os.getpid(), signal.SIGINT)
        return inner(indices)

    monkeypatch.setattr(opened.task, "train_batch", stopping)
    with pytest.raises(SystemExit):
        run_task(opened, folder := tmp_path / "run")
    scores = {row["step"]: row["val/bpb"] for row in read_metrics(folder) if "val/bpb" in row}
    assert [*scores] == [*range(5, stop, 5), stop]
    assert evaluate(folder, EvaluationOptions())["bpb"] == min(scores.values()) <= scores[stop - 1]


def test_the_log_and_the_plot_mark_each_clearing_and_tables_are_counted_apart(tmp_path, capsys):
    folder = train(tmp_path / "run", *TABLES, "trainer.steps=15", "trainer.log_every=99")
    assert [row["step"] for row in read_metrics(folder) if row.get(CLEARED)] == [6, 11]
    shown = capsys.readouterr().out
    assert f"15,104 parameters and {2 * 4001 * 16:,} in n-gram tables" in shown
    assert "step 6: cleared the n-gram tables" in shown
    command("revformer.plot", folder, "-o", "a.svg", cwd=tmp_path)
    assert "n-gram tables cleared" in (tmp_path / "a.svg").read_text()
