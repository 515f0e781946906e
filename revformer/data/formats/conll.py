"""CoNLL: a word and its tags on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby

from revformer.data.formats.base import Row, Source
from revformer.errors import DataError

_SUFFIXES = ".conll", ".conllu", ".iob", ".iob2", ".bio"
_UNIVERSAL = "id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"
_COMMENT = re.compile(r"# ?(newdoc|newpar|[\w.-]+ ?=|id )|-DOCSTART-")


def matches(source: Source) -> bool:
    """Where tags are wanted, also any other text: these files are often named train.txt."""
    name = source.member.name
    is_table = name.endswith(".csv") or (name.endswith(".tsv") and "\n\n" not in source.preview)
    is_other = is_table or source.preview.lstrip().startswith(("{", "[{", "[\n"))
    return name.endswith(_SUFFIXES) or (source.reading.label_kind == "tags" and not is_other)


def read(source: Source) -> Iterator[Row]:
    """The words are in the first column and the tags in the last, except in CoNLL-U."""
    label, width = source.member.label, 0
    is_universal = bool(re.search(r"(?m)^1\t([^\t\n]*\t){8}[^\t\n]*$", source.preview))
    for is_filled, lines in groupby(enumerate(source.lines(), 1), lambda x: bool(x[1].strip())):
        rows = []
        for number, line in lines if is_filled else ():
            cells = line.strip().split("\t" if "\t" in line.strip() else None)
            if _COMMENT.match(line) or (is_universal and not cells[0].isdigit()):
                continue  # in CoNLL-U, also a line that stands for several words
            if len(cells) != (width := width or len(cells)):
                raise DataError(
                    f"{label}:{number}: this line has {len(cells)} columns, and earlier ones have "
                    f"{width}; give each word its tag."
                )
            rows.append((number, cells))
        if rows:
            columns = [[*column] for column in zip(*(cells for _, cells in rows), strict=True)]
            yield Row(f"{label}:{rows[0][0]}", _fields(columns, is_universal))


def _fields(columns: list[list[str]], is_universal: bool) -> dict[str, list[str] | str]:
    if is_universal:
        named = dict(zip(_UNIVERSAL, columns, strict=False))
        named["tags"] = named["upos"]
    else:
        named = {"tokens": columns[0]} | {f"column{n}": c for n, c in enumerate(columns[1:-1], 2)}
        named |= {"tags": columns[-1]} if len(columns) > 1 else {}
    return {**named, "text": " ".join(named["tokens"])}
