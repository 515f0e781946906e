"""Files as people save them, and what the token store makes of them."""

import bz2
import gzip
import json
import lzma
import os
import random
import tracemalloc
import zipfile

import pytest

from revformer.data.config import DataConfig
from revformer.data.corpus import open_corpus
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError
from revformer.runs.backbones.tokenizers import named_tokenizer
from tests.data.files import as_jsonl, corpus_at, save
from tests.support import sample_text, write_tokenizer

TEXT = "A naïve café, “quoted”: 5 €.\nThe second line is plain.\n\nAnd there is a last one.\n"
END = "\x00"  # stands for the separator


@pytest.fixture
def read(tmp_path):
    def read(name, data=None, **options):
        if data is not None:
            (tmp_path / name).write_bytes(data)
        store = corpus_at(tmp_path / name, **options).store
        return bytes(store.read(1, len(store.tokens), ord(END)).tolist())

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_in_any_usual_encoding_and_line_ending_gives_the_same_tokens(encoding, newline, read):
    assert read("a.txt", TEXT.replace("\n", newline).encode(encoding)) == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("ending", ["\r\n", "é"])
def test_nothing_breaks_at_the_border_of_a_block(ending, encoding, read):
    text = "x" * (2**20 - 1) + ending + TEXT
    assert (
        read("a.txt", text.encode(encoding), encoding=encoding)
        == text.replace("\r\n", "\n").encode()
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café", "cp1252"),
        ("It costs 5 €.", "cp1252"),
        ("Żółw idzie przez łąkę.", "cp1250"),
        ("Güneş doğuyor.", "cp1254"),
        ("Привет, мир! Это тест.", "cp1251"),
        ("日本語のテキストです。", "shift_jis"),
        ("日本語のテキストです。", "iso2022_jp"),
        ("Plain words.", "utf-16-be"),
    ],
)
def test_an_encoding_that_a_file_does_not_declare_is_asked_for_and_never_guessed(
    text, encoding, read
):
    with pytest.raises(DataError, match=r"a\.txt(:2: | is not text).*data\.encoding"):
        read("a.txt", f"title\n{text}".encode(encoding))
    assert read("a.txt", encoding=encoding) == f"title\n{text}".encode()


def test_a_byte_order_mark_overrules_the_encoding_that_is_given_for_other_files(read):
    assert read("a.txt", TEXT.encode("utf-16"), encoding="cp1252") == TEXT.encode()


def test_a_bad_byte_in_utf8_is_reported_with_its_line(read):
    with pytest.raises(DataError, match=r"a\.txt:5: byte 0xff"):
        read("a.txt", TEXT.encode() + b"\xff")


@pytest.mark.parametrize("name", ["a.txt.gz", "no-suffix"])
@pytest.mark.parametrize("compression", [gzip, bz2, lzma])
def test_compression_is_known_by_its_contents(compression, name, read):
    assert read(name, compression.compress(TEXT.encode())) == TEXT.encode()
    with pytest.raises(DataError, match="cannot be read"):
        read(name, compression.compress(TEXT.encode())[:-12])


def test_a_folder_a_glob_and_a_zip_give_documents_in_order_without_clutter(read, tmp_path, caplog):
    files = {"b/2.txt": b"two", "a.txt": b"one", "c.jsonl.gz": gzip.compress(b'{"text": "three"}')}
    files |= {
        ".DS_Store": b"x",
        "__MACOSX/._a.txt": b"x",
        "empty.txt": b"",
        "p.png": bytes(range(99)),
    }
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name, data in files.items():
            (tmp_path / "my [docs]" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "my [docs]" / name).write_bytes(data)
            archive.writestr(name, data)
    (tmp_path / "my [docs]" / "loop").symlink_to(tmp_path / "my [docs]")
    assert read("my [docs]") == read("all.zip") == f"one{END}two{END}three{END}".encode()
    assert "p.png is not text" in caplog.text
    (tmp_path / "my [docs]" / "loop").unlink()
    assert read("my*/**/*.txt") == f"one{END}two{END}".encode()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_give_the_text_of_each_line(name, encoding, read):
    texts = ["one\ntwo", "", "line\u2028separator é 😀", "<eos>"]
    lines = [json.dumps({"id": 1, "body": text}, ensure_ascii=False) for text in texts]
    data = "\r\n\r\n".join(lines).encode(encoding)
    assert read(name, data, text_field="body") == "".join(t + END for t in texts if t).encode()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"body": "x"}', r'there is no field "text", only \["body"\]'),
        ('{"text": null}', '"text" is null'),
        ("[1]", "found an array"),
        ('{"text": "\\ud83d"}', "the text holds half of a surrogate pair"),
    ],
)
def test_a_bad_line_is_reported_with_its_file_and_number(line, message, read, tmp_path):
    with pytest.raises(DataError, match=rf"a\.jsonl:3: {message}"):
        read("a.jsonl", f'{{"text": "fine"}}\n\n{line}\n'.encode())
    assert not list(tmp_path.rglob("*.bin"))
    assert read("a.jsonl", b'{"text": "a"}\n{"text": "b"}') == f"a{END}b{END}".encode()
    assert list(tmp_path.rglob("*.bin"))


