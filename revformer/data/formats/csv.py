"""CSV and TSV, as spreadsheets save them. The row that names the wanted columns is the header."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

from revformer.data import text
from revformer.data.formats import conll
from revformer.data.formats.base import MissingField, Row, Source, no_field
from revformer.errors import DataError

_SUFFIXES = ".csv", ".tsv", ".tab"
_NO_DELIMITER = "\x1f"  # in a table of one column, a spreadsheet need not quote any delimiter
_RAW = "if quotes in this file are only text, set data.format=raw_tsv."
_SKIPPING: dict[str, Any] = {"skipinitialspace": True}
_TITLE_LINES = 100  # the most that may stand above the header


class _Header(NamedTuple):
    line: int  # counted from 1
    cells: list[str]
    dialect: dict[str, Any]


def matches(source: Source) -> bool:
    """Under another suffix, it must begin as a table of several columns, with the wanted ones."""
    if source.reading.label_kind == "tags" and conll.matches(source):
        return False
    if source.member.name.endswith(_SUFFIXES):
        return True
    if not all(_folded(name) in source.preview[:8192].casefold() for name in source.reading.names):
        return False
    if (header := _find_header(source, 5)) is None or len(header.cells) < 2:
        return False
    lines = source.preview.split("\n")[header.line - 1 :]
    rows = [*islice(filter(_width, csv.reader(lines, **header.dialect)), 5)]
    return len(rows) > 1 and len(set(map(len, rows))) == 1


def read(source: Source) -> Iterator[Row]:
    label = source.member.label
    if not source.preview.strip():
        return
    if (header := _find_header(source, _TITLE_LINES)) is None:
        raise _no_header(source)
    rows, delimiter = _rows(source, header), header.dialect["delimiter"]
    _, names = next(rows)
    columns, width = _columns(names, source, header.line), _width(names)
    blanks: list[int] = []  # lines that are empty records of a single column, if others follow
    for line, row in rows:
        if not _width(row):
            if source.wants_all and row:
                row = [""] * width
            else:
                blanks += [line] if source.wants_all and width == 1 else []
                continue
        yield from (Row(f"{label}:{blank}", dict.fromkeys(columns, "")) for blank in blanks)
        blanks.clear()
        if not len(row) >= width >= _width(row):
            raise DataError(
                f"{label}:{line}: this row has {len(row)} cells, and the header names {width}; "
                f"mend it, and put quotes around cells with a {delimiter!r} or a line break."
            )
        if delimiter == "\t" and _joins_rows(row):
            raise DataError(f"{label}:{line}: a quote here runs over whole rows; {_RAW}")
        if row != names or (source.wants_all and width == 1):  # joined files repeat the header
            yield Row(f"{label}:{line}", {name: row[index] for name, index in columns.items()})


def _rows(source: Source, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """From the header on, each with the number of its first line."""
    line, taken = header.line, list[str]()

    def lines() -> Iterator[str]:
        for raw in islice(source.lines(), header.line - 1, None):
            taken.append(raw.lstrip("\ufeff").rstrip("\x1a") + "\n")
            yield taken[-1]

    # A quote opens a cell after spaces too. Before other text, spaces belong to the cell.
    try:
        with _cell_limit():
            for row in csv.reader(lines(), strict=True, **header.dialect | _SKIPPING):
                spaced = next(csv.reader(taken, **header.dialect))
                yield line, spaced if _unspaced(spaced) == _unspaced(row) else row
                line += len(taken)
                taken.clear()
    except csv.Error as error:
        place = f"{source.member.label}:{line}"
        if "limit" in str(error):
            raise text.too_long(place) from None
        raise DataError(
            f"{place}: the quotes of this row do not match ({error}); close each, and double those "
            "inside a cell." + f" Or {_RAW}" * (header.dialect["delimiter"] == "\t")
        ) from None


def _first_lines(source: Source, count: int) -> Iterator[_Header]:
    """Each line as if it were the header, in the dialect that the csv library finds in it."""
    lines = source.preview.split("\n")
    for index, line in enumerate(lines[:count]):
        dialect: dict[str, Any] = {"delimiter": _NO_DELIMITER}
        if source.reading.format == "raw_tsv":
            dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
        else:
            with suppress(csv.Error):
                found = csv.Sniffer().sniff(line[:1024], ",;\t|")
                dialect = {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}
        cells = next(csv.reader(islice(lines, index, None), **dialect | _SKIPPING))
        if _width(cells):
            yield _Header(index + 1, cells, dialect)


def _find_header(source: Source, within: int) -> _Header | None:
    """A title may be the name of a column, so a line that heads several columns goes first.

    The search ends at a full row of another table, whose values must not pass for names.
    """
    wanted, alone, widest = set(map(_folded, source.reading.names)), None, 0
    for line in _first_lines(source, within + 1):
        filled = sum(bool(cell.strip()) for cell in line.cells)
        if wanted <= set(map(_folded, line.cells)) and widest < max(2, filled):
            if filled > 1:
                return line
            alone = alone or line
        widest = max(widest, filled)
    return alone


def _columns(header: list[str], source: Source, line: int) -> dict[str, int]:
    """The wanted columns go by the names that they were asked for with, and others by their own."""
    names = [cell.strip() for cell in header]
    for wanted in source.reading.names:
        alike = [index for index, name in enumerate(names) if _folded(name) == _folded(wanted)]
        exact = [index for index in alike if names[index] == wanted] or alike
        if len(exact) > 1:
            raise DataError(
                f'{source.member.label}:{line}: two columns are called "{wanted}"; rename one.'
            )
        names[exact[0]] = wanted
    columns: dict[str, int] = {}
    for index, name in enumerate(names[: _width(header)]):
        columns[name if name and name not in columns else f"{name}_{index + 1}"] = index
    return columns


def _no_header(source: Source) -> DataError:
    header = max((line.cells for line in _first_lines(source, 3)), key=_width, default=[])
    missing = [name for name in source.reading.names if _folded(name) not in map(_folded, header)]
    return MissingField(
        f"{source.member.label}: in the header, "
        f"{no_field([*missing, *source.reading.fields][0], header, 'column')} For plain text, set "
        "data.format=text."
    )


@contextmanager
def _cell_limit() -> Iterator[None]:
    before = csv.field_size_limit(text.LONGEST_RECORD)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _width(row: list[str]) -> int:
    """Without the empty cells at its end."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def _joins_rows(row: list[str]) -> bool:
    """Whether this row has several lines, each of which could be a row by itself."""
    lines = "\t".join(row).split("\n")
    return len(row) > 1 and len(lines) > 1 and all(x.count("\t") == len(row) - 1 for x in lines)


def _unspaced(row: list[str]) -> list[str]:
    return [cell.lstrip(" ") for cell in row]


def _folded(name: str) -> str:
    return name.strip().casefold()
