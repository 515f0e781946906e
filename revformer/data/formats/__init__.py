"""Tell which format a file has.

Each is a module whose `matches` knows it and whose `read` yields its rows. Text is what nothing
else matches, and token ids are mapped rather than read.
"""

import re
from typing import Any

from revformer.data.formats import arrow, conll, csv, fasta, jsonl, parquet, text, tokens
from revformer.data.formats.base import LeftOut, Source
from revformer.data.text import is_binary
from revformer.errors import DataError

_BINARY: dict[str, Any] = {"parquet": parquet, "arrow": arrow, "tokens": tokens}
_TEXTUAL: dict[str, Any] = {"jsonl": jsonl, "csv": csv, "fasta": fasta, "conll": conll}
FORMATS = _BINARY | _TEXTUAL | {"raw_tsv": csv, "text": text}  # the last two are never matched

_FASTQ = "is FASTQ; convert it to FASTA"
# What might pass for text, and how it begins.
_FOREIGN = {
    "is a document or spreadsheet, or a zip in an archive; save it as text or CSV": rb"PK\x03\x04",
    "is an old Office file; save it as text or CSV": rb"\xd0\xcf\x11\xe0",
    "is a PDF or RTF document; save it as text": rb"%PDF-\d|\{\\rtf1",
    _FASTQ: rb"@.*\r?\n[A-Za-z.]+\r?\n\+.*\r?\n[!-~]+\r?\n",
}


def format_of(source: Source) -> str:
    """Raises `LeftOut` for a file that is no data."""
    member, reading = source.member, source.reading
    label, chosen = member.label, reading.format
    if member.start.startswith(b"version https://git-lfs.github.com/spec/"):
        raise DataError(f"{label} is only a pointer to a file in Git LFS; run: git lfs pull")
    if chosen in _BINARY:
        return chosen
    if found := next((name for name, kind in _BINARY.items() if kind.matches(source)), None):
        if chosen == "auto":
            return found
        if found != "tokens" or is_binary(member.start, source.encoding):
            raise LeftOut(f"{label} holds {found}, not data.format={chosen}; unset that.")
    for reason, magic in _FOREIGN.items():
        if chosen == "auto" and re.match(magic, member.start[:8192]):
            raise LeftOut(f"{label} {reason}.")
    if chosen == "auto" and member.name.endswith((".fq", ".fastq")):
        raise LeftOut(f"{label} {_FASTQ}.")
    if is_binary(member.start, source.encoding):
        raise LeftOut(
            f"{label} is not text in {source.encoding}, nor of another format that is read. For "
            "other text, set data.encoding; for token ids, data.format=tokens; to train on its raw "
            "bytes, data.format=bytes."
        )
    if chosen in (*_TEXTUAL, "raw_tsv") or (chosen == "text" and not reading.needs_fields):
        return chosen
    other = "jsonl" if reading.needs_fields else "text"
    return next((name for name, kind in _TEXTUAL.items() if kind.matches(source)), other)
