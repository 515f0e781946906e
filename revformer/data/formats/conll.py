"""CoNLL: a word and its tags on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from revformer.data.formats.base import Row, Source
from revformer.errors import DataError

_SUFFIXES = ".conll", ".conllu", ".iob", ".iob2", ".bio"
_UNIVERSAL = "id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"
_COMMENT = re.compile(r"# (newdoc\b|newpar\b|[\w.-]+ ?=|id )|#\thttp|-DOCSTART-")
_SPAN_TAG = re.compile(r"O|[BIESLUM]-.+")


def matches(source: Source) -> bool:
    """Where tags are wanted, also any other text: these files are often named train.txt."""
    name = source.member.name
    is_table = name.endswith(".csv") or (name.endswith(".tsv") and "\n\n" not in source.preview)
    is_other = is_table or source.preview.lstrip().startswith(("{", "[{", "[\n"))
    return name.endswith(_SUFFIXES) or (source.reading.label_kind == "tags" and not is_other)


def read(source: Source) -> Iterator[Row]:
    label, width, names = source.member.label, 0, _column_names(source.preview)
    for is_filled, lines in groupby(enumerate(source.lines(), 1), lambda x: bool(x[1].strip())):
        rows = []
        for number, line in lines if is_filled else ():
            cells = _cells(line)
            if _COMMENT.match(line) or ("upos" in names and not cells[0].isdigit()):
                continue  # in CoNLL-U, also a line that stands for several words
            if len(cells) != (width := width or len(cells)):
                raise DataError(
                    f"{label}:{number}: this line has {len(cells)} columns, and earlier ones have "
                    f"{width}; give each word its tag."
                )
            rows.append((number, cells))
        if rows:
            columns = map(list, zip(*(cells for _, cells in rows), strict=True))
            fields: dict[str, Any] = dict(zip(names, columns, strict=False))
            fields |= {"tags": fields["upos"]} if "upos" in fields else {}
            yield Row(f"{label}:{rows[0][0]}", fields | {"text": " ".join(fields["tokens"])})


def _cells(line: str) -> list[str]:
    return line.strip().split("\t" if "\t" in line.strip() else None)


def _column_names(preview: str) -> Sequence[str]:
    """The words come first and the tags last. In a file that numbers its words they come second,
    and the tags are the first column of spans, if there is one."""
    if re.search(r"(?m)^1\t([^\t\n]*\t){8}[^\t\n]*$", preview):
        return _UNIVERSAL
    rows = [
        _cells(line) for line in preview.split("\n") if line.strip() and not _COMMENT.match(line)
    ]
    width = len(rows[0]) if rows else 1
    columns = [*zip(*(row for row in rows[:-1] or rows if len(row) == width), strict=True)]
    names, words, tags = [f"column{n + 1}" for n in range(width)], 0, width - 1
    if width > 2 and all(map(str.isdigit, columns[0])) and columns[0][0] in ("0", "1"):
        spans = (n for n in range(2, width) if all(map(_SPAN_TAG.fullmatch, columns[n])))
        words, tags = 1, next(spans, tags)
    names[tags], names[words] = "tags", "tokens"  # one column alone holds words
    return names
