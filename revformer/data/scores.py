"""How near predicted classes, numbers and tags are to the true ones."""

import re
from typing import Any

import numpy as np

END = -1  # of a record, among the tags of all
MOST_NAMED = 16  # numbers of a record, above which only means over all of them are reported
_MOST_IN_MATRIX = 1000  # classes, above which there is no confusion matrix


def class_scores(true: list[int], said: list[int], names: list[str]) -> dict[str, Any]:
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


def number_scores(true: np.ndarray, said: np.ndarray, names: list[str]) -> dict[str, Any]:
    """Both are [records, numbers]. Errors in different units have no mean."""
    each = [_scores(*columns) for columns in zip(true.T, said.T, strict=True)]
    shared = each[0] if len(each) == 1 else ("r2", "spearman")
    scores: dict[str, Any] = {key: np.mean([own[key] for own in each]) for key in shared}
    for name, own in zip(names, each, strict=True) if 1 < len(each) <= MOST_NAMED else ():
        scores |= {f"{key}/{name}": value for key, value in own.items()}
    return scores


def tag_scores(true_tags: list[int], said_tags: list[int], labels: list[str]) -> dict[str, Any]:
    from seqeval.metrics import f1_score

    true, said = np.array(true_tags), np.array(said_tags)
    count = int((true != END).sum())
    scores = {"accuracy": (true == said)[true != END].sum() / max(count, 1)}
    if not all(map(str.isdecimal, labels)):  # numbers do not say where a span begins
        names = np.array([*_as_spans(labels), "O"])
        scores["span_f1"] = f1_score(
            [names[true].tolist()], [names[said].tolist()], zero_division=0
        )
    return scores | {"tags": count}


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


def _as_spans(labels: list[str]) -> list[str]:
    """As seqeval wants them. Without such prefixes as B- and I-, a run of one tag is a span."""
    prefix = "O|[BIESLUM]" + ("(-.+)?" if "O" in labels else "-.+")
    if all(re.fullmatch(prefix, name) for name in labels):
        return [{"L": "E", "U": "S", "M": "I"}.get(name[0], name[0]) + name[1:] for name in labels]
    return [name if name == "O" else f"I-{name}" for name in labels]
