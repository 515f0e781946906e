"""Files as people save them, and what the token store makes of them."""

import bz2
import gzip
import json
import lzma
import tracemalloc
import zipfile

import pytest

from revformer.data.config import DataConfig
from revformer.data.corpus import open_corpus
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError

TEXT = "A naïve café, “quoted”: 5 €.\nThe second line is plain.\n\nAnd there is a last one.\n"
END = "\x00"  # stands for the separator


@pytest.fixture
def read(tmp_path):
    def read(name, data=None, **options):
        if data is not None:
            (tmp_path / name).write_bytes(data)
        config = DataConfig(path=str(tmp_path / name), dir=str(tmp_path / ".work"), **options)
        store = open_corpus(config, Tokenizer()).store
        return bytes(store.read(1, len(store.tokens), ord(END)).tolist())

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_text_in_any_usual_encoding_and_line_ending_gives_the_same_tokens(encoding, newline, read):
    assert read("a.txt", TEXT.replace("\n", newline).encode(encoding)) == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("ending", ["\r\n", "é"])
def test_nothing_breaks_at_the_border_of_a_block(ending, encoding, read):
    text = "x" * (2**20 - 1) + ending + TEXT
    assert read("a.txt", text.encode(encoding)) == text.replace("\r\n", "\n").encode()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет, мир! Это тест.", "cp1251"), ("日本語のテキストです。", "shift_jis")],
)
def test_other_legacy_encodings_are_asked_for_and_not_guessed(text, encoding, read):
    with pytest.raises(DataError, match=r"a\.txt:2: .*data\.encoding"):
        read("a.txt", f"title\n{text}".encode(encoding))
    assert read("a.txt", encoding=encoding) == f"title\n{text}".encode()


@pytest.mark.parametrize(
    "text",
    [
        "café",
        "It costs 5 €.",
        "Größe: 5 m²",
        "Où est-ce qu'il a été ? À côté.",
        "¿Qué año?",
        "“Yes” \u2013 it\u2019s ½",
    ],
)
def test_short_western_text_is_read_unasked(text, read):
    assert read("a.txt", f"{text}\n".encode("cp1252")) == f"{text}\n".encode()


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
    assert not list(tmp_path.glob(".work/**/*.bin"))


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
    prepared = tokens.stat().st_mtime_ns
    assert read("a.txt") == b"first"
    assert tokens.stat().st_mtime_ns == prepared
    tokens.write_bytes(b"\nfi")
    assert read("a.txt") == b"first"
    assert read("a.txt", b"second") == b"second"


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
