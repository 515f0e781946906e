"""Measurements, pairs, aligned variants and several labels, from a file to predictions."""

import random

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn import metrics, preprocessing

import revformer
from revformer.data.measurements import are_symbols, count_channels
from revformer.errors import DataError
from revformer.models.onnx import export_onnx
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.opening import open_task
from tests.data.files import as_csv, as_jsonl, save
from tests.runs.test_heads import ALL, task_of, words
from tests.runs.test_predict import lines
from tests.runs.test_tasks import QUICK
from tests.support import slow
from tests.tiny_runs import column, configure, train

RNG = np.random.default_rng(0)
TABLE, SIGNALS = RNG.normal(size=(80, 3)), RNG.normal(size=(80, 21, 2))


def test_the_units_and_the_file_of_a_table_do_not_matter(tmp_path):
    x = (TABLE * 1000 + 25_000).round()
    np.savez(tmp_path / "floats", x=x * [1e-6, 1, 1e6] + [0, 1e9, 0], y=TABLE[:, 0])
    np.savez(tmp_path / "integers", x=x.astype(int), y=TABLE[:, 0])
    rows = [
        {"id": n, "a": a, "b": b, "c": c, "label": TABLE[n, 0]} for n, (a, b, c) in enumerate(x)
    ]
    save(tmp_path, {"table.csv": as_csv(rows)})
    keys = "task=regression", "data.split_seed=null", "trainer.steps=3"
    first, *others = (
        column(train(tmp_path / name[:5], f"data.path={tmp_path / name}", *keys))
        for name in ("floats.npz", "integers.npz", "table.csv")
    )
    assert others == [pytest.approx(first, 1e-3)] * 2


def test_a_number_beyond_those_of_training_is_named_and_not_clipped(tmp_path, caplog):
    np.savez(tmp_path / "a", x=TABLE, y=TABLE[:, 0])
    np.savez(tmp_path / "b", x=[[0, 0, 0], [20, 0, 0], [40, 0, 0]])
    run = train(
        tmp_path / "run", "task=regression", f"data.path={tmp_path}/a.npz", "trainer.steps=1"
    )
    assert len({row["label"] for row in lines(run, tmp_path / "b.npz")}) == 3
    assert "row 1 has a number" in caplog.text
    assert "row 0 has a number" not in caplog.text


def test_channels_are_standardised_by_the_training_split_alone(tmp_path):
    np.savez(
        tmp_path / "a", x_train=SIGNALS, y_train=TABLE[:, 0], x_val=SIGNALS + 9, y_val=TABLE[:, 0]
    )
    model = task_of(tmp_path, tmp_path / "a.npz", "task=regression").config.model
    np.testing.assert_allclose(model.scaling, [SIGNALS.mean((0, 1)), SIGNALS.std((0, 1))], 1e-5)


@pytest.mark.parametrize(("window", "stride"), [(1, 1), (5, 1), (10, 2), (4, 4)])
def test_a_padded_signal_is_read_as_it_is_alone(window, stride):
    sizes = {"dim": 8, "depth": 1, "heads": 1, "pattern": ["full"], "channels": 2}
    model = revformer.SequenceClassifier(
        3, input_window=window, input_stride=stride, **sizes
    ).eval()
    x, lengths = torch.tensor(SIGNALS[:3]), [21, 9, 1]
    together = model(x, torch.arange(21) < torch.tensor(lengths)[:, None])
    alone = [model(row[None, :length]) for row, length in zip(x, lengths, strict=True)]
    torch.testing.assert_close(together, torch.cat(alone))


@pytest.mark.parametrize("task", ["tagging", *slow("classification")])
def test_a_signal_is_learnt(task, tmp_path):
    y = (SIGNALS[..., 1] if task == "tagging" else SIGNALS[..., 1].mean(1)) > 0
    np.savez(data := tmp_path / "a.npz", x=SIGNALS * [1e4, 1e-3], y=y.astype(int))
    run = train(tmp_path / "run", f"task={task}", f"data.path={data}", *QUICK, "trainer.steps=30")
    said = np.array([row.get("tags", row.get("label")) for row in lines(run, data, batch_size=40)])
    assert 0.8 < np.mean(said.astype(int) == y) == pytest.approx(evaluate(run, ALL)["accuracy"])


def test_ids_tables_and_signals_are_told_apart():
    walk = RNG.normal(size=(200, 100)).cumsum(1)
    assert are_symbols(RNG.integers(4, size=(200, 100)))
    assert are_symbols(RNG.permutation(5000)[RNG.zipf(1.3, (200, 100)) % 5000])
    assert not are_symbols((walk + 100).round())
    assert not are_symbols(RNG.poisson(RNG.uniform(1, 50, 100), (200, 100)))
    assert not are_symbols(RNG.integers(50_000, size=(200, 100)))
    assert count_channels([100], walk) == 1
    assert count_channels([100], RNG.normal(size=(200, 100))) == 100


