"""From a tag for each word to spans, in the schemes BIO, BIOES, BILOU and BMES."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MARK = "(?P<mark>[BIESLUM])"
_SPELLINGS = rf"{_MARK}[-_](?P<type>.+)", rf"(?P<type>.+)[-_]{_MARK}"  # B-PER, or PER-B


class Tag(NamedTuple):
    type: str | None  # of its span, or None outside of any
    begins: bool = False
    ends: bool = False


def in_scheme(labels: Sequence[str]) -> list[Tag] | None:
    """Each label as a scheme reads it, or None if they follow none.

    A stray label, such as one from a header line, is outside of all spans.
    """
    named = [label for label in labels if label != "O"]
    for spelling in *_SPELLINGS, f"{_MARK}(?P<type>)":
        found = [re.fullmatch(spelling, label) for label in labels]
        marks = [match["mark"] for match in found if match]
        # Bare letters may also be the states of a protein, such as H, E and C.
        is_bare = spelling not in _SPELLINGS
        least = max(2, len(named) - 1) if is_bare else max(1, len(named) / 2)
        if len(marks) >= least and ("B" in marks or not is_bare):
            return [
                Tag(x["type"], x["mark"] in "BSU", x["mark"] in "ELSU") if x else Tag(None)
                for x in found
            ]
    return None


def as_runs(labels: Sequence[str]) -> list[Tag]:
    """Without a scheme, a run of one tag other than O is a span."""
    return [Tag(None if label == "O" else label) for label in labels]


def spans_of(tags: Sequence[Tag]) -> Iterator[tuple[str, int, int]]:
    """The type, the start and the end of each. As in the CoNLL script, any tag may begin one."""
    start, before = 0, Tag(None)
    for place, tag in enumerate([*tags, Tag(None)]):
        if tag.begins or before.ends or tag.type != before.type:
            if before.type is not None:
                yield before.type, start, place
            start = place
        before = tag
