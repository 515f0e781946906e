"""Read files as records: a text file is one, and so is each line of JSON Lines."""

import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from revformer.data.files import Member, open_members
from revformer.data.text import NotTextError, decode, split_lines
from revformer.errors import DataError

logger = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")


@dataclass(frozen=True)
class Reading:
    """How to read a set of files. `fields` and `label_field` name keys of the JSON objects."""

    format: str = "auto"
    encoding: str | None = None
    fields: tuple[str, ...] = ("text",)
    label_field: str | None = None

    @property
    def needs_json(self) -> bool:
        return len(self.fields) > 1 or self.label_field is not None


@dataclass(frozen=True)
class Record:
    documents: list[Iterable[str] | Iterable[bytes]]  # one for each field, in blocks
    label: str | None = None


def read_records(
    files: list[Path], reading: Reading, on_read: Callable[[int], Any]
) -> Iterator[Record]:
    members = (member for file in files for member in open_members(file, on_read))
    if reading.format == "bytes" and not reading.needs_json:
        yield Record([(block for member in members for block in member.blocks)])
        return
    for member in members:
        blocks = decode(member.label, member.blocks, reading.encoding)
        try:
            first = next(blocks)
        except NotTextError:
            if len(files) == 1 and member.is_alone:
                raise
            logger.warning("%s is not text and is left out.", member.label)
            continue
        text = itertools.chain([first], blocks)
        if _is_json_lines(member, first, reading):
            yield from _json_records(member.label, text, reading)
        elif first:
            yield Record([text])


def _is_json_lines(member: Member, start: str, reading: Reading) -> bool:
    if reading.needs_json or reading.format != "auto":
        return reading.needs_json or reading.format == "jsonl"
    if member.name.endswith(JSON_SUFFIXES):
        return True
    try:
        first = json.loads(start.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and reading.fields[0] in first


def _json_records(label: str, text: Iterable[str], reading: Reading) -> Iterator[Record]:
    parse = json.JSONDecoder(strict=False).decode
    for number, line in enumerate(split_lines(text), 1):
        # Joined files leave byte-order marks at the start of lines; DOS leaves Ctrl-Z at the end.
        if not (line := line.strip().strip("\ufeff\x1a")):
            continue
        try:
            if line[0] == "[":
                raise ValueError("found an array; put one object on each line (jq -c .[]).")
            record = _record(parse(line), reading)
        except json.JSONDecodeError as error:
            raise DataError(
                f"{label}:{number}: not valid JSON ({error.msg}, column {error.colno}); "
                "JSON Lines has one whole object on each line."
            ) from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{label}:{number}: {error}") from None
        if reading.needs_json or record.documents != [[""]]:
            yield record


def _record(value: Any, reading: Reading) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"found {_describe(value)}; JSON Lines has one object on each line.")

    def get(field: str, *types: type) -> Any:
        if field not in value:
            raise ValueError(
                f'there is no field "{field}", only {json.dumps(list(value)[:12])}; mend the line, '
                "or name the right field in data.text_field or the task's *_field keys."
            )
        if not isinstance(value[field], types):
            raise ValueError(f'"{field}" is {_describe(value[field])}; it must be a string.')
        return value[field]

    texts = [get(field, str) for field in reading.fields]
    if any(not text.isascii() and re.search("[\ud800-\udfff]", text) for text in texts):
        raise ValueError("the text holds half of a surrogate pair; mend or remove the line.")
    label = None
    if reading.label_field is not None:
        label = get(reading.label_field, str, int, float)
        label = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    return Record([[text] for text in texts], label)


def _describe(value: Any) -> str:
    kinds = {type(None): "null", list: "an array", dict: "an object", str: "a string"}
    return kinds.get(type(value)) or json.dumps(value)