@pytest.mark.parametrize("fields", [("text", "text_pair"), *slow(("sentence1", "sentence2"))])
def test_both_texts_of_a_pair_are_read(fields, tmp_path):
    pairs = [(word, "xy"[n % 2]) for n, word in enumerate(words(60))]
    rows = [dict(zip(fields, pair, strict=True)) | {"label": pair[1]} for pair in pairs]
    data = save(tmp_path, {"a.csv": as_csv(rows)})
    run = train(
        tmp_path / "run", "task=classification", f"data.path={data}", *QUICK, "trainer.steps=30"
    )
    assert [row["label"] for row in lines(run, data, batch_size=30)] == [y for _, y in pairs]


def test_the_longer_text_of_a_pair_is_cut_first(tmp_path):
    rows = [{"text": f"{n:03}" * 20, "text_pair": "short", "label": n % 2} for n in range(40)]
    task = task_of(tmp_path, save(tmp_path, {"a.csv": as_csv(rows)}), "task=classification")
    row = task.train_batch(range(1))["tokens"][0].tolist()
    assert (len(row), row[-6:]) == (32, [256, *b"short"])
    assert "40 texts are cut" in task.describe()


SPELLINGS = {
    "list": lambda own: {"label": own},
    "commas": lambda own: {"label": ",".join(own)},
    "bars": lambda own: {"label": "|".join(own)},
    "flags": lambda own: {"label": [int(x in own) for x in "abc"]},
    "fields": lambda own: {x: x in own for x in "abc"},
}


@pytest.mark.parametrize("way", SPELLINGS)
def test_several_labels_are_read_however_they_are_spelt(way, tmp_path):
    rows = [{"text": word} | SPELLINGS[way](sorted({*word})) for word in words()]
    keys = ["task=classification"] + ["task.label_fields=[a,b,c]"] * (way == "fields")
    batch = task_of(tmp_path, save(tmp_path, {"a.csv": as_csv(rows)}), *keys).train_batch(range(40))
    expected = [
        [x in row[mask] for x in b"abc"]
        for row, mask in zip(batch["tokens"], batch["mask"], strict=True)
    ]
    assert batch["targets"].tolist() == expected


def test_classes_with_a_comma_in_their_name_stay_classes(tmp_path):
    rows = [{"text": w, "label": ["Paris, France", "Rome, Italy"][len(w) % 2]} for w in words()]
    task = task_of(
        tmp_path, save(tmp_path, {"a.csv": as_csv(rows)}), "task=classification"
    ).config.task
    assert (task.multi_label, len(task.labels)) == (False, 2)


def test_several_labels_are_scored_as_scikit_learn_scores_the_predictions(tmp_path):
    rows = [{"text": word, "label": sorted({*word} - {"c"})} for word in words()]
    data = save(tmp_path, {"a.jsonl": as_jsonl(rows)})
    run = train(tmp_path / "run", "task=classification", f"data.path={data}", *QUICK)
    flags = preprocessing.MultiLabelBinarizer().fit(["ab"]).transform
    true, said = (
        flags([r["label"] for r in side]) for side in (rows, lines(run, data, batch_size=40))
    )
    scores = evaluate(run, ALL)
    for mean in "micro", "macro":
        assert scores[f"{mean}_f1"] == pytest.approx(metrics.f1_score(true, said, average=mean))
    assert scores["by_type"]["b"]["recall"] == pytest.approx(
        metrics.recall_score(true[:, 1], said[:, 1])
    )


def variants(count=150):
    rng = random.Random(0)
    texts = ["MK{}LV{}AA{}Q".format(*rng.choices("ACDEFGHIKL", k=3)) for _ in range(count)]
    return [{"text": text, "label": float(ord(text[2]))} for text in texts]


def test_variants_of_one_sequence_are_read_where_they_differ_and_others_are_flagged(tmp_path):
    data = save(tmp_path, {"a.csv": as_csv(variants())})
    run = train(tmp_path / "run", "task=regression", f"data.path={data}", "trainer.steps=1")
    assert revformer.load(run).hidden_states(torch.tensor([[*b"MKALVAAAAQ"]])).shape[1] == 3
    new = save(tmp_path, {"b.csv": b"text\nMKALVAAAAQ\nWKALVAAAAQ\n"})
    assert [row["truncated"] for row in lines(run, new)] == [False, True]
    with pytest.raises(DataError, match=r"c\.csv:2: .*model\.template=\[\]"):
        lines(run, save(tmp_path, {"c.csv": b"text\nMKA\n"}))


