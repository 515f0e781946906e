"""What a run with labels gets without being asked: its length, its batches and its model."""

import random
from collections import Counter

import numpy as np
import pytest
from sklearn import datasets, linear_model, model_selection, pipeline, preprocessing

from revformer.data.sampling import GroupedOrder, overlapping_windows
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.opening import open_task
from revformer.runs.train import run
from revformer.training.micro_batches import within
from tests.data.files import as_csv, save
from tests.runs.test_heads import words
from tests.tiny_runs import column, configure, train


def resolved(folder, rows, *keys):
    data = save(folder, {"a.csv": as_csv(rows)})
    keys = "task=classification", f"data.path={data}", f"data.dir={folder / 'data'}", *keys
    return open_task(configure(*keys)).config


def texts(count, length):
    rng = random.Random(0)
    return [{"text": rng.randbytes(length + n % 9).hex(), "label": n % 2} for n in range(count)]


def test_the_model_and_the_length_follow_from_the_data(tmp_path):
    short, long = (resolved(tmp_path, texts(*size)) for size in [(100, 5), (400, 1500)])
    assert short.trainer.max_epochs > long.trainer.max_epochs
    assert short.trainer.batch_size > long.trainer.batch_size
    assert (short.model.pattern, long.model.pattern) == (["full"], ["delta", "local"])
    assert long.data.seq_len > 3016  # so nothing is cut


def test_what_the_user_states_stays_and_the_rest_follows_it(tmp_path):
    config = resolved(tmp_path, texts(100, 5), "trainer.steps=80", "model.dim=96")
    assert (config.trainer.max_epochs, config.trainer.patience) == (None, None)
    assert (config.trainer.eval_every, config.model.ff_dim) == (10, 192)


def test_a_run_ends_when_validation_has_not_improved_for_its_patience(tmp_path):
    keys = "trainer.steps=50", "trainer.eval_every=2", "trainer.patience=4"
    first = train(tmp_path / "run", *keys, "optim.lr=1", "trainer.eval_at_start=true")
    assert min(column(first, "val/loss")) > 6  # a guess, as at the start, gets 5.5
    train(first, f"resume={first}")
    assert column(first, "step")[-1] == 4


def test_steps_of_like_lengths_see_each_example_once_in_an_epoch():
    lengths = np.random.default_rng(0).integers(1, 200, 512)
    order = GroupedOrder(lengths, 8, seed=0, reshuffles=True)
    epochs = np.array([order[index] for index in range(1024)]).reshape(2, 64, 8)
    assert all(sorted(epoch.ravel()) == [*range(512)] for epoch in epochs)
    assert (epochs[0] != epochs[1]).any()
    longest = lengths[epochs].max(2)
    assert 8 * longest.sum() < 1.05 * 2 * lengths.sum()
    assert (np.diff(longest[0, :32]) < 0).sum() > 8  # the steps themselves are shuffled


@pytest.mark.parametrize("seed", range(5))
def test_micro_batches_cover_the_rows_within_both_limits(seed):
    lengths = np.random.default_rng(seed).integers(1, 60, 100)
    runs = within(lengths, most_rows=4, most_tokens=50)
    assert [place for own in runs for place in own] == [*range(100)]
    assert all(len(own) == 1 or len(own) * lengths[own].max() <= 50 for own in runs)
    assert 1 < max(map(len, runs)) <= 4


def test_micro_batches_in_tokens_do_not_change_the_losses(tmp_path):
    data = save(tmp_path, {"a.csv": as_csv([{"text": w, "label": max(w)} for w in words()])})
    keys = ["task=classification", f"data.path={data}", "trainer.micro_batch_size=6"]
    keys += [f"model.{name}dropout=0" for name in ("", "attn_", "ngram_")]
    whole, parts = (
        column(
            train(tmp_path / str(most), *keys, "optim=adamw", f"trainer.micro_batch_tokens={most}")
        )
        for most in (999, 9)
    )
    assert parts == pytest.approx(whole, 1e-3)


@pytest.mark.parametrize("overlap", [0, 0.25, 0.9])
def test_windows_score_each_token_once_with_context_on_both_sides(overlap):
    lengths, seen = np.arange(1, 90), Counter()
    for record, start, end, first, last in overlapping_windows(lengths, 16, overlap):
        seen.update((record, token) for token in range(first, last))
        assert start <= first < last <= end <= start + 16
        assert first - start >= min(first, int(16 * overlap) // 2)
        assert end - last >= min(lengths[record] - last, int(16 * overlap) // 2)
    assert seen == Counter((n, token) for n, size in enumerate(lengths) for token in range(size))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "task"), [("wine", "classification"), ("diabetes", "regression")])
def test_the_defaults_are_near_a_linear_model_on_a_real_table(name, task, tmp_path):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    x, new, y, true = model_selection.train_test_split(x, y, test_size=0.4, random_state=0)
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y, x_test=new, y_test=true)
    run(
        configure(f"task={task}", f"data.path={tmp_path}/a.npz", f"data.dir={tmp_path}"),
        tmp_path / "run",
    )
    scores = evaluate(tmp_path / "run", EvaluationOptions(split="test"))
    linear = linear_model.Ridge() if task == "regression" else linear_model.LogisticRegression()
    simple = pipeline.make_pipeline(preprocessing.StandardScaler(), linear).fit(x, y)
    assert scores.get("r2", scores.get("accuracy")) > simple.score(new, true) - 0.1
