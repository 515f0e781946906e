"""CSV and TSV, as spreadsheets save them. The row that names the wanted columns is the header."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

from revformer.data import text
from revformer.data.formats.base import Row, Source, no_field
from revformer.errors import DataError

_SUFFIXES = ".csv", ".tsv", ".tab"
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, a spreadsheet need not quote any of them
_RAW = "if quotes in this file are only text, set data.format=raw_tsv."
_TITLE_ROWS = 100  # the most that may stand above the header


class _Layout(NamedTuple):
    delimiter: str
    titles: int  # rows above the header
    rows: list[list[str]]  # the header, and some that follow


def matches(source: Source) -> bool:
    """Under another suffix, it must begin as a table of several columns, with the wanted ones."""
    if source.member.name.endswith(_SUFFIXES):
        return True
    if not all(_folded(name) in source.preview[:8192].casefold() for name in source.reading.names):
        return False
    rows = layout.rows[:5] if (layout := _find_header(source, 5)) else []
    return len(rows) > 1 and len(rows[0]) > 1 and len(set(map(len, rows))) == 1


def read(source: Source) -> Iterator[Row]:
    label = source.member.label
    if not source.preview.strip():
        return
    if not (layout := _find_header(source, _TITLE_ROWS)):
        raise _no_header(source)
    rows = _rows(source, layout.delimiter if len(layout.rows[0]) > 1 else _NO_DELIMITER)
    line, header = next(islice(rows, layout.titles, None))
    columns, width = _columns(header, source, line), _width(header)
    for line, row in rows:
        if not len(row) >= width >= _width(row):
            raise DataError(
                f"{label}:{line}: this row has {len(row)} cells, and the header names {width}; "
                f"mend it, and put quotes around cells with a {layout.delimiter!r} or a line break."
            )
        if layout.delimiter == "\t" and _joins_rows(row):
            raise DataError(f"{label}:{line}: a quote here runs over whole rows; {_RAW}")
        if row != header:  # joined files repeat it
            yield Row(f"{label}:{line}", {name: row[index] for name, index in columns.items()})


def _rows(source: Source, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with the number of its first line."""
    lines = (line.lstrip("\ufeff").rstrip("\x1a") + "\n" for line in source.lines())
    reader, line = csv.reader(lines, strict=True, **_dialect(source, delimiter)), 1
    try:
        with _cell_limit():
            for row in reader:
                if _width(row):
                    yield line, row
                line = reader.line_num + 1
    except csv.Error as error:
        place = f"{source.member.label}:{line}"
        if "limit" in str(error):
            raise text.too_long(place) from None
        raise DataError(
            f"{place}: the quotes of this row do not match ({error}); close each, and double those "
            "inside a cell." + f" Or {_RAW}" * (delimiter == "\t")
        ) from None


def _dialect(source: Source, delimiter: str) -> dict[str, Any]:
    """Spreadsheets quote cells between tabs too. Scripts often write quotes as they come."""
    options: dict[str, Any] = {"delimiter": delimiter}
    if source.reading.format == "raw_tsv":
        options["quoting"] = csv.QUOTE_NONE
    elif delimiter == "\t":
        try:
            list(csv.reader(io.StringIO(source.preview), strict=True, **options))
        except csv.Error as error:
            if "expected after" in str(error):
                options["quoting"] = csv.QUOTE_NONE
    return options


def _sample(source: Source, delimiter: str, count: int) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(source.preview), **_dialect(source, delimiter))
        rows.extend(islice(filter(_width, reader), count))
    return rows


def _find_header(source: Source, within: int) -> _Layout | None:
    """A title may be the name of a column, so a row that heads several columns goes first."""
    wanted, found = set(map(_folded, source.reading.names)), []
    for delimiter in _DELIMITERS:
        rows = _sample(source, delimiter, within + 5)
        for index, row in enumerate(rows[:within]):
            # Or a value in a table without the wanted columns could pass for a name.
            titles = (_filled(above) < max(2, _filled(row)) for above in rows[:index])
            if wanted <= set(map(_folded, row)) and all(titles):
                found.append(_Layout(delimiter, index, rows[index:]))

    def rank(layout: _Layout) -> tuple[bool, int, int]:
        header, *others = layout.rows[:3]
        is_table = _width(header) > 1 and all(len(row) == len(header) for row in others)
        return is_table, -layout.titles, len(header)

    return max(found, key=rank, default=None)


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
    likely = (row for delimiter in _DELIMITERS for row in _sample(source, delimiter, 1))
    if _width(header := max(likely, key=_width, default=[])) < 2:  # perhaps a title
        rows = (row for delimiter in _DELIMITERS for row in _sample(source, delimiter, 3))
        header = max(rows, key=_width, default=[])
    names = source.reading.names
    missing = next((n for n in names if _folded(n) not in map(_folded, header)), names[0])
    return DataError(
        f"{source.member.label}: in the header, {no_field(missing, header, 'column')} For plain "
        "text, set data.format=text."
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


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _joins_rows(row: list[str]) -> bool:
    """Whether this row has several lines, each of which could be a row by itself."""
    lines = "\t".join(row).split("\n")
    return len(row) > 1 and len(lines) > 1 and all(x.count("\t") == len(row) - 1 for x in lines)


def _folded(name: str) -> str:
    return name.strip().casefold()
