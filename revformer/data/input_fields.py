"""Find the fields that hold a labelled record's input, where nobody has named them."""

import re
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
_NUMBERING = re.compile(
    r"(?i:(.*[_ .-])?id|idx|index|unnamed: 0|_1|__index_level_0__)|.*[a-z]I[dD]"
)
_MOST_TRIED = 100  # files


def first_labelled(files: list[Path], reading: Reading) -> Row | None:
    """The first record with the labels that `reading` names, if its input is in its fields."""
    labels = replace(reading, fields=(), split_field=None)
    rows = (first_row([file], labels, wants_all=True) for file in files[:_MOST_TRIED])
    row = next((row for row in rows if row is not None), None)
    return row if row is not None and row.body is None else None


def pair_among(fields: dict[str, object]) -> list[str] | None:
    is_single = "text" in fields and "text_pair" not in fields
    return None if is_single else next((x for x in _PAIRS if {*x} <= fields.keys()), None)


def columns_among(row: Row, reading: Reading) -> list[str]:
    """All but the labels and any numbering of the rows, if this is a table of numbers."""
    if "text" in map(str.casefold, row.values):
        return []
    taken = {name.casefold() for name in (*reading.names, reading.split_field or "")}
    names = [x for x in row.values if x.casefold() not in taken and not _NUMBERING.fullmatch(x)]
    others = [name for name in names if not _holds_numbers(row, name)]
    if others and len(names) - len(others) >= 2:
        raise DataError(
            f'{row.place}: there is no field "text", and "{others[0]}" holds no number. Name the '
            "text in data.text_field, or the columns of numbers in data.columns, as in "
            f"[{','.join([name for name in names if name not in others][:3])}]."
        )
    return [] if others else names


def _holds_numbers(row: Row, field: str) -> bool:
    try:
        numbers_in(row, [field])
    except DataError:
        return False
    return True
