"""Which records are held out. The oracles are the records' own texts."""

import random

import numpy as np
import pytest

from revformer.data.config import DataConfig
from revformer.data.corpus import open_corpus
from revformer.data.formats.base import Reading
from revformer.data.split_names import SPLITS
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError
from revformer.runs.backbones.tokenizers import named_tokenizer
from tests.data.files import as_csv, as_jsonl, as_parquet, as_tar, save
from tests.support import sample_text, write_tokenizer

LABELLED = Reading(label_field="label")


def rows(count, prefix="t", labels="ab"):
    return [{"text": f"{prefix} {n}", "label": labels[n % len(labels)]} for n in range(count)]


def corpus_of(folder, files, reading=LABELLED, tokenizer=None, **options):
    path = save(folder / "set", files)
    config = DataConfig(
        path=str(folder / "set" if len(files) > 1 else path), dir=str(folder), **options
    )
    return open_corpus(config, tokenizer or Tokenizer(), reading, lambda fitting: fitting)


def texts(corpus):
    splits = (corpus.splits[name] for name in SPLITS)
    return [[corpus.tokenizer.decode(s.document(n)) for n in range(len(s.records))] for s in splits]


def prefixes(corpus):
    return ["".join(sorted({text[0] for text in split})) for split in texts(corpus)]


def test_the_shares_are_kept_and_the_assignment_is_part_of_the_format(tmp_path):
    train, val, test = texts(
        corpus_of(tmp_path, {"a.jsonl": as_jsonl(rows(4000))}, split=[8, 1, 1])
    )
    assert [len(val), len(test)] == pytest.approx([400, 400], abs=60)
    assert len({*train, *val, *test}) == 4000
    assert sorted(int(text[2:]) for text in test)[:4] == [5, 11, 23, 34]


def test_copies_share_a_split_whatever_their_case_spaces_or_label(tmp_path):
    records = rows(300)
    records += [{"text": f" T  {n}\r\n", "label": "c"} for n in range(300)]
    corpus = corpus_of(tmp_path, {"a.jsonl": as_jsonl(records)})
    numbers = [[int(text.split()[1]) for text in split] for split in texts(corpus)]
    assert all(split and len(split) == 2 * len({*split}) for split in numbers)
    assert corpus.describe_copies().startswith("0 of the ")


@pytest.mark.parametrize("seed", range(3))
def test_no_edit_format_or_tokenizer_moves_a_record_that_stays(seed, tmp_path):
    rng, records = random.Random(seed), rows(400)
    before = texts(corpus_of(tmp_path / "a", {"a.jsonl": as_jsonl(records)}))
    edited = rng.sample(records, 350) + rows(80, "new")
    tokenizer = named_tokenizer(write_tokenizer(tmp_path))
    after = texts(corpus_of(tmp_path / "b", {"b.csv": as_csv(edited)}, tokenizer=tokenizer))
    assert all(
        {t for t in new if t[0] == "t"} <= {*old} for old, new in zip(before, after, strict=True)
    )
    assert texts(corpus_of(tmp_path / "c", {"a.jsonl": as_jsonl(records)}, split_seed=1)) != before


@pytest.mark.parametrize("seed", range(20))
def test_each_class_is_in_each_split_as_far_as_its_records_reach(seed, tmp_path):
    rng = random.Random(seed)
    counts = {name: rng.choice([1, 2, 3, 4, 9, 60]) for name in "abcde"} | {"f": 3}
    records = [r for name, n in counts.items() for r in rows(n, f"{name}{seed}", name)]
    corpus = corpus_of(tmp_path, {"a.jsonl": as_jsonl(records)})
    assert prefixes(corpus) == ["".join(k for k in counts if counts[k] > n) for n in range(3)]


def test_an_input_that_is_much_of_the_data_is_trained_on(tmp_path):
    for seed in range(8):
        records = rows(30) + [{"text": "x", "label": "a"}] * 50
        corpus = corpus_of(
            tmp_path, {"a.jsonl": as_jsonl(records)}, split=[1, 1, 1], split_seed=seed
        )
        assert texts(corpus)[0].count("x") == 50


