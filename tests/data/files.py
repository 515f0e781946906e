"""Write the same records in each format."""

import csv
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from revformer.data.config import DataConfig
from revformer.data.corpus import open_corpus
from revformer.data.formats.base import Reading
from revformer.data.tokenizer import Tokenizer


def as_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def as_csv(records, encoding="utf-8", above="", **dialect):
    writer = csv.DictWriter(text := io.StringIO(newline=""), list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return (above + text.getvalue()).encode(encoding)


def _table(records):
    return pa.Table.from_pylist(records) if isinstance(records, list) else records


def as_parquet(records, row_group_size=7):
    pq.write_table(_table(records), file := io.BytesIO(), row_group_size=row_group_size)
    return file.getvalue()


def as_arrow(records, new=pa.ipc.new_stream):
    table = _table(records)
    with new(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 7)
    return file.getvalue()


def as_fasta(records, width=60):
    def lines(record):
        yield f">{record['id']} label={record['label']}\n"
        yield from (
            record["text"][i : i + width] + "\n" for i in range(0, len(record["text"]), width)
        )

    return "".join(line for record in records for line in lines(record)).encode()


def as_tar(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def save(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / name if len(files) == 1 else folder


def corpus_at(path, labelled=False, tokenizer=None, **options):
    """In the order of the files, unless the options say otherwise."""
    options = {"split_seed": None} | options
    config = DataConfig(path=str(path), dir=str(path.parent / ".work"), **options)
    reading = Reading(fields=(config.text_field,), label_field="label" if labelled else None)
    return open_corpus(config, tokenizer or Tokenizer(), reading)


def texts_in(split):
    return [bytes(split.document(n).tolist()).decode() for n in range(len(split.records))]


def labels_in(split):
    return [split.store.label_names[split.store.labels[n]] for n in split.records]
