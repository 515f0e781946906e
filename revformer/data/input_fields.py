"""Find the fields that hold a labelled record's input, where nobody has named them."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from revformer.data.cells import numbers_in
from revformer.data.formats.base import Reading, Row
from revformer.data.records import first_row
from revformer.errors import DataError

_PAIRS = [
    ["text", "text_pair"],
    *([f"{name}1", f"{name}2"] for name in ("sentence", "text", "question")),
    ["text_a", "text_b"],
    ["premise", "hypothesis"],
]
_NUMBERING = re.compile(r"(?i)id|idx|index|unnamed: 0|_1|__index_level_0__")


def fields_of(files: list[Path], reading: Reading) -> dict[str, object]:
    """Of the first record, which has the labels that `reading` names."""
    row = first_row(files, replace(reading, fields=()), wants_all=True)
    return {} if row is None or row.body is not None else row.values


def pair_among(fields: dict[str, object]) -> list[str] | None:
    is_single = "text" in fields and "text_pair" not in fields
    return None if is_single else next((x for x in _PAIRS if {*x} <= fields.keys()), None)


def columns_among(fields: dict[str, object], reading: Reading) -> list[str]:
    """All but the labels and any numbering of the rows, if each holds numbers."""
    taken = {name.casefold() for name in (*reading.names, reading.split_field or "")}
    names = [x for x in fields if x.casefold() not in taken and not _NUMBERING.fullmatch(x)]
    with suppress(DataError):
        numbers_in(Row("", fields), names)
        return [] if "text" in map(str.casefold, fields) else names
    return []
