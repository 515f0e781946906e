"""How near predicted classes, numbers and tags are to the true ones."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from revformer.data.spans import Tag, as_runs, in_scheme, spans_of

BASELINE = "baseline/"  # before the name of a metric: what a constant answer gets
MOST_NAMED = 16  # numbers of a record, above which only means over all of them are reported
_MOST_IN_MATRIX = 1000  # classes, above which there is no confusion matrix

Scores = dict[str, Any]
Lists = Sequence[Sequence[int]]  # for each record, its labels or the tags of its words


def beside(scores: Scores, constant: Scores) -> Scores:
    """Adds the scores of a constant answer. Counts and tables are left out of those."""
    return scores | {BASELINE + key: x for key, x in constant.items() if isinstance(x, float)}


def class_scores(true: list[int], said: list[int], names: list[str]) -> Scores:
    from sklearn import metrics

    scores = {
        "accuracy": metrics.accuracy_score(true, said),
        "macro_f1": metrics.f1_score(true, said, average="macro", zero_division=0),
        "examples": len(true),
    }
    if len(names) <= _MOST_IN_MATRIX:
        counts = metrics.confusion_matrix(true, said, labels=range(len(names))).tolist()
        rows = (dict(zip(names, row, strict=True)) for row in counts)
        scores["confusion"] = dict(zip(names, rows, strict=True))
    return scores


def label_list_scores(true: Lists, said: Lists, names: list[str]) -> Scores:
    """The macro mean is over the labels that occur on either side."""
    found = ({(names[x], n) for n, own in enumerate(side) for x in own} for side in (true, said))
    whole, types = _matches(*found)
    return {
        "micro_f1": whole["f1"],
        "macro_f1": sum(x["f1"] for x in types.values()) / max(len(types), 1),
        "exact_match": np.mean([a == b for a, b in zip(true, said, strict=True)]),
        "examples": len(true),
        "by_type": types,
    }


def number_scores(true: np.ndarray, said: np.ndarray, names: list[str]) -> dict[str, Any]:
    """Both are [records, numbers]. Errors in different units have no mean."""
    each = [_scores(*columns) for columns in zip(true.T, said.T, strict=True)]
    shared = each[0] if len(each) == 1 else ("r2", "spearman")
    scores: dict[str, Any] = {key: np.mean([own[key] for own in each]) for key in shared}
    for name, own in zip(names, each, strict=True) if 1 < len(each) <= MOST_NAMED else ():
        scores |= {f"{key}/{name}": value for key, value in own.items()}
    return scores


def tag_scores(true: Lists, said: Lists, names: list[str]) -> Scores:
    """`by_type` is of spans if the tags follow a scheme, and otherwise of words."""

    def spans(tags: list[Tag], records: Lists) -> set[tuple[Any, ...]]:
        each = (spans_of([tags[number] for number in record]) for record in records)
        return {(*span, record) for record, own in enumerate(each) for span in own}

    def words(records: Lists) -> set[tuple[Any, ...]]:
        return {(names[x], n, at) for n, own in enumerate(records) for at, x in enumerate(own)}

    scheme, (whole, types) = in_scheme(names), _matches(words(true), words(said))
    scores: Scores = {"accuracy": whole["recall"]}
    if not all(map(str.isdecimal, names)):  # numbers do not say where a span begins
        tags = scheme or as_runs(names)
        whole, of_spans = _matches(spans(tags, true), spans(tags, said))
        scores |= {f"span_{key}": whole[key] for key in ("f1", "precision", "recall")}
        types = of_spans if scheme else types
    return scores | {"tags": sum(map(len, true)), "by_type": types}


def _matches(true: set[Any], said: set[Any]) -> tuple[Scores, dict[str, Scores]]:
    """For all items together, and for each type. An item is a tuple that begins with its type."""

    def count(items: Iterable[Any]) -> Counter[str]:
        return Counter(item[0] for item in items)

    def scores(right: int, true: int, said: int) -> Scores:
        shares = right / max(said, 1), right / max(true, 1), 2 * right / max(true + said, 1)
        return dict(zip(["precision", "recall", "f1"], shares, strict=True)) | {"count": true}

    counts = count(true & said), count(true), count(said)
    types = {name: scores(*(x[name] for x in counts)) for name in sorted(counts[1] | counts[2])}
    return scores(*(x.total() for x in counts)), types


def _scores(true: np.ndarray, said: np.ndarray) -> dict[str, float]:
    """Where either side is constant, there is no correlation."""
    from scipy.stats import spearmanr
    from sklearn import metrics

    return {
        "rmse": metrics.root_mean_squared_error(true, said),
        "mae": metrics.mean_absolute_error(true, said),
        "r2": metrics.r2_score(true, said) if np.ptp(true) else 0.0,
        "spearman": spearmanr(true, said).statistic if np.ptp(true) and np.ptp(said) else 0.0,
    }
