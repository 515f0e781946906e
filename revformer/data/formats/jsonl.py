"""JSON Lines: an object on each line."""

import json
import re
from collections.abc import Iterator

from revformer.data.formats.base import Row, Source, describe
from revformer.data.text import preview
from revformer.errors import DataError

_SUFFIXES = ".jsonl", ".ndjson", ".jsonlines", ".json"
_OPENING = re.compile(r"""\{[ \t]*("[^"]*"|'[^']*'|\w+)[ \t]*:""")


def matches(source: Source) -> bool:
    """By how the first line opens, or the next few: a line may be long, or malformed."""
    if source.member.name.endswith(_SUFFIXES):
        return True
    if source.reading.version == 1:
        return _has_field(source)
    first, *others = source.preview.lstrip().split("\n", 5)[:5]
    others = [line for line in others if line.strip()]
    return bool(_OPENING.match(first)) or (len(others) > 1 and all(map(_OPENING.match, others)))


def read(source: Source) -> Iterator[Row]:
    parse, label = json.JSONDecoder(strict=False).decode, source.member.label
    for number, line in enumerate(source.lines(), 1):
        # Joined files leave byte-order marks at the start of lines; DOS leaves Ctrl-Z at the end.
        if not (line := line.strip().strip("\ufeff\x1a")):
            continue
        try:
            if line[0] == "[":
                raise ValueError("found an array; put one object on each line (jq -c .[]).")
            if not isinstance(values := parse(line), dict):
                raise ValueError(
                    f"found {describe(values)}; JSON Lines has one object on each line."
                )
        except json.JSONDecodeError as error:
            raise DataError(
                f"{label}:{number}: not valid JSON ({error.msg}, column {error.colno}); JSON Lines "
                "has one whole object on each line. For plain text, set data.format=text."
            ) from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{label}:{number}: {error}") from None
        yield Row(f"{label}:{number}", values)


def _has_field(source: Source) -> bool:
    start = preview(source.member.start, source.encoding, len(source.member.start))
    try:
        first = json.loads(start.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and source.reading.fields[0] in first
