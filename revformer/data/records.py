"""Read files as records: a text file is one, and so is each line of JSON Lines."""

import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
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

    def text_of(self, record: dict[str, Any], field: str) -> str:
        return _get(record, field, str)


class ChatReading(Reading):
    """The field holds a list of messages, which is handed on as JSON."""

    @classmethod
    def of(cls, text_field: str) -> "ChatReading":
        return cls(fields=("messages" if text_field == "text" else text_field,))

    @property
    def needs_json(self) -> bool:
        return True

    def text_of(self, record: dict[str, Any], field: str) -> str:
        messages = _get(record, field, list)
        for number, message in enumerate(messages, 1):
            is_message = isinstance(message, dict) and isinstance(message.get("role"), str)
            if not (
                is_message
                and (isinstance(message.get("content"), str) or message.get("tool_calls"))
            ):
                raise ValueError(
                    f'message {number} must be as {{"role": "user", "content": "text"}}.'
                )
        if not any(message["role"] == "assistant" for message in messages):
            raise ValueError('no message has the role "assistant", so there is nothing to learn.')
        return json.dumps({"messages": messages, "tools": record.get("tools")}, ensure_ascii=False)


@dataclass(frozen=True)
class Record:
    documents: list[Iterable[str] | Iterable[bytes]]  # one for each field, in blocks
    label: str | None = None
    place: str = ""  # the file and the line, for messages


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


def holds_chats(files: list[Path], encoding: str | None, text_field: str) -> bool:
    """Going by the first line of the first file that has any text."""
    for member in (member for file in files for member in open_members(file)):
        with suppress(NotTextError):
            if start := next(decode(member.label, member.blocks, encoding)).lstrip():
                name = re.escape(json.dumps(ChatReading.of(text_field).fields[0]))
                return bool(re.match(rf"\{{(.*,)?\s*{name}\s*:\s*\[", start.partition("\n")[0]))
    return False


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
            record = _record(parse(line), reading, f"{label}:{number}")
        except json.JSONDecodeError as error:
            raise DataError(
                f"{label}:{number}: not valid JSON ({error.msg}, column {error.colno}); "
                "JSON Lines has one whole object on each line."
            ) from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{label}:{number}: {error}") from None
        if reading.needs_json or record.documents != [[""]]:
            yield record


def _record(value: Any, reading: Reading, place: str) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"found {_describe(value)}; JSON Lines has one object on each line.")
    texts = [reading.text_of(value, field) for field in reading.fields]
    if any(not text.isascii() and re.search("[\ud800-\udfff]", text) for text in texts):
        raise ValueError("the text holds half of a surrogate pair; mend or remove the line.")
    label = None
    if reading.label_field is not None:
        label = _get(value, reading.label_field, str, int, float)
        label = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    return Record([[text] for text in texts], label, place)


def _get(record: dict[str, Any], field: str, *types: type) -> Any:
    if field not in record:
        raise ValueError(
            f'there is no field "{field}", only {json.dumps(list(record)[:12])}; mend the line, '
            "or name the right field in data.text_field or the task's *_field keys."
        )
    if not isinstance(record[field], types):
        wanted = _describe(types[0]())
        raise ValueError(f'"{field}" is {_describe(record[field])}; it must be {wanted}.')
    return record[field]


def _describe(value: Any) -> str:
    kinds = {type(None): "null", list: "an array", dict: "an object", str: "a string"}
    return kinds.get(type(value)) or json.dumps(value)
