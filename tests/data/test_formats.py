"""Each format gives the records that were written into it, or an error that names the place."""

import csv
import gzip
import io
import json
import random
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from backports import zstd

from revformer.data import members, text
from revformer.data.formats.base import Reading
from revformer.data.records import read_records
from revformer.errors import DataError
from tests.data.files import (
    as_arrow,
    as_csv,
    as_fasta,
    as_jsonl,
    as_parquet,
    as_tar,
    corpus_at,
    labels_in,
    save,
    texts_in,
)


def records(make_text):
    return [{"id": f"r{n}", "text": make_text(n), "label": "ab"[n % 2]} for n in range(30)]


PROSE = records(lambda n: f'Un café n° {n}, "très" bon; et\tpuis\nune ligne | de plus')
GENES = records(lambda n: "".join(random.Random(n).choices("ACGTacgtN", k=70 + 9 * n)))
JPEG = b"\xff\xd8\xff\xe0" + random.Random(0).randbytes(20_000)


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def assert_holds(path, expected, **options):
    for labelled in False, True:
        split = corpus_at(path, labelled, **options).splits["all"]
        assert texts_in(split) == [record["text"] for record in expected]
    assert labels_in(split) == [record["label"] for record in expected]


TABLES = {
    "a.csv": as_csv,
    "A.CSV": lambda r: as_csv(r, "utf-8-sig", delimiter=";", quoting=csv.QUOTE_ALL),
    "excel.csv": lambda r: as_csv(r, "utf-8-sig", "sep=;\r\n", delimiter=";"),
    "spaced.csv": lambda r: as_csv(r).replace(b',"Un', b', "Un'),
    "typed.csv": lambda r: as_csv(r).replace(b',"Un', b', "Un').replace(b"id,text,", b"id, text, "),
    "array.json": lambda r: json.dumps(r, indent=2).encode(),
    "array": lambda r: json.dumps(r, ensure_ascii=False).encode("utf-16"),
    "titled.csv": lambda r: (
        as_csv(r, above="Text\r\nExported today,,\r\n,,\r\n\r\n") + b",,\r\n\x1a"
    ),
    "upper.csv": lambda r: as_csv(r).replace(b"text,label", b" TEXT ,Label", 1),
    "mac.csv": lambda r: as_csv(r, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "joined.csv": lambda r: as_csv(r[:9], "utf-8-sig") + as_csv(r[9:], "utf-8-sig"),
    "a.tsv": lambda r: as_csv(r, delimiter="\t"),
    "unicode.txt": lambda r: as_csv(r, "utf-16", delimiter="\t"),
    "a.parquet": as_parquet,
    "part-0": as_parquet,
    "a.arrow": as_arrow,
    "a.feather": lambda r: as_arrow(r, pa.ipc.new_file),
    "a.jsonl.zst": lambda r: zstd.compress(as_jsonl(r[:9])) + zstd.compress(as_jsonl(r[9:])),
    "a.zip": lambda r: zipped({"a.parquet": as_parquet(r), "README.md": b"About"}),
    "a.tgz": lambda r: gzip.compress(
        as_tar(
            {
                "README": b"About",
                "./b.csv.gz": gzip.compress(as_csv(r[:9])),
                "a.arrow": as_arrow(r[9:]),
            }
        )
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_the_same_records_give_the_same_tokens_in_each_format(name, tmp_path):
    assert_holds(path := save(tmp_path, {name: TABLES[name](PROSE)}), PROSE)
    expected = corpus_at(save(tmp_path, {"plain.jsonl": as_jsonl(PROSE)}), True)
    assert corpus_at(path, True).fingerprint == expected.fingerprint


@pytest.mark.parametrize("block", [1 << 20, 131, 97])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.fa", as_fasta(GENES)),
        ("genome", as_fasta(GENES, 10**6).rstrip()),
        ("a.FNA", b";a comment\r\n" + as_fasta(GENES).replace(b"\n", b" \r\n\r\n")),
    ],
    ids=["wrapped", "unwrapped", "windows"],
)
def test_fasta_gives_sequences_without_headers_or_line_breaks(
    name, data, block, tmp_path, monkeypatch
):
    monkeypatch.setattr(members, "BLOCK", block)
    assert_holds(save(tmp_path, {name: data}), GENES)


@pytest.mark.parametrize(
    ("data", "texts"),
    [
        ('text\na; b\nc, d\na 5" disk\n', ["a; b", "c, d", 'a 5" disk']),
        ('id,text\n1,  indented\n2," quoted "\n3, "a, b"\n', ["  indented", " quoted ", "a, b"]),
        ("id, text\n1, typed\n", ["typed"]),
        ('id\ttext\n1\ta 5" disk\n2\t"a ""b"""\n', ['a 5" disk', 'a "b"']),
    ],
)
def test_cells_are_those_that_a_spreadsheet_shows(data, texts, tmp_path):
    path = save(tmp_path, {"a.csv": data.encode()})
    assert [record.documents for record in read_records([path], Reading())] == [
        [[t]] for t in texts
    ]


@pytest.mark.parametrize("block", [1 << 20, 61, 7])
def test_an_array_of_records_is_read_across_the_borders_of_blocks(block, tmp_path, monkeypatch):
    monkeypatch.setattr(members, "BLOCK", block)
    rows = [record | {"n": -1.5e10, "ok": True, "emoji": "😀"} for record in PROSE]
    path = save(tmp_path, {"a.json": json.dumps(rows).encode() + b"\n"})
    assert [record.row.values for record in read_records([path], Reading())] == rows


@pytest.mark.parametrize("write", [as_parquet, as_arrow])
def test_nested_nanoseconds_and_absent_keys_do_no_harm(write, tmp_path):
    times = pa.array([[{"at": 1}]] * 2, pa.list_(pa.struct([("at", pa.timestamp("ns"))])))
    table = pa.table({"text": ["a", "b"], "log": times, "about": [{"x": 1}, {"y": 2}]})
    records = read_records(
        [save(tmp_path, {"a.parquet" if write is as_parquet else "a.arrow": write(table)})],
        Reading(),
        wants_all=True,
    )
    log = [{"at": "1970-01-01 00:00:00.000000001"}]
    assert [record.row.values for record in records] == [
        {"text": "a", "log": log, "about": {"x": 1}},
        {"text": "b", "log": log, "about": {"y": 2}},
    ]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("quote.md", b"> A quotation\nand an answer to it\n"),
        ("train.fa", "سلام دنیا\n".encode()),
        ("prose.txt", b"Well, text, he said\nand that was all\n"),
        ("notes.bin", b"only words\n"),
        ("README.md", b"Alone, this is the corpus.\n"),
        ("config", b'{\n  "text": "x"\n}\n'),
    ],
)
def test_text_that_only_resembles_a_format_stays_text(name, data, tmp_path):
    assert corpus_at(save(tmp_path, {name: data})).store.tokens[1:].tobytes() == data


