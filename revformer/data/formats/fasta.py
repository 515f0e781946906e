"""FASTA: a header that begins with ">", and then a sequence over any number of lines.

Libraries return a sequence whole, and a chromosome must be streamed, so this reads it itself.
"""

import re
from collections.abc import Iterator
from itertools import chain, groupby

from revformer.data import text
from revformer.data.formats.base import Row, Source
from revformer.errors import DataError

_SUFFIXES = (
    ".fasta",
    ".fna",
    ".faa",
    ".ffn",
    ".frn",
    ".fas",
    ".fsa",
    ".mpfa",
    ".afa",
    ".a2m",
    ".a3m",
)
# One long line of letters, or three records.
_OPENING = re.compile(r">.*\n[A-Za-z*.-]{20,}[ \t]*(\n|$)|(>.*\n([A-Za-z*.-]+[ \t]*\n)+){3}")
_PAIRS = [
    re.compile(r"\b(\w+)=([^\s;|]*)"),
    re.compile(r"\b([A-Z]{2})=(.*?)(?= [A-Z]{2}=|$)"),  # UniProt's OS=Homo sapiens OX=9606
    re.compile(r'\b(\w+)="([^"]*)"'),
    re.compile(r"\[(\w+)=([^\]]*)\]"),  # NCBI's
]
_HEADER = re.compile(r"^([>;].*\n?)", re.MULTILINE)  # or a comment


def matches(source: Source) -> bool:
    name, start = source.member.name, source.preview.lstrip()
    is_named = name.endswith(_SUFFIXES) or (name.endswith(".fa") and start.startswith((">", ";")))
    return is_named or bool(_OPENING.match(start))  # .fa is also the suffix of Persian text


def read(source: Source) -> Iterator[Row]:
    label = source.member.label
    if (field := next(iter(source.reading.fields), "text")) not in ("text", "sequence"):
        raise DataError(f'{label} is FASTA, which has no field "{field}"; use "sequence".')
    for (line, header), pieces in groupby(_pieces(source), lambda piece: piece[:2]):
        name, description = [*header.split(maxsplit=1), "", ""][:2]
        pairs = dict(pair for form in _PAIRS for pair in form.findall(description))
        values = {"id": name, "description": description} | pairs
        values.pop(field, None)
        yield Row(f"{label}:{line}", values, (piece[2] for piece in pieces))


def _pieces(source: Source) -> Iterator[tuple[int, str, str]]:
    """Pieces of sequences, each after the number of its header's line and that header."""
    line, rest, current = 1, "", None
    for block in chain(source.blocks(), "\n"):
        # A header waits for its end. A sequence does not, but its rest must not pass for a header.
        block, rest = rest + block, ""
        last = block.rfind("\n") + 1
        if block.startswith((">", ";"), last):
            block, rest = block[:last], block[last:]
        elif last < len(block):
            rest = " "
        if len(rest) > text.LONGEST_RECORD:
            raise text.too_long(f"{source.member.label}:{line}")
        for part in _HEADER.split(block):
            if part.startswith(">"):
                yield *(current := (line, part[1:].strip())), ""
            elif not part.startswith(";") and (letters := "".join(part.split()).strip("\x1a")):
                if current is None:
                    raise DataError(
                        f'{source.member.label}:{line}: FASTA begins with a header, after ">". For '
                        "plain text, set data.format=text."
                    )
                yield *current, letters
            line += part.count("\n")
