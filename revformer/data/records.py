"""From files of any formats to the documents and the label of each record."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from revformer.data import text
from revformer.data.cells import numbers_in
from revformer.data.formats import FORMATS, format_of
from revformer.data.formats.base import LeftOut, MissingField, Reading, Row, Source, get, warn_once
from revformer.data.members import open_members
from revformer.data.split_names import UNNAMED, is_test, namer_for, split_in
from revformer.errors import DataError

_OF_RECORDS = "jsonl", "csv", "raw_tsv", "fasta", "conll"  # formats
# Files that describe a data set. Among texts they are texts too.
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|copying|citation|dataset_card|(md5|sha\d+)sums?)([.-][a-z]+)?"
    r"(?<!\.csv)(?<!\.tsv)(?<!\.jsonl)(?<!\.parquet)(\.md|\.txt|\.rst)?"
    r"|(dataset_infos?|dataset_dict|state)\.json|_success"
)


class Record(NamedTuple):
    documents: list[Iterable[Any]]  # one for each field, in blocks of text, bytes or token ids
    label: Any  # of the reading's `label_kind`, or None
    row: Row
    format: str
    split: int = UNNAMED  # as its file, its array or its `split_field` names it


def read_records(
    files: list[Path],
    reading: Reading,
    on_read: Callable[[int], Any] = lambda _: None,
    wants_all: bool = False,
) -> Iterator[Record]:
    """A record's documents must be read before the next. `wants_all` fields, and empty texts."""
    if reading.format == "bytes" and not reading.needs_fields:
        members = (m for file in files for m in open_members(file, on_read, reading.packed))
        if wants_all:
            for member in members:
                yield Record(
                    [member.blocks], None, Row(member.label, {"file": member.label}), "bytes"
                )
        else:  # one stream
            blocks = (block for member in members for block in member.blocks)
            yield Record([blocks], None, Row(str(files[0]), {}), "bytes")
        return
    name_of = namer_for(files, reading.needs_fields or reading.format in _OF_RECORDS)
    for source, name in _data_sources(files, reading, on_read):
        source.wants_all, place = wants_all, source.member.label
        split = name_of(place) if reading.by_names else UNNAMED
        try:
            screen = _Screen(reading)
            for row in FORMATS[name].read(source):
                record = record_of(row, name, reading, split)
                if wants_all or screen.lets_through(record):
                    yield record
                place = row.place
            screen.report()
        except MissingField as error:
            if not (
                is_test(split)
                and place == source.member.label
                and len(files) + (not source.member.path) > 1
            ):
                raise
            warn_once(f"Left out: {error}")
        except MemoryError:
            raise DataError(
                f"{place}: the next record does not fit in memory; split it, or free some. The "
                f"limit is {text.LONGEST_RECORD:,} characters."
            ) from None


