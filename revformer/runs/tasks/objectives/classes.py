"""One class for each record."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from revformer.data.corpus import Corpus, Split
from revformer.data.formats.base import Reading, plain_label
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError
from revformer.models.classifier import SequenceClassifier
from revformer.models.head import cross_entropy
from revformer.models.readouts import Classes
from revformer.registry import register
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.inputs.records import RecordTask
from revformer.runs.tasks.objectives.heads import WholeRecordTask
from revformer.runs.tasks.rows import room_in_row, short

logger = logging.getLogger(__name__)

_MOST_IN_MATRIX = 1000  # classes, above which there is no confusion matrix


class ClassTask(WholeRecordTask):
    """All but the data. `task.labels` names the classes."""

    @staticmethod
    def readout(config: RunConfig) -> Classes:
        return Classes(config.task.labels or 2)

    @classmethod
    def own_model(cls, config: RunConfig) -> SequenceClassifier:
        return SequenceClassifier(cls.readout(config).labels, **vars(config.model))

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        logits, targets = model(batch["tokens"], batch["mask"]), batch["targets"]
        loss = cross_entropy(logits, targets, "sum")
        return {"loss": loss, "true": targets.tolist(), "said": logits.argmax(1).tolist()}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        from sklearn import metrics

        true, said, names = totals["true"], totals["said"], self.readout(self.config).labels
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

    @staticmethod
    def answer(outputs: Tensor, config: RunConfig) -> dict[str, Any]:
        chances, names = outputs.softmax(0), config.task.labels or []
        return {
            "label": names[chances.argmax()] if chances.isfinite().all() else None,
            "probabilities": dict(zip(names, short(chances), strict=True)),
        }


@register("task", "classification")
class Classification(ClassTask, RecordTask):
    """A text and its label."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        reading = Reading(fields=(config.data.text_field,), label_field=config.task.label_field)
        RecordTask.__init__(self, config, tokenizer, scoring, reading)
        labels = config.task.labels or sorted(self.found_labels())
        if config.task.labels is None:
            _check_classes(self.corpus, labels)
        self._classes = {plain_label(name): index for index, name in enumerate(labels)}
        self._classes |= {name: index for index, name in enumerate(labels)}
        self.require_known(self._classes, labels, "label")
        if len(labels) < 2:
            raise DataError(f"{self.corpus.label} has only the label {labels[0]!r}; add another.")
        self.config = replace(self.config, task=replace(config.task, labels=labels))
        self.complete_body()

    def check_trainable(self) -> None:
        super().check_trainable()
        trained, label = self.corpus.splits["train"].labels(), self.corpus.label
        held_out = self.val.labels() + self.corpus.splits["test"].labels()
        if unseen := sorted(held_out.keys() - trained.keys()):
            logger.warning(
                "In %s, the classes %s are held out and never trained on.", label, unseen[:10]
            )

    def describe(self) -> str:
        return super().describe() + self.describe_cuts(room_in_row(self.config, self.tokenizer))

    def batch(self, split: Split, records: Iterable[int]) -> dict[str, Tensor]:
        records, store = list(records), split.record_store
        names = [store.label_names[store.labels[split.records[i]]] for i in records]
        inputs = self.inputs_of(map(split.document, records), self.config, self.tokenizer)
        return inputs | {"targets": torch.tensor([self._classes[name] for name in names])}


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
