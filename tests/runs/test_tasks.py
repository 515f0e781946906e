import json
import random

import numpy as np
import pytest
import torch

import revformer
from revformer.errors import DataError
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.opening import open_task
from revformer.runs.sweep import labels_by_settings
from tests.tiny_runs import column, command, configure, tiny, train, weights

QUICK = [
    "model.dim=32",
    "model.dropout=0",
    "model.attn_dropout=0",
    "optim.lr=0.02",
    "model.memory=store",
]
QUICK += ["trainer.batch_size=16", "trainer.micro_batch_size=16"]


def write(path, make, count=400):
    rng = random.Random(0)
    words = ("".join(rng.choices("abc", k=rng.randint(1, 6))) for _ in range(count))
    path.write_text("".join(json.dumps(make(word)) + "\n" for word in words))
    return f"data.path={path}"


def test_a_classifier_learns_users_labels_and_keeps_their_names(tmp_path):
    data = write(tmp_path / "a.jsonl", lambda w: {"text": w, "kind": "has c" if "c" in w else 0})
    run = train(
        tmp_path / "run",
        "task=classification",
        "task.label_field=kind",
        data,
        *QUICK,
        "trainer.steps=30",
    )
    assert evaluate(run, EvaluationOptions())["accuracy"] == column(run, "val/accuracy")[-1] == 1
    model = revformer.load(run)
    assert model.labels[model(torch.tensor([list(b"abc")])).argmax()] == "has c"
    (other := tmp_path / "b.jsonl").write_text('{"text": "c", "kind": "has c"}')
    assert evaluate(run, EvaluationOptions(data=str(other)))["accuracy"] == 1
    other.write_text('{"text": "c", "kind": "new"}')
    with pytest.raises(DataError, match="the label 'new'"):
        evaluate(run, EvaluationOptions(data=str(other)))


def test_exact_match_is_that_of_greedy_decoding(tmp_path):
    data = write(tmp_path / "a.jsonl", lambda w: {"source": w, "target": w[::-1].upper()})
    run = train(tmp_path / "run", "task=seq2seq", data, *QUICK, "trainer.steps=40")
    pairs = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    model = revformer.load(run)
    outputs = model.generate([[*p["source"].encode(), 256] for p in pairs], 256, 8, stop_token=256)
    texts = [model.tokenizer.decode(out).partition("\n")[0] for out in outputs]
    share = sum(text == pair["target"] for text, pair in zip(texts, pairs, strict=True)) / 400
    assert (
        0.2
        < share
        == evaluate(run, EvaluationOptions(split="all", batch_size=50))["exact_match"]
        < 1
    )
    flags = ["--prompt", pairs[0]["source"], "--temperature=0"]
    assert command("revformer.generate", run, *flags, cwd=tmp_path).stdout == texts[0] + "\n"
    with pytest.raises(DataError, match=r"use data\.seq_len=7"):
        train(tmp_path / "short", "task=seq2seq", data, "data.seq_len=6")


@pytest.mark.slow
def test_a_masked_model_learns_and_starts_a_classifier(tmp_path):
    run = train(tmp_path / "run", "task=mlm", *QUICK, "trainer.steps=120")
    assert evaluate(run, EvaluationOptions())["accuracy"] > 0.6
    data = write(tmp_path / "a.jsonl", lambda w: {"text": w, "label": len(w) > 3})
    tuned = train(
        tmp_path / "tuned",
        "task=classification",
        data,
        f"init_from={run}",
        "model.dim=32",
        "optim.lr=0",
    )
    assert torch.equal(weights(tuned)["embedding.weight"], weights(run)["embedding.weight"][:257])


def test_a_masked_model_starts_from_a_language_model_with_fewer_tokens(tmp_path):
    first = train(tmp_path / "lm")
    second = train(tmp_path / "mlm", "task=mlm", f"init_from={first}", "optim.lr=0")
    assert torch.equal(
        weights(second)["embedding.weight"][:256], weights(first)["embedding.weight"]
    )


def test_masking_hides_its_share_and_scores_only_that(tmp_path):
    task = open_task(configure(*tiny(tmp_path, "task=mlm", "data.seq_len=1000"))).task
    batch, original = (
        task.train_batch(range(20)),
        torch.tensor(np.stack([x.tokens[1:] for x in task.input.train(range(20))])),
    )
    chosen = batch["targets"] != -100
    assert chosen.sum(1).tolist() == [150] * 20
    assert torch.equal(torch.where(chosen, batch["targets"], batch["tokens"]), original)
    assert (batch["tokens"][chosen] == 257).float().mean() == pytest.approx(0.8, abs=0.03)


def test_duplication_scores_exactly_the_second_word():
    batch = open_task(configure("+experiment=duplication", "data.seq_len=8")).task.train_batch(
        range(1)
    )
    (tokens,), (targets,) = batch["tokens"].tolist(), batch["targets"].tolist()
    assert tokens[0] == tokens[4] == 0 not in tokens[1:4]
    assert targets == [-100] * 4 + tokens[1:4]


def test_a_sample_marks_where_its_prompt_ends(tmp_path, capsys):
    train(tmp_path / "run")
    prompt, rest = capsys.readouterr().out.split("--- sample ---\n")[1].split("⟦", 1)
    assert len(prompt) == 8
    assert prompt in (tmp_path / "corpus.txt").read_text()
    assert "⟧\n-----" in rest


def test_runs_outside_a_sweep_are_labelled_by_the_settings_that_differ(tmp_path):
    runs = [train(tmp_path / f"run{n}", f"seed={n}", "trainer.steps=1") for n in range(2)]
    assert labels_by_settings(runs) == {runs[0]: "seed=0", runs[1]: "seed=1"}