class _Screen:
    """Leaves out the records of a file that are no examples."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._reasons = reading, list[str]()
        self._count, self._total, self._largest = 0, np.zeros(1), np.zeros(1)

    def lets_through(self, record: Record) -> bool:
        if not self._reading.needs_fields:
            return record.documents != [[""]]
        if self._reading.label_field and all(x == [""] for x in record.documents):
            self._reasons.append(f"{record.row.place} has a label but no text")
        elif self._is_total(record.label):
            self._reasons.append(f"{record.row.place} holds the total of the rows above it")
        else:
            return True
        return False

    def report(self) -> None:
        if self._reasons:
            more = f", and {len(self._reasons) - 1:,} more records" if self._reasons[1:] else ""
            warn_once(f"Left out: {self._reasons[0]}{more}.")

    def _is_total(self, label: Any) -> bool:
        """As the last row of a spreadsheet may be. It must dwarf the others."""
        if not isinstance(label, np.ndarray) or len(self._total) not in (1, len(label)):
            return False
        is_large = self._count >= 10 and (abs(label) > 3 * self._largest).any()
        if is_large and np.allclose(label, self._total, rtol=1e-3):
            return True
        self._count, self._total = self._count + 1, self._total + label
        self._largest = np.maximum(self._largest, abs(label))
        return False


def is_description(name: str) -> bool:
    return bool(_DESCRIPTION.fullmatch(name.lower()))


def first_row(files: list[Path], reading: Reading, wants_all: bool = False) -> Row | None:
    """None if there is none that `reading` can read."""
    with suppress(DataError):
        for source, name in survey(files, reading):
            if isinstance(name, str) and name != "tokens":
                source.wants_all = wants_all
                for row in FORMATS[name].read(source):
                    return row
    return None


def survey(
    files: list[Path], reading: Reading, on_read: Callable[[int], Any] = lambda _: None
) -> Iterator[tuple[Source, str | LeftOut]]:
    """Each member with its format, or with the reason why it is left out."""

    def sources(on_read: Callable[[int], Any]) -> Iterator[Source]:
        members = (m for file in files for m in open_members(file, on_read, reading.packed))
        return (Source(member, reading) for member in members)

    def found(source: Source) -> str | LeftOut:
        try:
            return format_of(source)
        except LeftOut as reason:
            return reason

    def describes(source: Source) -> bool:
        return is_description(source.member.name)

    @cache
    def has_records() -> bool:
        others = (source for source in sources(lambda _: None) if not describes(source))
        return any(isinstance(name, str) and name != "text" for name in map(found, others))

    for source in sources(on_read):
        if describes(source) and has_records():
            yield source, LeftOut(f"{source.member.label} only describes the data.")
        else:
            yield source, found(source)


def _data_sources(
    files: list[Path], reading: Reading, on_read: Callable[[int], Any]
) -> Iterator[tuple[Source, str]]:
    reasons: list[LeftOut] = []
    first_of: dict[str, str] = {}  # each format
    n_left_out = 0
    for source, name in survey(files, reading, on_read):
        if name == "tokens":
            name = LeftOut(
                f"{source.member.label} seems to hold token ids. They are read only by themselves, "
                "and unpacked; if they are, set data.format=tokens."
            )
        if isinstance(name, str):
            first_of.setdefault(name, source.member.label)
            yield source, name
        else:
            n_left_out += 1
            reasons = sorted([*reasons, name], key=lambda r: "only describes" in str(r))[:10]
    if reasons and not first_of:
        raise reasons[0]
    if "text" in first_of and len(first_of) > 1:
        warn_once(
            f"{first_of['text']} is read as plain text, beside files of records. If it is no data, "
            "name the others by a glob."
        )
    for reason in reasons:
        warn_once(f"Left out: {reason}")
    if n_left_out > len(reasons):
        warn_once(f"Left out: {n_left_out - len(reasons)} more files.")


def record_of(row: Row, name: str, reading: Reading, split: int = UNNAMED) -> Record:
    try:
        documents: list[Any] = [] if row.body is None else [row.body]
        if reading.columns and row.body is None:
            documents, name = [iter([numbers_in(row, reading.columns)])], "rows"
        for field in reading.fields[len(documents) :]:
            value = reading.text_of(row, field)
            if not value.isascii() and re.search("[\ud800-\udfff]", value):
                raise ValueError("the text holds half of a surrogate pair; mend or remove it.")
            documents.append([value])
        label = None if reading.label_field is None else reading.label_of(row)
        split = _named_split(row, reading.split_field) if reading.split_field else split
    except (ValueError, TypeError) as error:
        kind = MissingField if isinstance(error, MissingField) else DataError
        raise kind(f"{row.place}: {error}") from None
    if any(isinstance(d, list) and len(d[0]) > text.LONGEST_RECORD for d in documents):
        raise text.too_long(row.place)
    return Record(documents, label, row, name, split)


def _named_split(row: Row, field: str) -> int:
    if not (split := split_in(value := get(row.values, field, str))):
        raise DataError(f'"{field}" is {value!r:.40}, which is no split; use train, val or test.')
    return split
