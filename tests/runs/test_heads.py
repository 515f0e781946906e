"""Classes, numbers and tags, from a file to predictions. The oracles are scikit-learn, SciPy and
seqeval on the predicted rows, and trivial baselines on scikit-learn's data."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import spearmanr
from seqeval.metrics import f1_score as span_f1
from sklearn import datasets, metrics

import revformer
from revformer.errors import DataError
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.opening import open_task
from tests.data.files import as_csv, as_jsonl, save
from tests.runs.test_predict import lines
from tests.runs.test_tasks import QUICK
from tests.support import assert_equal, slow, write_tokenizer
from tests.tiny_runs import ROOT, TINY, column, command, configure, train, weights

ALL = EvaluationOptions(split="all", batch_size=16)


def words(count=120):
    rng = random.Random(0)
    return ["".join(rng.choices("abc", k=rng.randint(1, 9))) for _ in range(count)]


def sentences(count=100):
    """Names begin with a capital, and may have several words."""
    rng, records = random.Random(0), []
    for _ in range(count):
        tokens = rng.choices(["Ann", "Bö", "the", "sees", "a"], k=rng.randint(1, 12))
        is_name = [False, *(word[0].isupper() for word in tokens)]
        tags = ["O" if not b else "I-PER" if a else "B-PER" for a, b in pairwise(is_name)]
        records.append({"tokens": tokens, "ner_tags": tags})
    return records


def as_conll(records, line="{1} X {2}"):
    lines = (
        "".join(
            line.format(n, *pair) + "\n" for n, pair in enumerate(zip(*r.values(), strict=True), 1)
        )
        for r in records
    )
    return "\n".join(lines).encode()


def task_of(folder, path, *keys):
    return open_task(
        configure(*TINY, f"data.path={path}", f"data.dir={folder / 'data'}", *keys)
    ).task


def test_classes_get_the_macro_f1_and_the_confusion_of_their_predictions(tmp_path, capsys):
    data = save(tmp_path, {"a.csv": as_csv([{"text": w, "label": max(w)} for w in words()])})
    run = train(tmp_path / "run", "task=classification", f"data.path={data}", *QUICK)
    true, said = zip(*((r["input_label"], r["label"]) for r in lines(run, data)), strict=True)
    scores = evaluate(run, ALL)
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(true, said, average="macro"))
    for a, b in [("a", "c"), ("b", "c"), ("c", "c"), ("c", "b")]:
        assert scores["confusion"][a][b] == [*zip(true, said, strict=True)].count((a, b))
    assert scores["baseline/accuracy"] == true.count("c") / len(true)
    assert len(column(run, "val/macro_f1")) == len(column(run, "val/baseline/macro_f1")) > 0
    assert "examples/s" in capsys.readouterr().out


def test_numbers_are_learnt_at_any_scale_and_reported_in_their_own_units(tmp_path):
    rows = [
        {"text": w, "when": 1.7e9 + w.count("a") / len(w), "size": len(w) * 1e-6} for w in words()
    ]
    data = save(tmp_path, {"a.csv": as_csv(rows)})
    keys = "task=regression", "task.label_fields=[when,size]", "trainer.steps=70"
    run = train(tmp_path / "run", *keys, f"data.path={data}", *QUICK)
    scores, got = evaluate(run, ALL), lines(run, data, batch_size=16)
    for name in "when", "size":
        true, said = (np.array([row[name] for row in side]) for side in (rows, got))
        assert scores[f"rmse/{name}"] == pytest.approx(np.sqrt(np.mean((true - said) ** 2)), 1e-3)
        assert scores[f"spearman/{name}"] == pytest.approx(spearmanr(true, said)[0], abs=0.01)
        assert scores[f"rmse/{name}"] < true.std() / 2
    other = save(tmp_path, {"b.jsonl": as_jsonl([rows[0] | {"when": 1.7e9 + 100}])})
    assert evaluate(run, EvaluationOptions(data=str(other)))["mae/when"] == pytest.approx(
        100, abs=2
    )


@pytest.mark.parametrize("has_tokenizer", [False, *slow(True)])
def test_tags_are_learnt_and_scored_as_seqeval_scores_the_predictions(has_tokenizer, tmp_path):
    data = save(tmp_path, {"train.txt": as_conll(records := sentences())})
    keys = ["task=tagging", "model=delta", "data.seq_len=16", "trainer.steps=50"]
    keys += [f"data.tokenizer={write_tokenizer(tmp_path)}"] * has_tokenizer
    run = train(tmp_path / "run", *keys, f"data.path={data}", *QUICK)
    true, said = (
        [r["ner_tags"] for r in records],
        [r["tags"] for r in lines(run, data, batch_size=16)],
    )
    scores = evaluate(run, ALL)
    assert scores["tags"] == sum(map(len, true))  # though most records are longer than a row
    assert 0.6 < scores["span_f1"] == pytest.approx(span_f1(true, said))
    assert scores["accuracy"] == pytest.approx(
        np.mean(np.concatenate(true) == np.concatenate(said))
    )


NAMES = ["B-PER", "I-PER", "O"]
TAGGED = {
    "a.jsonl": lambda rs: as_jsonl(rs),
    "numbers.jsonl": lambda rs: as_jsonl(
        [{"words": r["tokens"], "tags": [*map(NAMES.index, r["ner_tags"])]} for r in rs]
    ),
    "pandas.csv": lambda rs: as_csv([{k: str(v) for k, v in r.items()} for r in rs]),
    "a.conll": lambda rs: b"-DOCSTART- -X- O\r\n\r\n" + as_conll(rs).replace(b"\n", b"\r\n"),
    "a.iob2": lambda rs: b"# sent_id = 1\n" + as_conll(rs, "{0}\t{1}\t{2}\t-\tsomeone"),
    "a.tsv": lambda rs: as_conll(rs, "{1}\t{2}"),
    "a.conllu": lambda rs: (
        b"# sent_id = 1\n1-2\tx" + b"\t_" * 8 + b"\n" + as_conll(rs, "{0}\t{1}\t_\t{2}" + "\t_" * 6)
    ),
}


@pytest.mark.parametrize("name", TAGGED)
def test_each_file_of_tags_puts_them_on_the_last_byte_of_their_words(name, tmp_path):
    data = save(tmp_path, {name: TAGGED[name](records := sentences(30))})
    keys = "task=tagging", "data.split_seed=null", "data.seq_len=99", f"task.labels={NAMES}"
    task = task_of(tmp_path, data, *keys)
    split = task.corpus.splits["train"]
    batch = task.goal.batch([task.input.sample(split, task.input.places(split, [0])[0])])
    text = " ".join(records[0]["tokens"]).encode() + b" "
    assert bytes(batch["tokens"][0].tolist()) == text[:-1]
    tags = iter(map(NAMES.index, records[0]["ner_tags"]))
    assert batch["scored"][0].tolist() == [next(tags) if x == 32 else -100 for x in text[1:]]


def test_odd_words_keep_their_tags(tmp_path):
    text = "#newparents\tX\n#\tO\n\u200b\tO\n1\tX\n\n" * 30
    batch = task_of(tmp_path, save(tmp_path, {"a.txt": text.encode()}), "task=tagging").train_batch(
        range(1)
    )
    assert batch["scored"][batch["scored"] >= 0].tolist() == [1, 0, 0, 1]


@pytest.mark.slow
def test_numbers_stand_only_for_tags_whose_order_the_user_gave(tmp_path):
    names, numbers = (
        save(tmp_path, {name: TAGGED[name](sentences(count))})
        for name, count in [("a.jsonl", 30), ("numbers.jsonl", 20)]
    )
    run = train(tmp_path / "run", "task=tagging", f"data.path={names}", "trainer.steps=1")
    with pytest.raises(DataError, match="has the tag '0'"):
        evaluate(run, EvaluationOptions(data=str(numbers)))
    with pytest.raises(DataError, match="both numbers and names"):
        task_of(tmp_path, names, "task=tagging", f"data.val_path={numbers}")
    totals = {"windows": [(0, 0, [0], [0])], "loss": 0}
    assert "span_f1" not in task_of(tmp_path, numbers, "task=tagging").metrics(totals)


@pytest.mark.parametrize("kind", ["spikes", "signs", "counts"])
def test_measurements_keep_their_order_and_their_rare_values(kind, tmp_path):
    rng = np.random.default_rng(0)
    noise = rng.random((100, 50))
    x = {
        "spikes": noise * (noise > 0.98),
        "signs": (3 * noise).astype(int) - 1,
        "counts": (noise * 1e6).round(),
    }[kind]
    np.save(tmp_path / "a.npy", x)
    tokenizer = task_of(tmp_path, tmp_path / "a.npy").tokenizer
    ids = tokenizer.ids_of(np.sort(x.ravel()), "")
    assert (np.diff(ids) >= 0).all()
    assert len(set(ids)) == tokenizer.base_size == min(16, len(np.unique(x)))


@pytest.mark.slow
def test_rows_of_another_width_are_refused_where_each_place_has_its_meaning(tmp_path):
    for name, rows in {"a": ROWS, "b": ROWS[:, 0]}.items():
        np.savez(tmp_path / name, x=rows, y=LABELS)
    run = train(
        tmp_path / "run", "task=regression", f"data.path={tmp_path}/a.npz", "trainer.steps=1"
    )
    with pytest.raises(DataError, match="a row has 3 numbers"):
        evaluate(run, EvaluationOptions(data=f"{tmp_path}/b.npz"))
    with pytest.raises(DataError, match="row 0: a row has 3 numbers"):
        lines(run, tmp_path / "b.npz")


def test_a_string_has_a_tag_for_each_character(tmp_path):
    data = save(tmp_path, {"a.csv": as_csv([{"text": "MKüL", "label": "CHHE"}] * 30)})
    batch = task_of(tmp_path, data, "task=tagging").train_batch(range(1))
    assert batch["scored"].tolist() == [[0, 2, -100, 2, 1]]
    assert batch["targets"].tolist() == [[0, 2, 2, 2, 1]]


@pytest.mark.parametrize(
    ("task", "name", "bad", "message"),
    [
        ("regression", "a.jsonl", b'{"text": "a"}', 'no field "label"'),
        ("regression", "a.jsonl", b'{"text": "a", "label": NaN}', "holds nan"),
        ("regression", "a.jsonl", b'{"text": "a", "label": null}', "is null"),
        ("regression", "a.jsonl", b'{"text": "a", "label": "3,7"}', "holds '3,7'"),
        ("regression", "a.jsonl", b'{"text": "a", "label": [1, 2]}', "has 2 numbers"),
        ("tagging", "a.jsonl", b'{"tokens": ["a", "b"], "tags": ["O"]}', "1 tags for 2 words"),
        ("tagging", "a.jsonl", b'{"text": "abc", "tags": "XY"}', "2 tags for 3 characters"),
        ("tagging", "a.jsonl", b'{"tokens": ["a"], "tags": [null]}', "tag 1 .* is missing"),
        ("tagging", "a.jsonl", b'{"tokens": ["a"]}', 'no field "tags"'),
        ("tagging", "a.conll", b"b", "has 1 columns"),
    ],
)
def test_a_bad_record_is_refused_with_its_file_and_line(task, name, bad, message, tmp_path):
    good = {"regression": b'{"text": "a", "label": 1}', "tagging": b'{"text": "a", "tags": "X"}'}
    data = save(tmp_path, {name: (b"a O" if name == "a.conll" else good[task]) + b"\n" + bad})
    with pytest.raises(DataError, match=rf"{name}:2: .*{message}"):
        task_of(tmp_path, data, f"task={task}")


ROWS, LABELS = np.arange(240).reshape(40, 2, 3) % 7, np.arange(40) % 2


@pytest.mark.parametrize(
    "arrays",
    [
        {"a.npz": {"x": ROWS.astype(float), "y": LABELS[:, None]}},
        {
            "a.npz": {
                "labels": 1 - LABELS,
                "x_test": ROWS[:3],
                "y_test": LABELS[:3],
                "x_train": ROWS,
                "y_train": LABELS,
            }
        },
        {"a.npz": {"arr_0": np.asfortranarray(ROWS), "arr_1": LABELS.astype(str)}},
        {"X_train.npy": ROWS, "y_train.npy": LABELS},
        {"images.npy": ROWS.astype(">u2"), "labels.npy": LABELS},
        {"a.npy": ROWS, "a_labels.npy": LABELS},
        {"a.npz": {"x": ROWS, "y": np.eye(2)[LABELS]}},
    ],
)
def test_labels_are_found_beside_an_array(arrays, tmp_path):
    (folder := tmp_path / "arrays").mkdir()
    for name, x in arrays.items():
        np.savez(folder / name, **x) if isinstance(x, dict) else np.save(folder / name, x)
    task = task_of(tmp_path, folder, "task=classification", "data.split_seed=null")
    batch = task.goal.batch([task.input.sample(task.corpus.splits["all"], n) for n in range(40)])
    assert batch["tokens"].tolist() == ROWS.tolist()
    assert batch["targets"].tolist() == LABELS.tolist()
    assert task_of(tmp_path, folder).config.data.row_shape == [2, 3]


def with_one(array, value, dtype=float):
    (array := array.astype(dtype))[5] = value
    return array


@pytest.mark.parametrize(
    ("task", "arrays", "message"),
    [
        ("regression", {"x": ROWS, "y": with_one(LABELS, np.nan)}, "row 5: .* holds nan"),
        ("regression", {"x": with_one(ROWS / 2, np.inf), "y": LABELS}, "row 5: found inf"),
        ("regression", {"x": ROWS, "y": LABELS[1:]}, "40 examples, and labels of shape"),
        ("regression", {"x": ROWS}, "name that of the labels"),
        ("tagging", {"x": ROWS, "y": ROWS[:, 0]}, "3 tags for each row of shape"),
        ("lm", {"x": with_one(ROWS * 9, -100, int)}, "row 5: -100 is outside"),
        ("lm", {"x": np.array([[1], [2, 3]], object)}, "rows of different lengths"),
    ],
)
def test_a_bad_array_is_refused_with_its_row(task, arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(DataError, match=rf"a\.npz.*{message}"):
        task_of(tmp_path, tmp_path / "a.npz", f"task={task}")


@pytest.mark.parametrize(
    ("shape", "key", "positions"),
    [
        ((9, 20, 20), "seed=0", "learned"),
        ((9, 13), "task=regression", "learned"),
        ((9, 400), "seed=0", "rotary"),
        ((9, 400), "data.row_shape=[20,20]", "learned"),
        ((9, 20, 20), "data.seq_len=99", "rotary"),
        ((9, 13), "model.positions=rotary", "rotary"),
    ],
)
def test_positions_are_learned_where_each_place_has_its_meaning(shape, key, positions, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros(shape), y=np.arange(9))
    keys = f"data.path={tmp_path}/a.npz", f"data.dir={tmp_path}", key
    assert open_task(configure(*keys)).config.model.positions == positions


def test_new_labels_beside_an_array_are_read(tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    for labels in LABELS, LABELS + 0.5:
        np.save(tmp_path / "y.npy", labels)
        task = task_of(tmp_path, tmp_path / "x.npy", "task=regression")
        assert sorted(task.corpus.splits["all"].numbers()[:, 0]) == sorted(labels)


@pytest.mark.slow
def test_a_model_of_images_draws_them_as_a_grid(tmp_path):
    picture = np.array([[[-1.5, 0.5, 0.5], [0.5, -1.5, -1.5]]])
    np.save(tmp_path / "a.npy", picture.repeat(40, 0))
    run = train(tmp_path / "run", f"data.path={tmp_path / 'a.npy'}", *QUICK, "trainer.steps=20")
    assert Image.open(run / "sample.png").size == (4 * 68, 4 * 46)
    flags = "--output=grid.png", "--samples=3", "--temperature=0"
    command("revformer.generate", run, *flags, cwd=tmp_path)
    grid = np.array(Image.open(tmp_path / "grid.png"))
    assert grid[47:91:22, 1:67:22].tolist() == [[0, 255, 255], [255, 0, 0]]


def test_a_masked_model_fills_masks_and_gives_the_pseudo_likelihood(tmp_path):
    run = train(tmp_path / "run", "task=mlm", *QUICK, "model=delta")
    texts = ["the [MASK]loc<mask>", "a bucket", "a" * 40, ""]
    filled, scored, long, empty = lines(
        run, save(tmp_path, {"a.jsonl": as_jsonl([{"text": t} for t in texts])})
    )
    model, mask = revformer.load(run), 257
    chances = model(torch.tensor([[*b"the ", mask, *b"loc", mask]]))[0, [4, 8]].softmax(1)[:, :256]
    assert [m[0]["probability"] for m in filled["masks"]] == pytest.approx(
        chances.amax(1).tolist(), 1e-4
    )
    assert filled["filled"] == "the {}loc{}".format(*map(chr, chances.argmax(1)))
    tokens = torch.tensor([*b"a bucket"])
    each = model(torch.where(torch.eye(8, dtype=bool), mask, tokens)).log_softmax(2)
    assert scored["pseudo_log_likelihood"] == pytest.approx(
        each[range(8), range(8), tokens].sum().item(), 1e-5
    )
    assert (long["tokens"], empty["loss"]) == (40, None)
    assert lines(run, tmp_path / "a.jsonl", embeddings=True)[1].keys() == {"text", "embedding"}


@pytest.mark.slow
def test_a_causal_run_starts_a_tagger_that_looks_both_ways_with_its_taps_in_place(tmp_path):
    first = train(tmp_path / "lm", "model=delta")
    data = f"data.path={save(tmp_path, {'a.jsonl': as_jsonl(sentences(30))})}"
    second = train(tmp_path / "tags", "task=tagging", data, f"init_from={first}", "optim.lr=0")
    before, after = (revformer.load(run).stack.layers[0].f.layer for run in (first, second))
    x = torch.randn(1, 2, 16)  # too short for the tap that is lost
    torch.testing.assert_close(after.conv(x), before.conv(x))
    assert_equal(after.output.weight, before.output.weight)
    assert (before.causal, after.causal) == (True, False)


def test_an_own_task_goes_from_a_file_to_predictions(tmp_path):
    example = ROOT / "examples/pairs.py"
    assert len(example.read_text().splitlines()) < 60
    pairs = [{"first": w, "second": "xy"[n % 2], "same": n % 2} for n, w in enumerate(words(40))]
    data = save(tmp_path, {"a.csv": as_csv(pairs)})
    keys = f"imports=[{example}]", "task.name=pairs", f"data.path={data}", "trainer.steps=20"
    run = train(tmp_path / "run", *keys, *QUICK)
    got = lines(run, data, imports=[str(example)])
    assert [(row["first"], round(row["chance"])) for row in got] == [
        (p["first"], p["same"]) for p in pairs
    ]
    with pytest.raises(DataError, match=r'b\.jsonl:1: there is no field "second"'):
        lines(run, save(tmp_path, {"b.jsonl": b'{"first": "a"}'}), imports=[str(example)])


def test_the_public_reader_gives_the_body_of_a_record_as_its_text(tmp_path):
    np.savez(tmp_path / "a.npz", x=ROWS, y=LABELS)
    second = [*revformer.read_examples(tmp_path / "a.npz", "label")][1]
    assert (second["text"].tolist(), second["label"]) == (ROWS[1].ravel().tolist(), 1)
    (record,) = revformer.read_examples(save(tmp_path, {"a.fa": b">one kind=x\nAC\nGT\n"}))
    assert (record["text"], record["kind"], record.place[-6:]) == ("ACGT", "x", "a.fa:1")


def digits(task):
    """Whether a pixel is dark follows from its value, but not that of its right neighbour."""
    data = datasets.load_digits()
    labels = {"tagging": np.roll(data.data, -1, 1) > 7, "regression": data.target * 1000.0}
    return {"x": data.images, "y": labels.get(task, data.target)}


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "regression", "tagging"])
def test_on_digits_two_ranks_resume_exactly_and_beat_the_trivial_baseline(task, tmp_path):
    np.savez(data := tmp_path / "digits.npz", **(arrays := digits(task)))
    keys = f"task={task}", f"data.path={data}", "model=delta", *QUICK
    keys += "data.seq_len=64", "trainer.batch_size=32", "trainer.nproc=2", "optim.lr=0.01"
    keys += "trainer.save_every=115", "trainer.steps=120"
    run = train(tmp_path / "run", *keys)
    again = train(tmp_path / "again", f"resume={run}/checkpoints/step-00000115")
    assert_equal(weights(again), weights(run))
    said = np.array(
        [r.get("tags", r.get("label")) for r in lines(run, data, nproc=2, batch_size=64)]
    )
    true, scores = arrays["y"], evaluate(run, EvaluationOptions(split="test", batch_size=64))
    if task == "classification":
        assert "true \\ predicted" in command("revformer.evaluate", run, cwd=tmp_path).stdout
    if task == "regression":
        assert scores["rmse"] < 0.85 * true.std()
        assert np.sqrt(np.mean((said - true) ** 2)) < 0.85 * true.std()
    else:
        majority = np.unique(true, return_counts=True)[1].max() / true.size
        assert min(scores["accuracy"], np.mean(said == true.astype(str))) > majority + 0.25