@pytest.mark.parametrize(
    "data", [as_csv(PROSE, lineterminator="\n"), as_fasta(GENES)], ids=["csv", "fasta"]
)
def test_format_text_reads_any_of_them_as_it_stands(data, tmp_path):
    assert corpus_at(save(tmp_path, {"a": data}), format="text").store.tokens[1:].tobytes() == data


def test_what_describes_a_data_set_is_left_out_beside_it(tmp_path, caplog):
    files = {"README.md": b"About", "LICENSE-MIT": b"x", "md5sums.txt": b"x"}
    files |= {"dataset_info.json": b"{\n}", "state.json": b"{\n}"}
    assert_holds(save(tmp_path / "set", files | {"data-0.arrow": as_arrow(PROSE)}), PROSE)
    assert "README.md only describes" in caplog.text


@pytest.mark.parametrize("encoding", ["koi8_r", "utf-16-le", "utf-16"])
def test_a_named_encoding_does_not_make_text_of_binary_files(encoding, tmp_path):
    files = {"0.jpg": JPEG, "a.txt": "река".encode(encoding), "b.txt": "и камень".encode(encoding)}
    corpus = corpus_at(save(tmp_path / "set", files), encoding=encoding)
    assert texts_in(corpus.splits["all"]) == ["река", "и камень"]


