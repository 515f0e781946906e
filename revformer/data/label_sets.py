"""The classes or the tags that a corpus has, and the spellings that stand for each."""

import re
from collections.abc import Iterable

import numpy as np

from revformer.data.corpus import Corpus, Split
from revformer.data.formats.base import plain_label
from revformer.data.label_lists import are_label_lists, count_flags, numbers_of, parts_of
from revformer.data.labels import MOST_TAGS
from revformer.errors import DataError

UNTAGGED = -100  # as the data sets of Hugging Face mark a word that is not scored


def has_label_lists(corpus: Corpus, given: list[str] | None) -> bool:
    """Labels that are `given` just as the records spell them are classes."""
    names = corpus.label_names
    return not names <= class_numbers(given or []).keys() and are_label_lists(names)


def classes_of(corpus: Corpus, given: list[str] | None, are_lists: bool) -> list[str]:
    """Those that are `given` must cover the corpus."""
    if given:
        labels = given
    elif count := count_flags(corpus.label_names):
        labels = [f"label_{number}" for number in range(count)]
    elif are_lists:
        labels = sorted({part for name in corpus.label_names for part in parts_of(name)})
    else:
        _check_classes(corpus, labels := sorted(corpus.label_names))
    numbers = class_numbers(labels)
    found = {name: numbers_of(name, numbers, len(labels)) for name in corpus.label_names}
    known = [
        name for name, own in found.items() if own is not None and (are_lists or len(own) == 1)
    ]
    _require_known(corpus, known, labels, "label")
    if len(labels) < 2:
        raise DataError(f"{corpus.label} has only the labels {labels}; add another.")
    return labels


def count_labels(split: Split, labels: list[str]) -> np.ndarray:
    """The records that have each of them."""
    counts, numbers = np.zeros(len(labels), int), class_numbers(labels)
    for name, count in split.labels().items():
        counts[numbers_of(name, numbers, len(labels)) or []] += count
    return counts


def tags_of(corpus: Corpus, given: list[str] | None, is_same_data: bool) -> list[str]:
    """`is_same_data` unless the tags were `given` for a run on other data."""
    labels = given or sorted(corpus.label_names - {str(UNTAGGED)})
    # Numbers stand for no tags whose order may be our own, if they are those of other data.
    is_ordered = bool(given) and (is_same_data or labels != sorted(labels))
    _require_known(corpus, tag_numbers(labels, is_ordered), labels, "tag")
    if not given and 0 < sum(map(str.isdecimal, labels)) < len(labels):
        raise DataError(
            f"{corpus.label} has both numbers and names as tags; list the names in the "
            "order of their numbers in task.labels, or all tags if they are distinct."
        )
    if not 2 <= len(labels) <= MOST_TAGS:
        raise DataError(
            f"{corpus.label} has {len(labels):,} different tags, as in {labels[:3]}, and "
            f"2 to {MOST_TAGS:,} can be learnt; check task.label_field."
        )
    return labels


def class_numbers(labels: list[str]) -> dict[str, int]:
    """By each spelling that a record may have."""
    plain = {plain_label(name): number for number, name in enumerate(labels)}
    return plain | {name: number for number, name in enumerate(labels)}


def _check_classes(corpus: Corpus, labels: list[str]) -> None:
    """Refuse labels that are no classes, unless the user has listed them as such."""
    advice = "If these are classes after all, list them in task.labels."
    n_records = sum(len(corpus.splits[name].records) for name in ("train", "val", "test"))
    numbers = [name for name in labels if re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", name)]
    has_fractions = not all(name.lstrip("-+").isdigit() for name in numbers)
    is_scattered = len(labels) > max(20, n_records / 2)
    if len(numbers) == len(labels) and (has_fractions or is_scattered):
        raise DataError(
            f"{corpus.label} has labels such as {labels[len(labels) // 2]}, which are numbers and "
            f"no classes. To predict a number, set task=regression. {advice}"
        )
    if is_scattered:
        raise DataError(
            f"{corpus.label} has {len(labels):,} labels for {n_records:,} records, too many to "
            f"learn; check task.label_field. {advice}"
        )
    spellings: dict[str, str] = {}
    for name in labels:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise DataError(
                f"{corpus.label} has the labels {other!r} and {name!r}; spell them alike. {advice}"
            )


def tag_numbers(labels: list[str], is_ordered: bool) -> dict[str, int]:
    """By each spelling that a record may have. In an order that the user has given, numbers stand
    for the tags, as in the data sets of Hugging Face."""
    count = len(labels) if is_ordered and not any(map(str.isdecimal, labels)) else 0
    by_number = {str(number): number for number in (*range(count), UNTAGGED)}
    return by_number | {plain_label(name): number for number, name in enumerate(labels)}


def _require_known(corpus: Corpus, known: Iterable[str], labels: list[str], noun: str) -> None:
    """`known` are all the spellings that stand for one of `labels`."""
    if unknown := sorted(corpus.label_names.difference(known)):
        raise DataError(
            f"{corpus.label} has the {noun} {unknown[0]!r}, which is not among "
            f"task.labels={labels}; mend those records."
        )
