"""Growing lengths, recall, isolated documents, and the measures of how context is used."""

import json

import pytest
import torch
import torch.nn.functional as F

import revformer
from revformer.errors import ConfigError, DataError
from revformer.runs.evaluate import EvaluationOptions, evaluate, evaluate_contexts
from revformer.runs.opening import open_task
from tests.support import sample_text
from tests.tiny_runs import assert_same_run, column, command, configure, tiny, train

RECALL = "task=recall", "data.path=null", "task.pairs=3"


def task_of(folder, *overrides):
    return open_task(configure(*tiny(folder, *overrides))).task


@pytest.mark.parametrize("options", [(), ("task=mlm",), RECALL])
def test_the_length_doubles_at_constant_tokens_a_step(options, tmp_path):
    growth = "data.seq_len=96", "data.start_len=16", "data.growth_steps=4"
    task = task_of(tmp_path, *options, *growth)
    shapes = [task.train_batch(range(6 * n + 4, 6 * n + 6))["tokens"].shape for n in range(6)]
    assert shapes == [(12, 16)] * 2 + [(6, 32)] * 2 + [(2, 96)] * 2
    assert task.val_batch(range(1))["tokens"].shape == (1, 96)


def test_short_rows_are_the_long_ones_cut_up(tmp_path):
    short, long = (task_of(tmp_path, *o).train_batch(range(2)) for o in (["data.start_len=8"], []))
    assert all(torch.equal(short[key].view(2, 32), long[key]) for key in long)


def test_a_run_that_stops_while_the_length_grows_resumes_exactly(tmp_path):
    options = "model=delta", "data.start_len=4", "data.growth_steps=5", "optim.decay_steps=6"
    whole = train(tmp_path / "whole", *options)
    broken = train(tmp_path / "broken", *options, "trainer.steps=2")
    assert_same_run(train(broken, f"resume={broken}", "trainer.steps=6"), whole)


def test_more_steps_do_not_change_how_the_length_grows(tmp_path):
    run = train(tmp_path / "run", "data.start_len=8", "trainer.steps=4")
    assert configure(f"resume={run}", "trainer.steps=400").data.growth_steps == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("data.start_len=5", "no multiple"),
        ("data.growth_steps=5", "no effect"),
        ("task=duplication data.path=null data.start_len=8", "no use for data.start_len"),
        ("data.isolate_documents=true", "single text"),
        ("task=recall data.path=null", "no room"),
    ],
)
def test_settings_that_cannot_apply_are_refused(options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        task_of(tmp_path, *options.split())


@pytest.mark.parametrize(("pair_span", "query_span"), [(0, 0.5), (0.7, 0)])
def test_each_query_asks_for_the_value_after_its_key(pair_span, query_span, tmp_path):
    spans = f"task.pair_span={pair_span}", f"task.query_span={query_span}"
    batch = task_of(tmp_path, *RECALL, *spans, "data.seq_len=40").train_batch(range(50))
    places = []
    for row, targets in zip(batch["tokens"].tolist(), batch["targets"].tolist(), strict=True):
        queries = [place for place, target in enumerate(targets) if target >= 0]
        assert len(queries) == 3
        for query in queries:
            places.append((pair := row.index(row[query]), query))
            assert (row[pair + 1], row.count(row[query])) == (targets[query], 2)
    pairs, queries = zip(*places, strict=True)
    assert (max(pairs), min(queries)) == ((4, 20) if query_span else (26, 37))


@pytest.mark.slow
def test_a_delta_model_learns_recall_and_is_evaluated_in_slices(tmp_path, monkeypatch):
    sizes = "model=delta model.dim=64 model.depth=1 model.dropout=0 model.attn_dropout=0"
    steps = "trainer.steps=250 data.start_len=16 trainer.batch_size=32 trainer.micro_batch_size=32"
    run = train(tmp_path / "run", *RECALL, *sizes.split(), *steps.split(), "optim.lr=0.02")
    assert column(run, "val/accuracy")[-1] > 0.9
    whole = evaluate(run, EvaluationOptions(seq_len=100, tokens=60))
    monkeypatch.setattr("revformer.runs.backbones.own._SLICE_LEN", {"cpu": 16})
    sliced = evaluate(run, EvaluationOptions(seq_len=100, tokens=60))
    for key in "loss", "accuracy", "tokens":
        assert sliced[key] == pytest.approx(whole[key], rel=1e-3)


@pytest.mark.slow
def test_isolated_documents_are_scored_as_each_is_alone(tmp_path):
    texts = [sample_text(5 + n % 17, n) for n in range(300)]
    (path := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": t}) + "\n" for t in texts)
    )
    run = train(tmp_path / "run", f"data.path={path}", "data.isolate_documents=true")
    model, losses = revformer.load(run), []
    for text in texts:
        row = torch.tensor([[256, *text.encode(), 256]])
        losses.append(model(row[:, :-1], targets=row[:, 1:], reduction="none")[0])
    scores = evaluate(run, EvaluationOptions(split="all", seq_len=10_000))
    assert scores["loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


@pytest.fixture(scope="module")
def local_run(tmp_path_factory):
    """Its one layer reaches back 8 tokens, and its convolution 2 more."""
    return train(tmp_path_factory.mktemp("local") / "run", "model.pattern=[local]", "model.depth=1")


def test_context_beyond_a_models_reach_changes_nothing(local_run):
    results = evaluate_contexts(local_run, EvaluationOptions(contexts=[100, 4, 16], tokens=50))
    assert [(r["context"], r["tokens"]) for r in results] == [(4, 50), (16, 50), (100, 50)]
    assert results[1]["loss"] == pytest.approx(results[2]["loss"], rel=1e-5)
    assert results[0]["loss"] != pytest.approx(results[2]["loss"], rel=1e-4)
    with pytest.raises(DataError, match="fewer than a context of 999"):
        evaluate_contexts(local_run, EvaluationOptions(contexts=[4, 999]))


@pytest.mark.slow
def test_the_command_plots_the_loss_by_position_and_by_context(local_run, tmp_path):
    flags = local_run, "--json", "--split=all", "--tokens=32"
    record = json.loads(command("revformer.evaluate", *flags, "--plot=a.svg", cwd=tmp_path).stdout)
    text = torch.tensor([[*sample_text(6010).encode()[:32]]])
    logits = revformer.load(local_run)(text)[0, :-1]
    losses = F.cross_entropy(logits, text[0, 1:], reduction="none")  # from position 2 on
    last = record["by_position"][-1]
    assert (last["first"], last["last"]) == (24, 32)
    assert last["loss"] == pytest.approx(losses[22:].mean().item(), rel=1e-4)

    done = command("revformer.evaluate", *flags, "--context", 8, 16, "--plot=b.png", cwd=tmp_path)
    assert [result["context"] for result in json.loads(done.stdout)["contexts"]] == [8, 16]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.svg", "b.png"]