def tuned(folder, data, *keys):
    keys = f"init_from={folder / 'run'}", f"data.path={data}", f"data.dir={folder}", *keys
    return open_task(configure(*keys)).config


def test_a_run_from_a_model_of_variants_reads_the_places_where_the_new_ones_differ(tmp_path):
    old = save(tmp_path, {"a.csv": as_csv(variants())})
    train(tmp_path / "run", "task=regression", f"data.path={old}", "trainer.steps=1")
    assert tuned(tmp_path, save(tmp_path, {"b.csv": as_csv(variants(50))})).model.template
    for change in (lambda x: x[::-1]), (lambda x: x + "A"):
        rows = [row | {"text": change(row["text"])} for row in variants()]
        assert not tuned(tmp_path, save(tmp_path, {"c.csv": as_csv(rows)})).model.template
    assert not task_of(tmp_path, old, "task=regression", "data.seq_len=8").config.model.template


def test_a_run_from_a_model_of_a_table_keeps_its_columns_and_the_units_that_suit(tmp_path):
    rows = [{"row_id": n, "a": a, "b": b, "label": a} for n, (a, b, _) in enumerate(TABLE)]
    old = save(tmp_path, {"a.csv": as_csv(rows)})
    train(tmp_path / "run", "task=regression", f"data.path={old}", "trainer.steps=1")
    source = configure(f"resume={tmp_path}/run")
    part = [dict(reversed(row.items())) for row in rows if row["a"] > 0]
    config = tuned(tmp_path, save(tmp_path, {"b.csv": as_csv(part)}))
    assert (config.data.columns, config.task.scaling) == (["a", "b"], source.task.scaling)
    assert config.task.means[0] > source.task.means[0] + source.task.scaling[1][0] / 2
    other = as_csv([row | {"label": row["a"] + 500} for row in rows])
    assert tuned(tmp_path, save(tmp_path, {"c.csv": other})).task.scaling[0][0] > 490
    np.savez(tmp_path / "d", x=TABLE[:, :2], y=TABLE[:, 0])
    assert tuned(tmp_path, tmp_path / "d.npz").model.scaling == source.model.scaling


def test_a_signal_with_other_channels_is_refused(tmp_path):
    for name, x in {"a": SIGNALS[:, :20], "b": SIGNALS[:, :20].swapaxes(1, 2)}.items():
        np.savez(tmp_path / name, x=x, y=TABLE[:, 0])
    keys = "task=regression", f"data.path={tmp_path}/a.npz", "trainer.steps=1"
    run, other = train(tmp_path / "run", *keys), tmp_path / "b.npz"
    with pytest.raises(DataError, match=r"\[time, channel\]"):
        lines(run, other)
    with pytest.raises(DataError, match=r"\[time, channel\]"):
        evaluate(run, EvaluationOptions(data=str(other)))
    with pytest.raises(DataError, match="20 numbers in a step"):
        tuned(tmp_path, other)


def test_the_columns_of_a_table_are_found_or_the_odd_one_is_named(tmp_path):
    rows = [{"PatientId": n, "a": a, "b": b, "label": a} for n, (a, b, _) in enumerate(TABLE)]
    save(tmp_path / "set", {"train.csv": as_csv(rows), "test.csv": b"PatientId,a,b\n1,2,3\n"})
    assert task_of(tmp_path, tmp_path / "set", "task=regression").config.data.columns == ["a", "b"]
    data = save(tmp_path, {"a.csv": as_csv([row | {"sex": "f"} for row in rows])})
    with pytest.raises(DataError, match=r'"sex" holds no number.*\[a,b\]'):
        task_of(tmp_path, data, "task=regression")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["signal", "table", "variants", "labels of pairs"])
def test_each_kind_of_input_goes_to_onnx(kind, tmp_path):
    if kind in ("signal", "table"):
        np.savez(
            data := tmp_path / "a.npz", x=SIGNALS if kind == "signal" else TABLE, y=TABLE[:, 0]
        )
    else:
        pairs = [{"text": w, "text_pair": w[::-1], "label": sorted({*w})} for w in words()]
        data = save(tmp_path, {"a.jsonl": as_jsonl(variants() if kind == "variants" else pairs)})
    keys = f"task={'classification' if 'labels' in kind else 'regression'}", f"data.path={data}"
    run = train(tmp_path / "run", *keys)
    export_onnx(revformer.load(run), tmp_path / "a.onnx", with_mask=False)
    tokens = task_of(tmp_path, data, *keys).train_batch(range(3))["tokens"]
    tokens = tokens.float() if tokens.is_floating_point() else tokens
    (got,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"tokens": tokens.numpy()})
    torch.testing.assert_close(
        torch.from_numpy(got), revformer.load(run)(tokens).detach(), atol=1e-4, rtol=1e-4
    )
