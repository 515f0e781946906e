"""CoNLL: a word and its tags on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from revformer.data.cells import LONGEST_LIST, too_many_items
from revformer.data.formats.base import Row, Source
from revformer.errors import DataError

_SUFFIXES = ".conll", ".conllu", ".iob", ".iob2", ".bio"
_UNIVERSAL = "id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"
_COMMENT = re.compile(r"# (newdoc\b|newpar\b|[\w.-]+ ?=|id )|#\thttp|-DOCSTART-")
_HEADER = re.compile(r"(?i)(word|token|text|form)s?([ \t]+\S+)*[ \t]+(ner_?)?(tag|label|ner|pos)s?")
_SPAN_TAG = re.compile(r"O|[BIESLUM]-.+")
_BLANKS = " \t"  # other spaces, such as a no-break one, are words or parts of words


def matches(source: Source) -> bool:
    """Where tags are wanted, also any other text: these files are often named train.txt."""
    name = source.member.name
    is_table = name.endswith(".csv") or (name.endswith(".tsv") and "\n\n" not in source.preview)
    is_other = is_table or source.preview.lstrip().startswith(("{", "[{", "[\n"))
    return name.endswith(_SUFFIXES) or (source.reading.label_kind == "tags" and not is_other)


def read(source: Source) -> Iterator[Row]:
    label, lines = source.member.label, enumerate(source.lines(), 1)
    if _holds_sentences(source):
        yield from (Row(f"{label}:{n}", {"text": line}) for n, line in lines if line.strip())
        return
    width, names = 0, _column_names(source.preview)
    is_numbered = names[0] in ("id", "number")
    for is_filled, group in groupby(lines, lambda line: bool(line[1].strip(_BLANKS))):
        rows = []
        for number, line in islice(group, LONGEST_LIST + 1) if is_filled else ():
            cells = _cells(line)
            is_no_word = line.startswith("#") or ("upos" in names and not cells[0].isdigit())
            if _is_no_data(line, number) or (is_numbered and is_no_word):
                continue  # in CoNLL-U, also a line that stands for several words
            if len(cells) != (width := width or len(cells)):
                raise DataError(
                    f"{label}:{number}: this line has {len(cells)} columns, and earlier ones have "
                    f"{width}; give each word its tag."
                )
            rows.append((number, cells))
        if is_filled and next(group, None):
            raise DataError(f"{label}:{number}: {too_many_items()} An empty line ends a sentence.")
        if rows:
            columns = map(list, zip(*(cells for _, cells in rows), strict=True))
            fields: dict[str, Any] = dict(zip(names, columns, strict=False))
            fields |= {"tags": fields["upos"]} if "upos" in fields else {}
            yield Row(f"{label}:{rows[0][0]}", fields | {"text": " ".join(fields["tokens"])})


def _holds_sentences(source: Source) -> bool:
    """Whether this is plain text that is to be tagged, with a sentence on each line."""
    reading, preview = source.reading, source.preview.strip()
    if reading.label_field or reading.format == "conll" or source.member.name.endswith(_SUFFIXES):
        return False
    lengths = [len(block.split("\n")) for block in re.split(r"\n\s*\n", preview)]
    widths = {len(row) for row in _first_rows(source.preview)}
    is_in_columns = len(widths) == 1 and (
        "\t" in preview or (len(lengths) > 1 and max(lengths) > 1)
    )
    return not is_in_columns


def _is_no_data(line: str, number: int) -> bool:
    return bool(_COMMENT.match(line) or (number == 1 and _HEADER.fullmatch(line.strip())))


def _cells(line: str) -> list[str]:
    line = line.strip(_BLANKS)
    return line.split("\t") if "\t" in line else re.split(" +", line)


def _first_rows(preview: str) -> list[list[str]]:
    """Without the last line, which may be cut, and without any that may be a comment."""
    lines = enumerate(preview.split("\n")[:-1] or [preview], 1)
    filled = [line for n, line in lines if line.strip(_BLANKS) and not _is_no_data(line, n)]
    return [*map(_cells, [line for line in filled if not line.startswith("#")] or filled)]


def _column_names(preview: str) -> Sequence[str]:
    """The words come first and the tags last, unless it is plainly the other way round. In a file
    that numbers its words they come second, and the tags are the first column of spans, if any."""
    if listed := re.match(r"# global\.columns = (.*\bFORM\b.*)", preview):
        return listed[1].lower().replace("form", "tokens").split()
    rows = _first_rows(preview)
    width = len(rows[0]) if rows else 1
    columns = [*zip(*(row for row in rows if len(row) == width), strict=True)]
    names, words, tags = [f"column{n + 1}" for n in range(width)], 0, width - 1
    if width >= len(_UNIVERSAL) and re.search(r"(?m)^1\t", preview):
        return *_UNIVERSAL, *names[len(_UNIVERSAL) :]
    if width > 2 and all(map(str.isdigit, columns[0])) and columns[0][0] in ("0", "1"):
        names[0], words, tags = "number", 1, [*(n for n in _spans_in(columns) if n > 1), tags][0]
    elif width > 1 and _are_tags(columns[0], columns[-1]):
        words, tags = tags, words
    names[tags], names[words] = "tags", "tokens"  # one column alone holds words
    return names


def _spans_in(columns: list[tuple[str, ...]]) -> list[int]:
    return [n for n, column in enumerate(columns) if all(map(_SPAN_TAG.fullmatch, column))]


def _are_tags(first: tuple[str, ...], last: tuple[str, ...]) -> bool:
    """Whether `first` holds tags, and `last` their words."""
    if spans := _spans_in([first, last]):
        return spans == [0]
    return len(first) >= 100 and 3 * len({*first}) < len({*last}) and max(map(len, first)) > 1
