"""One class for each record, or any number of labels."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.corpus import Corpus
from revformer.data.formats.base import Reading
from revformer.data.label_lists import numbers_of
from revformer.data.label_sets import class_numbers, classes_of, count_labels, has_label_lists
from revformer.data.labels import FlagReading
from revformer.data.output import short
from revformer.data.scores import beside, class_scores, label_list_scores
from revformer.models import readouts
from revformer.runs.backbones import Backbone
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.objectives.heads import WholeRecord

logger = logging.getLogger(__name__)

_MOST_SHOWN = 50


class Classes(WholeRecord):
    """`task.labels` names them, and `task.means` says how common each is in training."""

    @classmethod
    def reading(cls, config: RunConfig, has_labels: bool = True) -> Reading:
        if has_labels and (fields := config.task.label_fields):
            return FlagReading(
                label_field=fields[0], label_fields=(*fields,), **cls.inputs_of(config)
            )
        label_field = config.task.label_field if has_labels else None
        return Reading(label_field=label_field, **cls.inputs_of(config))

    @classmethod
    def layers(cls, config: RunConfig, corpus: Corpus, scoring: Scoring) -> Iterator[Layer]:
        task, train = config.task, corpus.splits["train"]
        given, are_lists = task.labels or task.label_fields, task.multi_label
        if config.is_derived("task.multi_label") and not are_lists:
            are_lists = has_label_lists(corpus, given)
        labels = classes_of(corpus, given, are_lists)
        shares = count_labels(train, labels) / max(1, len(train.records))
        values = {"task.labels": labels, "task.means": shares.tolist()}
        yield Layer(Rank.DATA, "the labels", values | {"task.multi_label": are_lists})

    @staticmethod
    def build_model(backbone: Backbone) -> nn.Module:
        task = backbone.config.task
        readout = (readouts.Labels if task.multi_label else readouts.Classes)(task.labels or 2)
        readout.smoothing = task.smoothing
        if task.multi_label and task.means:  # or the first steps would go to saying no
            readout.bias = torch.tensor(task.means).logit(1e-4).tolist()
        return backbone.with_head(readout)

    def targets(self, labels: list[str]) -> Tensor:
        each = [numbers_of(name, self._numbers, len(self._names)) or [] for name in labels]
        if not self.config.task.multi_label:
            return torch.tensor([number for (number,) in each])
        targets = torch.zeros(len(each), len(self._names))
        for row, numbers in zip(targets, each, strict=True):
            row[numbers] = 1
        return targets

    def describe(self, corpus: Corpus) -> str:
        train, *others = (
            count_labels(corpus.splits[x], self._names) for x in ("train", "val", "test")
        )
        counts = dict(zip(self._names, train + sum(others), strict=True))
        if unseen := [
            name for name, n in zip(counts, train, strict=True) if counts[name] and not n
        ]:
            logger.warning(
                "In %s, the classes %s are held out and never trained on.",
                corpus.label,
                unseen[:10],
            )
        shown = [f"{name[:60]!r} {count:,}" for name, count in counts.items()][:_MOST_SHOWN]
        shown += ["..."] if len(counts) > _MOST_SHOWN else []
        noun = "labels, each yes or no" if self.config.task.multi_label else "classes"
        return f", {len(counts)} {noun}: {', '.join(shown)}{super().describe(corpus)}"

    def measure(self, model: Any, batch: Any) -> dict[str, Any]:
        logits, targets = model(batch["tokens"], batch["mask"]), batch["targets"]
        totals = {"loss": model.readout.loss(logits, targets, None, "sum")}
        if not self.config.task.multi_label:
            return totals | {"true": targets.tolist(), "said": logits.argmax(1).tolist()}
        true, said = ([*map(self._chosen, x.cpu())] for x in (targets, logits.float().sigmoid()))
        return totals | {"true": true, "said": said}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        """The baseline always says the commonest label."""
        true, said, task = totals["true"], totals["said"], self.config.task
        commonest = int(np.argmax(task.means or np.bincount(true)))
        score: Any = label_list_scores if task.multi_label else class_scores
        constant = [[commonest] if task.multi_label else commonest] * len(true)
        scores = beside(score(true, said, self._names), score(true, constant, self._names))
        error = 1 - scores["micro_f1" if task.multi_label else "accuracy"]
        return {"loss": totals["loss"] / len(true)} | scores | self.error_if_wanted(error)

    def answer(self, outputs: Tensor) -> dict[str, Any]:
        label: Any
        if self.config.task.multi_label:
            chances = outputs.sigmoid()
            label = [self._names[number] for number in self._chosen(chances)]
        else:
            label = self._names[(chances := outputs.softmax(0)).argmax()]
        return {
            "label": label if chances.isfinite().all() else None,
            "probabilities": dict(zip(self._names, short(chances.numpy()), strict=True)),
        }

    def _chosen(self, chances: Tensor) -> list[int]:
        return (chances > self.config.task.threshold).nonzero()[:, 0].tolist()

    @property
    def _names(self) -> list[str]:
        return self.config.task.labels or []

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return class_numbers(self._names)
