"""Labels that are no single class: numbers for a record, or a tag for each of its words."""

import json
import re
import unicodedata
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from revformer.data.cells import as_list, numbers_in
from revformer.data.formats.base import Reading, Row, get, plain_label
from revformer.errors import DataError

MOST_TAGS = 10_000
_WORDS, _TAGS = ("tokens", "words", "text"), ("tags", "ner_tags", "labels", "label")
_LONGEST_STRING = 1 << 22  # characters that each have a tag
_MARKS = r""".,;:!?()\[\]"“”«»"""
_WORD = re.compile(rf"[^\s{_MARKS}](?:\S*[^\s{_MARKS}])?|\.+|\S")


@dataclass(frozen=True)
class SeveralFieldsReading(Reading):
    label_fields: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return *(self.columns or self.fields), *self.label_fields


class NumberReading(SeveralFieldsReading):
    """Each of `label_fields` holds a number, or a list of them."""

    label_kind = "numbers"

    def label_of(self, row: Row) -> np.ndarray:
        return numbers_in(row, self.label_fields)


class FlagReading(SeveralFieldsReading):
    """Each of `label_fields` is a label, and says whether the record has it."""

    def label_of(self, row: Row) -> str:
        flags = {field: get(row.values, field, int, float, str) for field in self.label_fields}
        for field, flag in flags.items():
            if (found := as_flag(flag)) is None:
                raise DataError(f'"{field}" holds {flag!r:.40}; give 0 or 1, or false or true.')
            flags[field] = found
        return json.dumps([field for field in flags if flags[field]], ensure_ascii=False)


def as_flag(value: Any) -> bool | None:
    return {"0": False, "false": False, "1": True, "true": True}.get(
        plain_label(str(value)).lower()
    )


class Tags(NamedTuple):
    names: list[str]
    ends: np.ndarray | None  # of each word in the bytes of the text, or None if words are tokens


class TagReading(Reading):
    """A record has a list of words, or a string whose characters or words are tagged. Under their
    default names, the fields may also have one of the other usual ones."""

    optional = (*_WORDS, *_TAGS)
    label_kind = "tags"

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in super().names if name not in ("text", "label"))

    @property
    def needs_fields(self) -> bool:
        return True

    def text_of(self, row: Row, field: str) -> str:
        words = self.words_of(row)
        return words if isinstance(words, str) else " ".join(map(_visible, words))

    def ends_of(self, row: Row) -> np.ndarray | None:
        if row.body is not None:
            return None
        if isinstance(words := self.words_of(row), str):
            data = np.frombuffer(words.encode(), np.uint8)
            return np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))[1:]
        return np.cumsum([len(_visible(word).encode()) + 1 for word in words], dtype=np.int64) - 1

    def label_of(self, row: Row) -> Tags:
        field, tags = self._tags(row)
        ends = self.ends_of(row)
        if isinstance(tags, str):
            tags = [tags] if ends is not None and len(ends) == 1 else [*tags]
        if ends is not None and len(tags) != len(ends):
            unit = "characters" if isinstance(self.words_of(row), str) else "words"
            raise DataError(
                f'"{field}" has {len(tags)} tags for {len(ends)} {unit}; give one for each word '
                "of a list, or for each character of a string."
            )
        for number, tag in enumerate(tags, 1):
            if not isinstance(tag, str | int | float) or tag != tag or not str(tag).strip():
                raise DataError(f'tag {number} in "{field}" is missing; give each word a tag.')
        spellings = {tag: plain_label(str(tag)) for tag in {*tags}}
        return Tags([spellings[tag] for tag in tags], ends)

    def words_of(self, row: Row) -> list[str] | str:
        """A string stands for its characters."""
        field = _first_present(row, self.fields[0], "text", _WORDS)
        words = as_list(get(row.values, field, list, str))
        for number, word in enumerate(words if isinstance(words, list) else (), 1):
            if not (isinstance(word, str) and word):
                raise DataError(f'word {number} in "{field}" is no text; mend or remove it.')
        return self._split(words, row) if isinstance(words, str) else words

    def _split(self, text: str, row: Row) -> list[str] | str:
        """Into words, if the record has a tag for each."""
        if len(text) > _LONGEST_STRING:
            raise DataError(f"this record has over {_LONGEST_STRING:,} characters; split it.")
        tags = self._tags(row)[1] if self.label_field else ""
        is_by_word = isinstance(tags, list) and len(text) != len(tags) == len(text.split())
        return text.split() if is_by_word else text

    def _tags(self, row: Row) -> tuple[str, Any]:
        field = _first_present(row, self.label_field, "label", _TAGS)
        tags = as_list(get(row.values, field, list, str))
        return field, tags.split() if isinstance(tags, str) and " " in tags else tags


class WordReading(TagReading):
    """For a model that has learnt to tag words: a text is split at its spaces, and around the
    punctuation at a word's ends."""

    def _split(self, text: str, row: Row) -> list[str]:
        return as_list(_WORD.findall(text))


def _visible(word: str) -> str:
    """Tokenizers drop such words as a zero-width space, whose tag would then have no token."""
    is_shown = any(unicodedata.category(x)[0] not in "CMZ" and x != "\ufffd" for x in word)
    return word if is_shown else "_"


def last_tokens(widths: np.ndarray, ends: np.ndarray | None, place: str) -> np.ndarray:
    """The token that ends each word. It carries the tag, since even a causal model has then read
    the whole word."""
    if ends is None:
        return np.arange(len(widths))
    offsets = widths.cumsum()
    found = np.searchsorted(offsets, ends)
    if len(shared := np.flatnonzero(np.diff(found, append=len(widths)) <= 0)):
        raise DataError(
            f"{place}: word {shared[0] + 1} has no token of its own, so its tag would not line up; "
            "mend the word, or take bytes as tokens with data.tokenizer=null."
        )
    # A character's bytes count for the first of its tokens, which may be only the blank before it.
    return np.searchsorted(offsets, offsets[found], "right") - 1


def spread_tags(tags: np.ndarray, which: str) -> np.ndarray:
    """From a tag on each word's last token, and -1 elsewhere, to one on its "ends" or on "all"."""
    if which == "last" or not len(lasts := np.flatnonzero(tags >= 0)):
        return tags
    spread = tags.copy()
    if which == "ends":
        spread[np.append(0, lasts[:-1] + 1)] = tags[lasts]
    else:
        spread[: lasts[-1] + 1] = np.repeat(tags[lasts], np.diff(lasts, prepend=-1))
    return spread


def _first_present(row: Row, field: Any, default: str, usual: tuple[str, ...]) -> str:
    present = (name for name in usual if row.values.get(name) is not None)
    return next(present, usual[0]) if field == default else field