LONG = {"text": "x" * 2**21}
BAD = {
    "ragged.csv": (b"id,text\n1,a\n\n2,b,c\n", ":4: this row has 3 cells, and the header names 2"),
    "short.csv": (b'text,id\n"a\nb",1\nc\n', ":4: this row has 1 cells"),
    "quote.csv": (b'id,text\n1,a\n2,"b\n3,c\n', ":3: the quotes of this row do not match"),
    "stray.tsv": (b'text\tid\n"Yes" she said\t1\n', ":2: .*data.format=raw_tsv"),
    "cut.json": (b'[{"text": "a"}, {"text": "b', ", record 2: not valid JSON"),
    "open.json": (b'[{"text": "a"} {"text": "b"}]', ", record 1: not valid JSON"),
    "unnamed.csv": (b"text,label,\nhello, world,pos\n", ":2: this row has 3 cells"),
    "value.csv": (b"id,type,body\n1,image,a\n2,text,b\n3,text,c\n", ': .*no column "text"'),
    "merged.tsv": (b'text\tid\n"open\t1\nplain\t2\n5 ft 11"\t3\n', ":2: .*data.format=raw_tsv"),
    "long.fq": (b"@r1\n" + b"ACGT" * 9999 + b"\n+\n", " is FASTQ"),
    "twice.csv": (b"text,text\na,b\n", ':1: two columns are called "text"'),
    "column.csv": (b"Title\nid;body\n1;a\n", r': .*no column "text", only \["id", "body"\]'),
    "column.parquet": (as_parquet([{"body": "a"}]), r': .*no column "text", only \["body"\]'),
    "null.parquet": (as_parquet([{"text": "a"}, {"text": None}]), ', row 2: "text" is null'),
    "cut.parquet": (as_parquet(PROSE)[:-99], " cannot be read"),
    "cut.arrow": (as_arrow(PROSE)[:-99], " cannot be read"),
    "cut.zst": (zstd.compress(as_jsonl(PROSE))[:-9], " cannot be read"),
    "cut.tar": (as_tar({"a.txt": b"one", "b.txt": b"two"})[:1024], " cannot be read"),
    "headless.fasta": (b"\nACGT\n>a\nACGT\n", ":1: FASTA begins with a header"),
    "malformed": (b'{"text": "a" "b"}\n{"text": "c"}\n', ":1: not valid JSON"),
    "mistyped": (as_jsonl([{"body": "a"}]), ':1: there is no field "text"'),
    "long.jsonl": (as_jsonl([{"text": "a"}, {"text": "x" * 2**23}]), ":2: .* limit of 4,194,304"),
    "long.csv": (b'text,id\na,1\n"' + b"line\n" * 2**21, ":3: .* limit of 4,194,304"),
    "long.parquet": (as_parquet([{"text": "a"}, {"text": "x" * 2**23}]), ", row 2: .* limit"),
    "pointer.jsonl": (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
        " .*git lfs pull",
    ),
    "a.docx": (
        zipped({"[Content_Types].xml": b"<Types/>", "word/a.xml": b"<a/>"}),
        " is a document",
    ),
    "a.pdf": (b"%PDF-1.4\n1 0 obj\n", " is a PDF"),
    "a.fastq": (b"@r1\nACGT\n+\nIIII\n", " is FASTQ"),
    "hole.txt": (b"some words\n" * 2000 + bytes(5000), ":2001: .*run of NUL bytes"),
    "ids.npy.gz": (gzip.compress(b"\x93NUMPY" + bytes(99)), " seems to hold token ids"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_name_and_the_place(name, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LONGEST_RECORD", 2**22)
    before = csv.field_size_limit()
    with pytest.raises(DataError, match=name + BAD[name][1]) as caught:
        corpus_at(save(tmp_path, {name: BAD[name][0]}))
    assert len(str(caught.value)) < 500
    assert not list(tmp_path.glob(".work/**/*.bin"))
    del caught
    assert csv.field_size_limit() == before


def test_raw_tsv_takes_quotes_for_text(tmp_path):
    path = save(tmp_path, {"a.tsv": b'text\tid\n"open\t1\n5 ft 11"\t3\n'})
    assert texts_in(corpus_at(path, format="raw_tsv").splits["all"]) == ['"open', '5 ft 11"']


def test_the_pairs_in_a_fasta_header_are_fields(tmp_path):
    headers = ["label=a b c", "label=a;len=4", 'label="a b" c', "[label=a b] [c=d]", "OS=a b OX=9"]
    path = save(tmp_path, {"a.txt": "".join(f">p {h}\nGIL.F\n" for h in headers).encode()})
    rows = [record.row.values for record in read_records([path], Reading())]
    assert [row.get("label") or row["OS"] for row in rows] == ["a", "a", "a b", "a b", "a b"]


def test_json_lines_are_known_however_long_their_first_record_is(tmp_path):
    corpus = corpus_at(save(tmp_path, {"shard": as_jsonl([LONG, LONG])}))
    assert texts_in(corpus.splits["all"]) == [LONG["text"]] * 2


def test_packing_has_a_limit(tmp_path):
    data = b"text"
    for _ in range(members.DEEPEST + 1):
        data = gzip.compress(data)
    with pytest.raises(DataError, match="packed more than 8 times"):
        corpus_at(save(tmp_path, {"a.gz": data}))


@pytest.mark.parametrize(
    "pack",
    [
        gzip.compress,
        zstd.compress,
        lambda data: gzip.compress(as_tar({"a.jpg": JPEG[:2000] + data})),
        lambda data: as_parquet([{"text": data[:20_000].decode()}] * 900, row_group_size=900),
    ],
    ids=["gzip", "zstd", "a member that is left out", "parquet"],
)
def test_a_file_that_unpacks_beyond_the_limit_is_refused(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(members, "ALWAYS_UNPACKED", 1 << 21)
    with pytest.raises(DataError, match="limit of 500 times its size"):
        corpus_at(save(tmp_path, {"a": pack(b"a" * 2**24)}))
    ordinary = random.Random(0).randbytes(1 << 21).hex().encode()
    assert corpus_at(save(tmp_path, {"b": gzip.compress(ordinary, 1)})).store.n_bytes == 1 << 22


def test_a_missing_library_is_named_with_its_command(tmp_path, monkeypatch):
    path = save(tmp_path, {"a.parquet": as_parquet(PROSE)})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match=r"a\.parquet needs pyarrow.*revformer\[arrow\]"):
        corpus_at(path)


def test_labels_lose_the_space_around_them_and_may_not_be_empty(tmp_path):
    rows = [{"text": "a", "label": label} for label in ("pos", "pos ", 1, "1.0", " ")]
    split = corpus_at(save(tmp_path, {"a.jsonl": as_jsonl(rows[:4])}), True).splits["all"]
    assert labels_in(split) == ["pos", "pos", "1", "1"]
    with pytest.raises(DataError, match=r'b\.jsonl:5: "label" is empty'):
        corpus_at(save(tmp_path, {"b.jsonl": as_jsonl(rows)}), True)


def test_a_seed_shuffles_whole_records_between_the_splits(tmp_path):
    path = save(tmp_path, {"a.jsonl": as_jsonl(PROSE)})

    def order(seed):
        splits = corpus_at(path, True, split_seed=seed).splits
        parts = [splits[name] for name in ("train", "val", "test")]
        return [pair for s in parts for pair in zip(texts_in(s), labels_in(s), strict=True)]

    assert order("auto") == order(0) != order(1) != order(None)
    assert sorted(order(1)) == sorted((record["text"], record["label"]) for record in PROSE)


def test_text_files_stay_in_their_order_unless_a_seed_is_given(tmp_path):
    path = save(tmp_path / "book", {f"{n}.txt": str(n).encode() for n in range(9)})
    usual, seeded = (texts_in(corpus_at(path, split_seed=s).splits["all"]) for s in ("auto", 0))
    assert usual == sorted(seeded) != seeded


IDS = np.random.default_rng(0).integers(256, size=3000)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"a.npy": npy(IDS)}, {}),
        ({"a.npy": npy(IDS.astype(">u2").reshape(30, 100))}, {"format": "tokens"}),
        ({"a.npy": npy(IDS[None])}, {}),
        ({"train.bin": IDS.astype("<u2").tobytes()}, {}),
        ({"a.bin": IDS.astype("<u4").tobytes()}, {"token_dtype": "uint32"}),
        ({"ids": IDS.astype("<u2").tobytes()}, {"format": "tokens"}),
        (
            {
                "a.bin": np.array([20240520, 1, 3000] + [0] * 253, "<i4").tobytes()
                + IDS.astype("<u2").tobytes()
            },
            {},
        ),
        (
            {
                "README.md": b"About",
                "0.npy": npy(IDS[:700]),
                "1.npy": npy(IDS[:0]),
                "2.npy": npy(IDS[700:]),
            },
            {},
        ),
        ({"input.txt": b"words", "0.npy": npy(IDS)}, {"format": "tokens"}),
    ],
    ids=range(9),
)
def test_token_ids_are_mapped_where_they_lie(files, options, tmp_path):
    store = corpus_at(save(tmp_path / "set", files), **options).store
    whole = [99, *IDS]
    for start, stop in (0, 3001), (0, 1), (1, 2), (690, 710), (701, 702), (2999, 3001):
        assert store.read(start, stop, 99).tolist() == whole[start:stop]
    assert sum(file.stat().st_size for file in tmp_path.glob("**/.work/*/*/*")) in range(1, 200)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.npy": npy(np.append(IDS, 256))}, r"a\.npy, index 3,000: the id 256 is outside"),
        ({"a.npy": npy(np.append(IDS, -1))}, r"a\.npy, index 3,000: the id -1 is outside"),
        ({"a.npy": npy(IDS / 2)}, r"a\.npy holds float64"),
        ({"a.npy": npy(IDS)[:-9]}, r"a\.npy cannot be read"),
        ({"a.npy": npy(np.array([{}]))}, r"a\.npy cannot be read"),
        ({"a.bin": IDS.astype("<u2").tobytes()[:-1]}, r"a\.bin has 5,999 bytes"),
        ({"a.bin": IDS.astype("<u4").tobytes()}, "data.token_dtype=uint32"),
        ({"a.bin": (IDS % 65).astype("<i8").tobytes()}, "data.token_dtype=uint32 or int64"),
        ({"a.txt": b"words " * 9999, "a.npy": npy(IDS)}, "choose between them"),
        ({"a.npy": npy(IDS.reshape(30, 100)), "b.npy": npy(IDS.reshape(60, 50))}, "rows of 50"),
    ],
    ids=range(10),
)
def test_bad_token_ids_are_refused(files, message, tmp_path):
    with pytest.raises(DataError, match=message):
        corpus_at(save(tmp_path / "set", files))


def test_a_stray_binary_among_texts_is_left_out(tmp_path, caplog):
    files = {"a.txt": b"one " * 999, "b.txt": b"two", "c.bin": bytes(range(99))}
    assert texts_in(corpus_at(save(tmp_path / "set", files)).splits["all"])[1:] == ["two"]
    assert "c.bin seems to hold token ids" in caplog.text
