"""A BPE that is trained on the corpus. The oracle is the library, reading the saved file."""

import pickle
import random

import numpy as np
import pytest
import tokenizers

from revformer.data.bpe import is_our_bpe
from revformer.data.config import DataConfig
from revformer.data.corpus import open_corpus
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError, DataError
from tests.data.files import as_jsonl
from tests.support import sample_text, write_tokenizer

PARTS = [*" \n\t\r.,'[]^\\-0189aZé\u0301\u00a0\u2014\u3002\u4e2d\U0001f600\0\x85", " the", " " * 70]
PARTS += ["x" * 30, "<|separator|>"]


def save(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def corpus_of(path, data=None, **options):
    path = path if data is None else save(path, data)
    options = {"tokenizer": "bpe", "vocab_size": 400, "dir": str(path.parent / "data")} | options
    return open_corpus(DataConfig(path=str(path), **options), Tokenizer())


def odd_text(seed, size=300):
    return "".join(random.Random(seed).choices(PARTS, k=size))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    data = (sample_text(3000) + odd_text(0, 3000)).encode()
    path = tmp_path_factory.mktemp("bpe") / "a.bin"
    return pickle.loads(pickle.dumps(corpus_of(path, data, format="bytes").tokenizer))


def test_its_ids_are_the_librarys_wherever_the_blocks_end(tokenizer):
    library = tokenizers.Tokenizer.from_str(tokenizer.definition)
    for seed in range(1, 40):
        expected = library.encode(text := odd_text(seed)).ids
        assert tokenizer.encode(text) == expected
        assert tokenizer.decode(expected) == library.decode(expected) == text
        blocks = [text.encode()[start:][:seed] for start in range(0, len(text.encode()), seed)]
        ids, widths = map(np.concatenate, zip(*tokenizer.encode_blocks(blocks), strict=True))
        assert (ids.tolist(), widths.sum()) == (expected, len(text.encode()))
    assert len(expected) < len(text) / 2


def test_any_bytes_come_back_from_the_store(tmp_path):
    data = random.Random(0).randbytes(3000) + b"\xff\xfe caf\xe9" * 200 + "é".encode()[:1]
    corpus = corpus_of(tmp_path / "a.bin", data, format="bytes")
    assert corpus.tokenizer.to_bytes(corpus.store.tokens[1:].tolist()) == data
    assert corpus.tokenizer.to_bytes(corpus.tokenizer.encode(data)) == data
    assert len(corpus.store) < corpus.store.n_bytes == len(data)


@pytest.mark.parametrize("held_out", ["the end", "records", "val_path"])
def test_it_learns_nothing_of_held_out_text_and_splits_as_bytes_do(held_out, tmp_path):
    path, options = tmp_path / "a.txt", {}
    if held_out == "records":
        texts = [{"text": sample_text(100, n)} for n in range(90)]
        path = save(tmp_path / "a.jsonl", as_jsonl(texts + [{"text": " QQ" * 30}] * 9))
        options["split_seed"] = None
    else:
        save(path, sample_text(9000) + " QQ" * 330 * (held_out == "the end"))
    if held_out == "val_path":
        options["val_path"] = str(save(tmp_path / "b.txt", " QQ" * 300))
    corpus, plain = (
        corpus_of(path, **options),
        corpus_of(path, tokenizer=None, vocab_size=None, **options),
    )
    assert len(corpus.tokenizer.encode(" stream")) == 1
    assert len(corpus.tokenizer.encode(" QQ")) == 3
    for name, split in corpus.splits.items():
        n_bytes = split.store.bytes_between(split.tokens.start, split.tokens.stop)
        assert n_bytes == pytest.approx(len(plain.splits[name].tokens), abs=8)


def test_it_is_trained_once_and_comes_out_the_same_anywhere(tmp_path, monkeypatch):
    text = sample_text(3000) + odd_text(0, 3000)
    first = corpus_of(path := tmp_path / "a.bin", text.encode(), format="bytes", vocab_size=300)
    other = corpus_of(path, format="bytes", vocab_size=300, dir=str(tmp_path / "other"))
    (next(tmp_path.glob("other/.prepared/*/tokenizer.json"))).write_text("{}")
    mended = corpus_of(path, format="bytes", vocab_size=300, dir=str(tmp_path / "other"))
    monkeypatch.delattr(tokenizers, "trainers")
    again = corpus_of(path, format="bytes", vocab_size=300)
    assert first.tokenizer.base_size == 300
    assert (
        len({(c.tokenizer.definition, c.fingerprint) for c in (first, other, mended, again)}) == 1
    )


def test_only_its_own_unchanged_file_is_taken_for_it(tokenizer, tmp_path):
    library = tokenizers.Tokenizer.from_str(tokenizer.definition)
    assert is_our_bpe(library.to_str(pretty=True))
    library.normalizer = tokenizers.normalizers.Lowercase()
    assert not is_our_bpe(library.to_str())
    assert not is_our_bpe(tokenizers.Tokenizer.from_file(write_tokenizer(tmp_path)).to_str())


def test_what_has_no_text_to_train_on_is_refused(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(999))
    with pytest.raises(DataError, match="holds token ids already"):
        corpus_of(tmp_path / "ids.npy")
    with pytest.raises(ConfigError, match=r"no effect without data\.tokenizer=bpe"):
        DataConfig(vocab_size=300)
