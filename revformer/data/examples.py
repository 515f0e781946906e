"""Records of any format, one at a time and without a store: for predictions and users' tasks."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from revformer.data import arrays
from revformer.data.files import find_files
from revformer.data.formats.base import Reading, Row, no_field
from revformer.data.id_store import id_files, id_records
from revformer.data.records import Record, read_records
from revformer.errors import DataError


class Example(dict[str, Any]):
    """A record's fields. To ask for one that it lacks raises a `DataError` that says where.

    Attributes:
        place: Its file, and its line or row.
        body: All of a text file, a FASTA sequence or an array's row, which is also `["text"]`.
    """

    body: Any = None

    def __init__(self, record: Record) -> None:
        super().__init__(record.row.values)
        self.place, self.format = record.row.place, record.format

    def __missing__(self, field: str) -> Any:
        if field == "text" and self.body is not None:
            return self.body
        raise DataError(f"{self.place}: {no_field(field, [*self])}")


def read_examples(
    path: str | os.PathLike[str], *fields: str, format: str = "auto", encoding: str | None = None
) -> Iterator[Example]:
    """Read the records of any data that `data.path` takes, one at a time.

    Args:
        path: A file, a folder or a glob.
        *fields: The fields that every record must have. A CSV's header is found by them.
        format: As `data.format`, for files whose names and first bytes do not tell.
        encoding: Of text files; UTF-8 by default.

    Yields:
        A dict of each record's fields. Its `place` names the file and the line.

    Examples:
        >>> _ = Path("pets.jsonl").write_text('{"text": "meow", "label": "cat"}')
        >>> [record["label"] for record in revformer.read_examples("pets.jsonl", "label")]
        ['cat']
    """
    reading = _AnyFields(format, encoding, wanted=fields)
    for record in records_in(find_files(os.fspath(path)), reading):
        example = Example(record)
        if record.format in ("csv", "raw_tsv") and not any(example.values()):
            continue
        if record.row.body is not None:
            example.body = whole(record)
        for field in fields:
            example[field]
        yield example


def records_in(
    files: list[Path], reading: Reading, token_dtype: str | None = None
) -> Iterator[Record]:
    """With all their fields. A record's documents must be read before the next."""
    if not (ids := id_files(files, reading)):
        return read_records(files, reading, wants_all=True)
    if any(arrays.has_rows(file, reading) for file in ids):
        return arrays.array_records(ids, reading)
    return id_records(ids, token_dtype)


def whole(record: Record) -> Any:
    """Its first document, as one string or array."""
    blocks = [*record.documents[0]] or [""]
    return (
        np.concatenate(blocks) if isinstance(blocks[0], np.ndarray) else blocks[0][:0].join(blocks)
    )


@dataclass(frozen=True)
class _AnyFields(Reading):
    wanted: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.wanted

    def text_of(self, row: Row, field: str) -> str:
        return ""
