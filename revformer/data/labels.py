"""Labels that are no single class: numbers for a record, or a tag for each of its words."""

import ast
import math
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from revformer.data.formats.base import Reading, Row, describe, get, plain_label
from revformer.errors import DataError

_WORDS, _TAGS = ("tokens", "words", "text"), ("tags", "ner_tags", "labels", "label")


@dataclass(frozen=True)
class NumberReading(Reading):
    """Each of `label_fields` holds a number, or a list of them."""

    label_fields: tuple[str, ...] = ()
    label_kind = "numbers"

    @classmethod
    def of(cls, text_field: str, label_fields: list[str]) -> "NumberReading":
        return cls(fields=(text_field,), label_field=label_fields[0], label_fields=(*label_fields,))

    @property
    def names(self) -> tuple[str, ...]:
        return *self.fields, *self.label_fields

    def label_of(self, row: Row) -> np.ndarray:
        numbers = []
        for field in self.label_fields:
            value = _as_list(get(row.values, field, int, float, str, list))
            numbers += [_number(field, x) for x in (value if isinstance(value, list) else [value])]
        if not numbers:
            raise DataError(f'"{self.label_field}" is empty; give the record a number.')
        return np.array(numbers)


def _number(field: str, value: Any) -> float:
    with suppress(ValueError, TypeError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    shown = f"{value!r:.40}" if isinstance(value, str) else describe(value)
    raise DataError(
        f'"{field}" holds {shown}; give a finite number, with a point before its decimals, or '
        "remove the record."
    )


class Tags(NamedTuple):
    names: list[str]
    ends: np.ndarray | None  # of each word in the bytes of the text, or None if words are tokens


class TagReading(Reading):
    """A record has a list of words, or a string whose characters are its words. Under their default
    names, the fields may also have one of the other usual ones."""

    optional = (*_WORDS, *_TAGS)
    label_kind = "tags"

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in super().names if name not in ("text", "label"))

    @property
    def needs_fields(self) -> bool:
        return True

    def text_of(self, row: Row, field: str) -> str:
        words = self._words(row)
        return words if isinstance(words, str) else " ".join(words)

    def ends_of(self, row: Row) -> np.ndarray | None:
        if row.body is not None:
            return None
        gap = isinstance(words := self._words(row), list)
        return np.cumsum([len(word.encode()) + gap for word in words], dtype=np.int64) - gap

    def label_of(self, row: Row) -> Tags:
        field = _first_present(row, self.label_field, "label", _TAGS)
        tags, ends = _as_list(get(row.values, field, list, str)), self.ends_of(row)
        if isinstance(tags, str):
            tags = tags.split() if " " in tags or (ends is not None and len(ends) == 1) else [*tags]
        for number, tag in enumerate(tags, 1):
            if not isinstance(tag, str | int | float) or tag != tag or not str(tag).strip():
                raise DataError(f'tag {number} in "{field}" is missing; give each word a tag.')
        if ends is not None and len(tags) != len(ends):
            unit = "characters" if isinstance(self._words(row), str) else "words"
            raise DataError(
                f'"{field}" has {len(tags)} tags for {len(ends)} {unit}; give one for each word '
                "of a list, or for each character of a string."
            )
        return Tags([plain_label(str(tag)) for tag in tags], ends)

    def _words(self, row: Row) -> list[str] | str:
        field = _first_present(row, self.fields[0], "text", _WORDS)
        words = _as_list(get(row.values, field, list, str))
        for number, word in enumerate(words if isinstance(words, list) else (), 1):
            if not (isinstance(word, str) and word):
                raise DataError(f'word {number} in "{field}" is no text; mend or remove it.')
        return words if isinstance(words, str) else [*map(_visible, words)]


def _visible(word: str) -> str:
    """Tokenizers drop such words as a zero-width space, whose tag would then have no token."""
    is_shown = any(unicodedata.category(x)[0] not in "CMZ" and x != "\ufffd" for x in word)
    return word if is_shown else "_"


def last_tokens(widths: np.ndarray, ends: np.ndarray | None, place: str) -> np.ndarray:
    """The token that ends each word. It carries the tag, since even a causal model has then read
    the whole word."""
    if ends is None:
        return np.arange(len(widths))
    found = np.searchsorted(widths.cumsum(), ends)
    if len(shared := np.flatnonzero(np.diff(found, append=len(widths)) <= 0)):
        raise DataError(
            f"{place}: word {shared[0] + 1} has no token of its own, so its tag would not line up; "
            "mend the word, or take bytes as tokens with data.tokenizer=null."
        )
    return found


def _first_present(row: Row, field: Any, default: str, usual: tuple[str, ...]) -> str:
    present = (name for name in usual if row.values.get(name) is not None)
    return next(present, usual[0]) if field == default else field


def _as_list(value: Any) -> Any:
    """A table's cell holds a list as text, in JSON's spelling or in Python's."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(found := ast.literal_eval(value), list):
                return found
    return value
