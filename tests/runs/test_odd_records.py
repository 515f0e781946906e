"""Labelled files as people save them: each record is read rightly, or its fault is named."""

import zipfile
from io import BytesIO

import datasets
import numpy as np
import pytest

from revformer.data.labels import last_tokens
from revformer.errors import DataError
from tests.data.files import as_csv, as_jsonl, save
from tests.runs.test_heads import as_conll, sentences, task_of, words
from tests.runs.test_predict import lines
from tests.tiny_runs import train


def test_a_tagger_of_words_tags_the_words_of_a_text(tmp_path):
    data = save(tmp_path, {"a.jsonl": as_jsonl(sentences(30))})
    run = train(tmp_path / "run", "task=tagging", f"data.path={data}", "trainer.steps=1")
    texts = ["Ann sees Bö.", "the a"]
    files = {"b.jsonl": as_jsonl([{"text": x} for x in texts]), "b.txt": "\n".join(texts).encode()}
    for name, content in files.items():
        rows = lines(run, save(tmp_path, {name: content}))
        assert [row["tokens"] for row in rows] == [["Ann", "sees", "Bö", "."], ["the", "a"]]
        assert [len(row["tags"]) for row in rows] == [4, 2]


def test_each_row_of_a_table_gets_a_prediction(tmp_path):
    data = save(tmp_path, {"a.csv": as_csv([{"text": w, "label": max(w)} for w in words()])})
    run = train(tmp_path / "run", "task=classification", f"data.path={data}", "trainer.steps=1")
    for table in b"text\na\n\ntext\nb\n", b"id,text\n1,a\n,\n3,text\n4,b\n":
        rows = lines(run, save(tmp_path, {"b.csv": table}))
        assert [row["text"] for row in rows] == ["a", "", "text", "b"]


def test_the_classes_of_datasets_keep_their_names_and_minus_one_is_no_class(tmp_path, caplog):
    columns = {"text": words(60), "label": [0, 1, -1] * 20}
    table = datasets.Dataset.from_dict(columns)
    table = table.cast_column("label", datasets.ClassLabel(names=["ham", "spam"]))
    table.to_parquet(tmp_path / "a.parquet")
    task = task_of(tmp_path, tmp_path / "a.parquet", "task=classification")
    assert task.corpus.splits["all"].labels() == {"ham": 20, "spam": 20}
    assert "Left out: 20 records" in caplog.text


@pytest.mark.parametrize("last", ["Total,465", ",3"])
def test_a_row_that_is_no_example_is_left_out_and_named(last, tmp_path, caplog):
    table = "text,label\n" + "".join(f"item {n},{n}\n" for n in range(1, 31)) + last
    task = task_of(tmp_path, save(tmp_path, {"a.csv": table.encode()}), "task=regression")
    assert len(task.corpus.splits["all"].records) == 30
    assert "a.csv:32" in caplog.text


def test_a_tag_is_on_a_words_own_token_and_not_on_the_blank_before_it():
    """As XLM-R reads "a 中": the blank has the bytes of the character, whose token has none."""
    assert last_tokens(np.array([1, 4, 0]), np.array([1, 5]), "").tolist() == [0, 2]


@pytest.mark.parametrize(
    ("sentence", "text"),
    [
        ("a\tB-X\n\u3000\tO\n", "a _"),
        ("a\xa0b B-X\nc O\n", "a\xa0b c"),
        ("#\thttp://a.example\t[2009]\n1\ta\tB-X\tO\n2\tb\tO\tO\n", "a b"),
        ("1\ta\t_\tB-X" + "\t_" * 7 + "\n2\tb\t_\tO" + "\t_" * 7 + "\n", "a b"),
        ("B-X\ta\nO\tb\n", "a b"),
    ],
)
def test_each_dialect_of_conll_gives_its_words_and_tags(sentence, text, tmp_path):
    data = save(tmp_path, {"a.conll": f"{sentence}\n".encode() * 30})
    task = task_of(tmp_path, data, "task=tagging")
    batch = task.train_batch(range(1))
    assert bytes(batch["tokens"][0].tolist()).decode() == text
    assert [task.config.task.labels[x] for x in batch["scored"][0] if x >= 0] == ["B-X", "O"]


@pytest.mark.parametrize("name", ["{}.ner", "{}set.conll", "my_{}data.txt"])
def test_a_test_file_of_records_is_held_out_under_any_suffix(name, tmp_path):
    files = {
        name.format(split): as_conll(sentences(n)) for split, n in [("train", 60), ("test", 30)]
    }
    save(tmp_path / "set", files)
    assert (
        len(task_of(tmp_path, tmp_path / "set", "task=tagging").corpus.splits["test"].records) == 30
    )


def overstated():
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 100)}
    np.lib.format.write_array_header_1_0(array := BytesIO(), header)
    with zipfile.ZipFile(file := BytesIO(), "w") as archive:
        for name in "x.npy", "y.npy":
            archive.writestr(name, array.getvalue())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        pytest.param(
            "a.conll", lambda: b"a O\n" * 600_000, "An empty line", marks=pytest.mark.slow
        ),
        ("a.csv", lambda: as_csv([{"tokens": str(["a"] * 600_000), "tags": "O"}]), "split it"),
        ("a.conll", lambda: "".join(f"a T{n}\n" for n in range(20_000)).encode(), "tags"),
        ("a.npz", overstated, "claims the shape"),
    ],
)
def test_a_record_beyond_the_limits_is_refused(name, content, message, tmp_path):
    with pytest.raises(DataError, match=message):
        task_of(tmp_path, save(tmp_path, {name: content()}), "task=tagging")
