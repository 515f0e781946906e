"""One class for each record."""

import logging
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from revformer.data.corpus import Corpus
from revformer.data.formats.base import Reading, plain_label
from revformer.errors import DataError
from revformer.models import readouts
from revformer.models.head import cross_entropy
from revformer.runs.backbones import Backbone
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.objectives.heads import WholeRecord, require_known
from revformer.runs.tasks.rows import short

logger = logging.getLogger(__name__)

_MOST_IN_MATRIX = 1000  # classes, above which there is no confusion matrix


class Classes(WholeRecord):
    """`task.labels` names them."""

    @staticmethod
    def reading(config: RunConfig, has_labels: bool = True) -> Reading:
        label_field = config.task.label_field if has_labels else None
        return Reading(fields=(config.data.text_field,), label_field=label_field)

    @classmethod
    def layers(cls, config: RunConfig, corpus: Corpus, scoring: Scoring) -> Iterator[Layer]:
        labels = config.task.labels or sorted(corpus.label_names)
        if config.task.labels is None:
            _check_classes(corpus, labels)
        require_known(corpus, _numbered(labels), labels, "label")
        if len(labels) < 2:
            raise DataError(f"{corpus.label} has only the label {labels[0]!r}; add another.")
        yield Layer(Rank.DATA, "the labels", {"task.labels": labels})

    @staticmethod
    def build_model(backbone: Backbone) -> nn.Module:
        return backbone.with_head(readouts.Classes(backbone.config.task.labels or 2))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return _numbered(self.config.task.labels or [])

    def targets(self, labels: list[str]) -> Tensor:
        return torch.tensor([self._numbers[name] for name in labels])

    def describe(self, corpus: Corpus) -> str:
        train, val, test = (corpus.splits[name].labels() for name in ("train", "val", "test"))
        if unseen := sorted((val + test).keys() - train.keys())[:10]:
            logger.warning(
                "In %s, the classes %s are held out and never trained on.", corpus.label, unseen
            )
        return super().describe(corpus)

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        logits, targets = model(batch["tokens"], batch["mask"]), batch["targets"]
        loss = cross_entropy(logits, targets, "sum")
        return {"loss": loss, "true": targets.tolist(), "said": logits.argmax(1).tolist()}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        from sklearn import metrics

        true, said, names = totals["true"], totals["said"], self.config.task.labels or []
        scores = {
            "loss": totals["loss"] / len(true),
            "accuracy": metrics.accuracy_score(true, said),
            "macro_f1": metrics.f1_score(true, said, average="macro", zero_division=0),
            "examples": len(true),
        }
        if len(names) <= _MOST_IN_MATRIX:
            counts = metrics.confusion_matrix(true, said, labels=range(len(names))).tolist()
            rows = (dict(zip(names, row, strict=True)) for row in counts)
            scores["confusion"] = dict(zip(names, rows, strict=True))
        return scores

    def answer(self, outputs: Tensor) -> dict[str, Any]:
        chances, names = outputs.softmax(0), self.config.task.labels or []
        return {
            "label": names[chances.argmax()] if chances.isfinite().all() else None,
            "probabilities": dict(zip(names, short(chances), strict=True)),
        }


def _numbered(labels: list[str]) -> dict[str, int]:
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