PARTS = rows(60, "a"), rows(9, "b"), rows(7, "c")
NAMES = [
    "train.jsonl dev.jsonl test.jsonl",
    " ".join(f"data/{name}-00000-of-00001.parquet" for name in ["train", "validation", "test"]),
    "train/part.csv val/part.csv test/part.csv",
    "reviews.csv reviewsValid.csv reviews_test2.csv",
    "latest_contest.jsonl Dev.jsonl eval.jsonl",
]


def named_files(names, parts=PARTS):
    writers = {"jsonl": as_jsonl, "parquet": as_parquet, "csv": as_csv}
    return {
        n: writers[n.rpartition(".")[2]](part) for n, part in zip(names.split(), parts, strict=True)
    }


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("names", NAMES, ids=range(len(NAMES)))
def test_the_names_of_files_and_folders_are_the_splits(names, is_packed, tmp_path):
    files = named_files(names)
    corpus = corpus_of(tmp_path / "test", {"all.tar": as_tar(files)} if is_packed else files)
    assert [sorted(split) for split in texts(corpus)] == [
        sorted(r["text"] for r in p) for p in PARTS
    ]


def test_validation_comes_from_the_training_file_if_only_a_test_file_is_named(tmp_path):
    files = named_files("train.csv test.csv", [PARTS[0], PARTS[2] + PARTS[0][:2]])
    corpus = corpus_of(tmp_path, files)
    assert prefixes(corpus) == ["a", "a", "ac"]
    assert "(0 in validation and 2 in test), which flatters" in corpus.describe_copies()
    assert "c" in prefixes(corpus_of(tmp_path, files, split_by="content"))[0]


def test_a_test_file_without_labels_is_left_out_and_one_alone_is_data(tmp_path, caplog):
    files = named_files("train.csv test.csv", [PARTS[0], [{"id": 1, "text": "c"}]])
    assert prefixes(corpus_of(tmp_path / "a", files)) == ["a"] * 3
    assert "Left out: " in caplog.text
    assert prefixes(corpus_of(tmp_path / "b", named_files("test.csv", PARTS[:1]))) == ["a"] * 3


@pytest.mark.parametrize("write", [as_jsonl, as_csv, as_parquet])
def test_a_field_names_each_records_split(write, tmp_path):
    records = [
        r | {"fold": name}
        for name, part in zip(["TRAIN", "dev", "test"], PARTS, strict=True)
        for r in part
    ]
    name = f"a.{write.__name__[3:]}"
    corpus = corpus_of(tmp_path, {name: write(records[::-1])}, split_field="fold")
    assert prefixes(corpus) == ["a", "b", "c"]
    with pytest.raises(DataError, match=r"\"fold\" is 'spare', which is no split"):
        corpus_of(
            tmp_path, {name: write([*records, records[0] | {"fold": "spare"}])}, split_field="fold"
        )


@pytest.mark.parametrize("key", ["val_path", "test_path"])
def test_a_file_that_is_named_by_a_key_is_that_split_and_no_other(key, tmp_path):
    files = named_files("one.csv other.csv", PARTS[:2])
    found = prefixes(corpus_of(tmp_path, files, **{key: str(tmp_path / "set/other.csv")}))
    assert found == (["a", "b", ""] if key == "val_path" else ["a", "a", "b"])


def decoded(corpus):
    splits = (corpus.splits[name] for name in SPLITS)
    return [
        bytes(s.store.read(s.tokens.start, s.tokens.stop, 10).tolist()).decode() for s in splits
    ]


@pytest.mark.parametrize("format", ["auto", "bytes"])
@pytest.mark.parametrize(
    "names", ["wiki.train.raw wiki.valid.raw wiki.test.raw", "book.txt val.txt test.txt"]
)
def test_plain_texts_are_split_by_their_names(names, format, tmp_path):
    files = {
        name: letter * 50 for name, letter in zip(names.split(), [b"a", b"b", b"c"], strict=True)
    }
    found = decoded(corpus_of(tmp_path, files, None, format=format))
    assert [text.strip() for text in found] == [letter * 50 for letter in "abc"]


def test_token_ids_are_split_by_their_names(tmp_path):
    files = {
        f"{name}.bin": np.full(90, 97 + n, "<u2").tobytes()
        for n, name in enumerate(["train", "val"])
    }
    assert decoded(corpus_of(tmp_path, files, None)) == ["a" * 90, "b" * 90, ""]


