"""JSON records: an object on each line, or one array of objects."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from revformer.data import text
from revformer.data.formats.base import Row, Source, describe
from revformer.errors import DataError

_SUFFIXES = ".jsonl", ".ndjson", ".jsonlines", ".json"
_OPENING = re.compile(r"""\{[ \t]*("[^"]*"|'[^']*'|\w+)[ \t]*:""")
_ARRAY = re.compile(r'\s*\[\s*\{\s*"')
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)


def matches(source: Source) -> bool:
    """By how the first line opens, or the next few: a line may be long, or malformed."""
    if source.member.name.endswith(_SUFFIXES) or _ARRAY.match(source.preview):
        return True
    first, *others = source.preview.lstrip().split("\n", 5)[:5]
    others = [line for line in others if line.strip()]
    return bool(_OPENING.match(first)) or (len(others) > 1 and all(map(_OPENING.match, others)))


def read(source: Source) -> Iterator[Row]:
    for place, values in (_items if _ARRAY.match(source.preview) else _lines)(source):
        if not isinstance(values, dict):
            raise DataError(f"{place}: found {describe(values)}; each record must be an object.")
        yield Row(place, values)


def _lines(source: Source) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(source.lines(), 1):
        # Joined files leave byte-order marks at the start of lines; DOS leaves Ctrl-Z at the end.
        if line := line.strip().strip("\ufeff\x1a"):
            place = f"{source.member.label}:{number}"
            try:
                values = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(place, error) from None
            yield place, values


def _items(source: Source) -> Iterator[tuple[str, Any]]:
    """The items of an array, of which only one at a time need fit in memory."""
    blocks, rest, at = source.blocks(), "", 0

    def extend() -> bool:
        nonlocal rest, at
        block = next(blocks, None)
        rest, at = rest[at:] + (block or ""), 0
        return block is not None

    def next_sign() -> str:
        """Move to the next character that is no space, and return it."""
        nonlocal at
        while (at := _SPACE.match(rest, at).end()) == len(rest) and extend():  # type: ignore[union-attr]
            pass
        return rest[at : at + 1]

    next_sign()
    for number in count(1):
        place, at = f"{source.member.label}, record {number}", at + 1
        next_sign()
        while True:
            try:
                values, at = _DECODER.raw_decode(rest, at)
                break
            except (ValueError, RecursionError) as error:
                is_cut = "Unterminated" in str(error) or getattr(error, "pos", 0) > len(rest) - 16
                if is_cut and len(rest) - at > text.LONGEST_RECORD:
                    raise text.too_long(place) from None
                if not (is_cut and extend()):
                    raise _invalid(place, error) from None
        yield place, values
        if (sign := next_sign()) != ",":
            at += 1
            if sign != "]" or next_sign() not in ("", "\x1a"):
                raise _invalid(place, ValueError("a comma or the end of the file must follow"))
            return


def _invalid(place: str, error: Exception) -> DataError:
    return DataError(
        f"{place}: not valid JSON ({getattr(error, 'msg', error)}); give one whole object on each "
        "line, or one array of objects. For plain text, set data.format=text."
    )
