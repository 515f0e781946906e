"""`predict` against `evaluate`, and against the loaded model on one record at a time."""

import datetime
import json
import math
import os
import signal

import numpy as np
import pytest
import torch

import revformer
from revformer.errors import ConfigError, DataError
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.predict import PredictionOptions, predict
from revformer.runs.tasks.built_in import Classification
from tests.data.files import as_csv, as_jsonl, as_parquet, save
from tests.support import sample_text, write_tokenizer
from tests.tiny_runs import command, train

ROWS = [{"id": n, "text": sample_text(5 + 7 * n, seed=n), "label": "abc"[n % 3]} for n in range(13)]
WAYS = [{"batch_size": 1}, {"batch_size": 5}, {"batch_size": 2, "nproc": 2}]


def lines(run, data, **options):
    predict(run, PredictionOptions(str(data), output := run / "out.jsonl", **options))
    return [json.loads(line) for line in output.read_text().splitlines()]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    data = save(folder := tmp_path_factory.mktemp("classifier"), {"a.jsonl": as_jsonl(ROWS)})
    return train(folder / "run", "task=classification", f"data.path={data}"), data


@pytest.mark.parametrize("way", WAYS)
def test_a_classifier_reproduces_its_evaluation(way, classifier):
    run, data = classifier
    got, scores = (
        lines(run, data, embeddings=True, **way),
        evaluate(run, EvaluationOptions(split="all")),
    )
    assert [(r["id"], r["text"], r["input_label"]) for r in got] == [(*r.values(),) for r in ROWS]
    assert np.mean([r["label"] == r["input_label"] for r in got]) == scores["accuracy"]
    losses = [-math.log(r["probabilities"][r["input_label"]]) for r in got]
    assert np.mean(losses) == pytest.approx(scores["loss"], abs=1e-5)
    model = revformer.load(run)
    for row in got:
        hidden = model.hidden_states(torch.tensor([[*row["text"].encode()][:32]]))
        assert row["embedding"] == pytest.approx(hidden.mean(1)[0].tolist(), abs=1e-4)


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_language_model_scores_a_record_as_evaluate_scores_it_alone(has_tokenizer, tmp_path):
    data = save(tmp_path, {"a.jsonl": as_jsonl([*ROWS, {"text": ""}])})
    keys = [f"data.tokenizer={write_tokenizer(tmp_path)}"] * has_tokenizer
    run = train(tmp_path / "run", f"data.path={data}", *keys)
    expected = []
    for row in ROWS[::4]:
        alone = save(tmp_path, {f"{row['id']}.txt": row["text"].encode()})
        expected += [evaluate(run, EvaluationOptions(data=str(alone)))[k] for k in ("loss", "bpb")]
    for way in WAYS[: 2 + has_tokenizer]:
        *got, empty = lines(run, data, embeddings=True, **way)
        assert [r[k] for r in got[::4] for k in ("loss", "bpb")] == pytest.approx(
            expected, abs=1e-5
        )
        assert (empty["loss"], empty["embedding"]) == (None, None)


@pytest.mark.slow
def test_an_encoder_decoder_reproduces_its_exact_matches(tmp_path):
    pairs = [
        {"source": "ab"[n % 2] * (1 + n % 5), "target": ["x", "yy", "z"][n % 2 + (n > 36)]}
        for n in range(40)
    ]
    data = save(tmp_path, {"a.csv": as_csv(pairs)})
    keys = "trainer.steps=40", "optim.lr=0.03", "model.dropout=0", "data.seq_len=8"
    run = train(tmp_path / "run", "task=seq2seq", f"data.path={data}", *keys)
    exact = evaluate(run, EvaluationOptions(split="all"))["exact_match"]
    assert 0 < exact < 1
    for way in WAYS[:2]:
        assert np.mean([r["target"] == r["input_target"] for r in lines(run, data, **way)]) == exact
    with pytest.raises(DataError, match=r"b\.jsonl:2: this source has 8 tokens"):
        lines(run, save(tmp_path, {"b.jsonl": as_jsonl([{"source": "a"}, {"source": "a" * 8}])}))


def test_a_file_of_ids_is_one_record(tmp_path):
    np.save(data := tmp_path / "ids.npy", np.arange(900) % 70)
    run = train(tmp_path / "run", f"data.path={data}")
    (got,) = lines(run, data)
    assert got["loss"] == pytest.approx(evaluate(run, EvaluationOptions(split="all"))["loss"])
    assert (got["tokens"], got["bpb"]) == (900, None)


def test_a_model_of_raw_bytes_scores_each_file(tmp_path):
    run = train(tmp_path / "run", "data.format=bytes")
    got = lines(run, save(tmp_path / "new", {"a": b"\xff" * 40, "b.csv": b"text\r\n"}))
    assert [(row["file"][-1], row["tokens"]) for row in got] == [("a", 40), ("v", 6)]


def test_other_fields_come_out_as_strict_json(classifier, tmp_path):
    row = {"body": "a\u2028b", "on": datetime.date(2020, 1, 2), "x": [math.nan], "raw": b"\xff"}
    save(tmp_path, {"a.parquet": as_parquet([row])})
    flags = "--data a.parquet --output out.jsonl --text-field body".split()
    done = command("revformer.predict", classifier[0], *flags, cwd=tmp_path)
    assert "predicting: 100%" in done.stderr
    (got,) = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [got[key] for key in row] == ["a\u2028b", "2020-01-02", [None], "/w=="]


def test_an_existing_output_outlasts_any_failure(classifier, tmp_path, monkeypatch):
    run, data = classifier
    (output := tmp_path / "out.jsonl").write_text('{"text": "earlier"}')
    with pytest.raises(DataError, match=r"bad\.jsonl:14"):
        predict(
            run, PredictionOptions(str(save(run, {"bad.jsonl": as_jsonl([*ROWS, {}])})), output)
        )
    with pytest.raises(ConfigError, match="is part of --data"):
        predict(run, PredictionOptions(str(tmp_path), output))
    original = Classification.predict

    def interrupted(model, config, items):
        if items[0].place.endswith(":9"):
            raise KeyboardInterrupt
        return original(model, config, items)

    monkeypatch.setattr(Classification, "predict", staticmethod(interrupted))
    with pytest.raises(KeyboardInterrupt):
        predict(run, PredictionOptions(str(data), output))
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [
        (output, '{"text": "earlier"}')
    ]


def test_a_row_says_whether_its_text_was_cut(classifier):
    got = lines(*classifier)
    assert [row["truncated"] for row in got] == [len(row["text"]) > 32 for row in ROWS]


def _die_after_a_batch():
    original = Classification.predict

    def predict_once(model, config, items):
        if not items[0].place.endswith(":1"):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(model, config, items)

    Classification.predict = staticmethod(predict_once)


def test_not_even_a_kill_leaves_a_part_of_the_output(classifier, tmp_path):
    flags = classifier[0], "--data", classifier[1], "--output=out.jsonl"
    command("revformer.predict", *flags, cwd=tmp_path, status=-9, preexec_fn=_die_after_a_batch)
    assert list(tmp_path.iterdir()) == []