def test_source_code_is_not_split_by_its_names_and_its_copies_stay_together(tmp_path):
    names = [
        "train.py",
        "test_a.py",
        "dev/b.py",
        "requirements-dev.txt",
        *(f"z{n:02}.py" for n in range(56)),
    ]
    files = {name: f"file {n % 59:02}".encode() for n, name in enumerate(sorted(names))}
    corpus = corpus_of(tmp_path, files, None)
    assert [len(split) for split in texts(corpus)] == [55, 3, 2]
    assert texts(corpus)[0].count("file 00") == 2


@pytest.mark.parametrize("form", ["texts", "records"])
def test_a_few_large_documents_are_cut_as_one_text_is(form, tmp_path):
    books = [sample_text(size, size) for size in (60, 1000, 50)]
    files = {"a.jsonl": as_jsonl({"text": book} for book in books)}
    files = (
        {f"{n}.txt": book.encode() for n, book in enumerate(books)} if form == "texts" else files
    )
    found = decoded(corpus_of(tmp_path, files, None))
    assert "".join(found) == "".join(book + "\n" for book in books)
    assert [*map(len, found)] == pytest.approx([1002, 56, 56], abs=1)


X, Y = np.arange(300).reshape(100, 3), np.arange(100) % 2
ARRAYS = {
    "x_val first": {
        "x_val": X[80:90],
        "y_val": Y[80:90],
        "x": X[:80],
        "y": Y[:80],
        "x_test": X[90:],
        "y_test": Y[90:],
    },
    "medmnist": {
        f"{s}_{k}": v[r]
        for s, r in {"train": slice(80), "val": slice(80, 90), "test": slice(90, 100)}.items()
        for k, v in {"images": X, "labels": Y}.items()
    },
    "camel case": {
        f"{k}{s}": v[r]
        for s, r in {"Test": slice(90, 100), "Valid": slice(80, 90), "Train": slice(80)}.items()
        for k, v in {"x": X, "y": Y}.items()
    },
    "a field": {"x": X, "y": Y, "part": np.repeat(["train", "val", "test"], [80, 10, 10])},
}


@pytest.mark.parametrize(
    ("name", "suffix"), [*((name, "npz") for name in ARRAYS), ("medmnist", "npy")]
)
def test_the_names_of_arrays_are_the_splits(name, suffix, tmp_path):
    (folder := tmp_path / "set").mkdir()
    for key, array in ARRAYS[name].items() if suffix == "npy" else ():
        np.save(folder / key, array)
    if suffix == "npz":
        np.savez(folder / "a.npz", **ARRAYS[name])
    config = DataConfig(
        path=str(folder), dir=str(tmp_path), split_field="part" if "field" in name else None
    )
    corpus = open_corpus(config, Tokenizer(), LABELLED, lambda fitting: fitting)
    for name, own in zip(SPLITS, np.split(np.arange(100), [80, 90]), strict=True):
        split = corpus.splits[name]
        assert split.rows().tolist() == X[own].tolist()
        assert [split.label(n) for n in range(len(own))] == [*map(str, Y[own])]


@pytest.mark.parametrize("how", ["val_path", "names", "content"])
def test_levels_are_fitted_on_the_training_split_alone(how, tmp_path):
    x = np.random.default_rng(0).random((200, 12))
    np.save(tmp_path / "x_train.npy", x)
    np.save(tmp_path / "x_val.npy", x[:150] + 100)
    options = {"val_path": str(tmp_path / "x_val.npy")} if how == "val_path" else {}
    path = tmp_path / "x_*.npy" if how == "names" else tmp_path / "x_train.npy"
    config = DataConfig(path=str(path), dir=str(tmp_path / "data"), split=[1, 3], **options)
    corpus = open_corpus(config, Tokenizer(), None, lambda fitting: fitting)
    known = {(*corpus.tokenizer.ids_of(row, ""),): row for row in x}
    trained = [known[(*row,)] for row in corpus.split("train").rows()]
    assert corpus.tokenizer.levels == pytest.approx(np.quantile(trained, np.r_[0.5:16] / 16))
