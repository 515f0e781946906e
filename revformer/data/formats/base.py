"""What a format is given, and what it gives."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

from revformer.data import text
from revformer.data.members import Member
from revformer.errors import DataError

logger = logging.getLogger(__name__)

PREFERENCE = (
    "this is a preference pair, which TRL's DPOTrainer trains on; examples/trl_dpo.py does that in "
    "little memory. To learn only from one field, name it, as in data.text_field=chosen."
)


@dataclass(frozen=True)
class Reading:
    """How to read a set of files. All of it goes into the name of their token store."""

    format: str = "auto"
    encoding: str | None = None
    fields: tuple[str, ...] = ("text",)  # each gives a document
    label_field: str | None = None
    split_field: str | None = None
    by_names: bool = False  # whether the names of files and arrays say which split they are
    columns: tuple[str, ...] = ()  # of a table, whose numbers take the place of `fields`
    optional: ClassVar[tuple[str, ...]] = ()  # further fields that are read if a record has them
    label_kind: ClassVar[str] = "class"  # or "numbers" or "tags", as in data/labels.py

    @property
    def names(self) -> tuple[str, ...]:
        return *(self.columns or self.fields), *filter(None, [self.label_field])

    @property
    def needs_fields(self) -> bool:
        """Whether plain text will not do."""
        return bool(self.label_field or self.columns) or len(self.fields) > 1

    @property
    def packed(self) -> tuple[str, ...]:
        """The kinds of packing that stay closed."""
        return ("tar",) if self.format == "bytes" else ("office",)

    def input_of(self, block: str) -> str:
        """What makes two records copies of each other, from a block of their input."""
        pieces = (block[start : start + (1 << 16)] for start in range(0, len(block), 1 << 16))
        return "".join("".join(piece.split()) for piece in pieces).casefold()

    def text_of(self, row: "Row", field: str) -> str:
        return get(row.values, field, str)

    def label_of(self, row: "Row") -> Any:
        """The name of a class. A list is spelt as JSON, for `data.label_sets` to take apart."""
        assert self.label_field is not None
        if isinstance(value := get(row.values, self.label_field, str, int, float, list), list):
            if not all(isinstance(x, str | int | float) and x == x for x in value):
                raise DataError(f'"{self.label_field}" must list names or numbers, and no others.')
            return json.dumps([plain_label(str(x)) for x in value], ensure_ascii=False)
        if not (label := plain_label(str(value))) or value != value:
            raise DataError(
                f'"{self.label_field}" is empty; give the record a label, or remove it. Where '
                "records have several labels, [] stands for none."
            )
        return label


class Row(NamedTuple):
    """A record as its file has it."""

    place: str  # the file and the line or row, for messages
    values: dict[str, Any]
    body: Iterator[Any] | None = None  # blocks of text or numbers, in place of `fields[0]`


class LeftOut(DataError):
    """A file that is not data. Beside others it is passed over, and alone it is an error."""


class MissingField(DataError):
    """A test file may have no labels. Then it is passed over."""


@dataclass
class Source:
    """A member, as it is to be read."""

    member: Member
    reading: Reading
    wants_all: bool = False  # fields, and not only those that `reading` names

    @cached_property
    def encoding(self) -> str:
        return text.encoding_of(self.member.start, self.reading.encoding)

    @cached_property
    def preview(self) -> str:
        return text.preview(self.member.start, self.encoding, 1 << 16)

    def blocks(self) -> Iterator[str]:
        return text.decode(self.member.label, self.member.blocks, self.encoding)

    def lines(self) -> Iterator[str]:
        return text.split_lines(self.member.label, self.blocks())


@cache
def warn_once(message: str) -> None:
    """A corpus is read twice if a tokenizer is fitted to it."""
    logger.warning("%s", message)


def get(values: dict[str, Any], field: str, *types: type) -> Any:
    if field not in values:
        raise MissingField(no_field(field, list(values)))
    if not isinstance(values[field], types):
        wanted = describe(types[0]())
        raise DataError(f'"{field}" is {describe(values[field])}; it must be {wanted}.')
    return values[field]


def plain_label(name: str) -> str:
    """One spelling for what formats and editors write differently, such as "1" and "1.0"."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", name).strip())


def is_preference(fields: Iterable[str]) -> bool:
    return {"chosen", "rejected"} <= {*fields}


def no_field(field: str, found: list[str], noun: str = "field") -> str:
    if is_preference(found):
        return PREFERENCE
    shown = ", ".join(f'"{name[:40]}"' for name in found[:12])
    return (
        f'there is no {noun} "{field}", only [{shown}]; add it, or name the right one in '
        "data.text_field, data.columns or the task's *_field keys."
    )


def describe(value: Any) -> str:
    kinds = {type(None): "null", list: "an array", dict: "an object", str: "a string"}
    return kinds.get(type(value)) or f"{value!r:.40}"