def test_benchmarks_and_raw_bytes_stay_byte_for_byte(read):
    data = b"\xef\xbb\xbfline\r\n" + bytes(range(256))
    assert read("enwik8.gz", gzip.compress(data)) == read("x.txt", data, format="bytes") == data
    with pytest.raises(DataError, match=r"data\.format=bytes"):
        read("x.txt", bytes(range(256)))


def test_a_stand_in_for_a_benchmark_is_raw_unless_its_name_says_text(tmp_path):
    def size(name):
        (tmp_path / name).write_bytes(b"line\r\n" * 100)
        config = DataConfig("enwik8", str(tmp_path / name), dir=str(tmp_path))
        return open_corpus(config, Tokenizer()).store.n_bytes

    assert (size("sample"), size("mine.txt")) == (600, 500)


def test_missing_and_empty_data_are_named(read, tmp_path):
    (tmp_path / "folder").mkdir()
    for name, data, message in [
        ("x", None, "matches no file"),
        ("folder", None, "empty folder"),
        ("e", b"", "is empty"),
    ]:
        with pytest.raises(DataError, match=f"{name} .*{message}"):
            read(name, data)


def test_a_store_is_prepared_once_and_again_when_its_source_changes_or_it_is_damaged(
    read, tmp_path
):
    read("a.txt", b"first")
    (tokens,) = tmp_path.glob(".work/.prepared/*/tokens.bin")
    os.utime(tokens, ns=(0, 0))  # a rewrite within one tick of the clock would not show
    assert read("a.txt") == b"first"
    assert tokens.stat().st_mtime_ns == 0
    tokens.write_bytes(b"\nfi")
    assert read("a.txt") == b"first"
    assert read("a.txt", b"second") == b"second"


@pytest.mark.parametrize("has_tokenizer", [False, True])
@pytest.mark.parametrize("labelled", [False, True])
def test_any_changed_byte_of_a_store_is_noticed_and_mended(labelled, has_tokenizer, tmp_path):
    records = [{"text": sample_text(30, n), "label": "ab"[n % 2]} for n in range(9)]
    path = save(tmp_path, {"a": as_jsonl(records) if labelled else sample_text(99).encode()})
    tokenizer = named_tokenizer(write_tokenizer(tmp_path) if has_tokenizer else None)
    folder, rng = corpus_at(path, labelled, tokenizer).store.folder, random.Random(0)
    whole = {file: file.read_bytes() for file in folder.iterdir()}
    for file, data in whole.items():
        for place in {0, len(data) - 1, *rng.choices(range(len(data)), k=4)} if data else ():
            file.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
            corpus_at(path, labelled, tokenizer)
            assert {file: file.read_bytes() for file in folder.iterdir()} == whole


@pytest.mark.slow
@pytest.mark.parametrize("name", ["big.txt.gz", "big.jsonl.gz"])
def test_preparation_takes_bounded_memory(name, tmp_path):
    line = (
        json.dumps({"text": "word " * 2000} if "json" in name else "word " * 2000).encode() + b"\n"
    )
    (tmp_path / name).write_bytes(gzip.compress(line * 100, 1) * 64)
    tracemalloc.start()
    corpus = open_corpus(DataConfig(path=str(tmp_path / name), dir=str(tmp_path)), Tokenizer())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert corpus.store.n_bytes > 64e6 > 4 * peak
