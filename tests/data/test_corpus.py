import json
import pickle
import random

import pytest

from revformer.data.config import DataConfig
from revformer.data.corpus import open_corpus
from revformer.data.sampling import RowWindows, ScoringWindows, TrainingWindows, mix, shuffled
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError
from revformer.runs.backbones.tokenizers import named_tokenizer
from tests.support import sample_text, write_tokenizer


def corpus_of(tmp_path, texts, tokenizer=None, **options):
    path = tmp_path / "corpus"
    lines = texts if isinstance(texts, str) else "\n".join(json.dumps({"text": t}) for t in texts)
    path.write_text(lines, "utf-8")
    return open_corpus(
        DataConfig(path=str(path), dir=str(tmp_path), **options), tokenizer or Tokenizer()
    )


def documents(split):
    return [Tokenizer().decode(split.document(i)) for i in range(len(split.records))]


def test_one_text_is_split_90_5_5(tmp_path):
    splits = corpus_of(tmp_path, "x" * 1000).splits
    assert [splits[n].tokens for n in ("train", "val", "test")] == [
        range(1, 901),
        range(901, 951),
        range(951, 1001),
    ]


@pytest.mark.parametrize("count", [2, 3, 7, 200])
def test_by_position_documents_stay_whole_and_each_split_gets_one_if_it_can(count, tmp_path):
    rng = random.Random(count)
    texts = [f"{i} " * rng.choice([1, 5, 300]) for i in range(count)]
    splits = corpus_of(tmp_path, texts, split_seed=None, split_by="position").splits
    parts = [documents(splits[name]) for name in ("train", "val", "test")]
    assert [text for part in parts for text in part] == texts
    assert all(parts[:count])
    assert len(splits["val"].tokens) == sum(len(text) + 1 for text in parts[1])
    if count == 200:
        assert len(splits["train"].tokens) / len(splits["all"].tokens) == pytest.approx(
            0.9, abs=0.01
        )


def test_with_a_validation_path_all_of_the_corpus_is_trained_on(tmp_path):
    (tmp_path / "val.txt").write_text("held out")
    corpus = corpus_of(tmp_path, "x" * 100, val_path=str(tmp_path / "val.txt"))
    assert (len(corpus.split("train").tokens), len(corpus.split("val").tokens)) == (100, 8)
    with pytest.raises(DataError, match="test split is empty"):
        corpus.split("test")


def test_the_fingerprint_follows_the_text_and_the_split_but_not_the_place(tmp_path):
    (other := tmp_path / "other").mkdir()
    first = corpus_of(tmp_path, "x" * 100).fingerprint
    assert corpus_of(other, "x" * 100).fingerprint == first
    assert corpus_of(other, "x" * 99 + "y").fingerprint != first
    assert corpus_of(other, "x" * 100, split=[8, 1, 1]).fingerprint != first


@pytest.mark.parametrize("as_documents", [False, True])
def test_a_tokenizer_keeps_the_text_its_bytes_and_its_splits(as_documents, tmp_path):
    text = sample_text(40_000) + " é 😀 <eos> end"
    texts = [text[i : i + 900] for i in range(0, len(text), 900)] if as_documents else text
    tokenizer = pickle.loads(pickle.dumps(named_tokenizer(write_tokenizer(tmp_path))))
    plain, ours = (corpus_of(tmp_path, texts, t, split_seed=None) for t in (None, tokenizer))
    tokens = ours.store.read(1, len(ours.store.tokens), tokenizer.separator)
    assert tokenizer.decode(tokens) == ("".join(t + "\n" for t in texts) if as_documents else text)
    assert 0 not in tokens  # the tokenizer's own <eos>
    assert len(tokens) < 0.6 * len(text) < ours.store.n_bytes == plain.store.n_bytes
    val = ours.split("val").tokens
    n_bytes = ours.store.bytes_between(val.start, val.stop)
    assert n_bytes == pytest.approx(len(plain.split("val").tokens), abs=0 if as_documents else 10)


def test_a_bad_tokenizer_file_is_named(tmp_path):
    (tmp_path / "t.json").write_text("{}")
    for name, message in ("t.json", "no `tokenizers` file"), ("absent", "cannot be read"):
        with pytest.raises(DataError, match=message):
            named_tokenizer(str(tmp_path / name))


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000])
def test_each_epoch_takes_every_example_once(size):
    epochs = [[shuffled(epoch * size + i, size, 3) for i in range(size)] for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(size))
    assert size < 64 or epochs[0] != epochs[1]


def test_the_order_of_examples_is_part_of_the_checkpoint_format():
    assert (mix(1, 2), [shuffled(i, 5, 0) for i in range(5)]) == (
        5934340693050249675,
        [4, 2, 1, 0, 3],
    )


@pytest.mark.parametrize("size", [10, 11, 29, 105])
def test_training_windows_are_whole_and_reach_every_token(size):
    windows = [TrainingWindows(range(5, 5 + size), 10, 0, True)[i] for i in range(2000)]
    assert {len(window) for window in windows} == {10}
    assert {token for window in windows for token in window} == set(range(5, 5 + size))


def test_scoring_windows_score_every_token_exactly_once():
    rng = random.Random(0)
    for _ in range(300):
        tokens, length = range(3, 3 + rng.randint(1, 90)), rng.randint(1, 20)
        stride, limit = rng.randint(1, length), rng.choice([None, rng.randint(1, 100)])
        windows = list(ScoringWindows(tokens, length, stride, limit))
        scored = [token for _, part in windows for token in part]
        assert len(scored) == len(set(scored) & set(tokens)) == min(limit or 100, len(tokens))
        assert all(len(window) <= length and part.stop == window.stop for window, part in windows)


@pytest.mark.parametrize(("row", "length"), [(6, 6), (6, 3), (7, 3), (5, 1)])
def test_row_windows_stay_within_a_row_and_score_each_of_its_tokens_once(row, length):
    tokens = range(1, 1 + 9 * (row + 1))
    windows = list(RowWindows(tokens, length, row))
    assert [token for _, part in windows for token in part] == [t for t in tokens if t % (row + 1)]
    for window, part in windows:
        assert (len(window), window.stop) == (length, part.stop)
        assert all(token % (row + 1) for token in window)
