"""One class for each record."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from revformer.data.corpus import Corpus
from revformer.data.formats.base import Reading
from revformer.data.label_sets import class_numbers, classes_of
from revformer.data.output import short
from revformer.data.scores import class_scores
from revformer.models import readouts
from revformer.models.head import cross_entropy
from revformer.runs.backbones import Backbone
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.objectives.heads import WholeRecord

logger = logging.getLogger(__name__)


class Classes(WholeRecord):
    """`task.labels` names them."""

    @staticmethod
    def reading(config: RunConfig, has_labels: bool = True) -> Reading:
        label_field = config.task.label_field if has_labels else None
        return Reading(fields=(config.data.text_field,), label_field=label_field)

    @classmethod
    def layers(cls, config: RunConfig, corpus: Corpus, scoring: Scoring) -> Iterator[Layer]:
        labels = classes_of(corpus, config.task.labels)
        yield Layer(Rank.DATA, "the labels", {"task.labels": labels})

    @staticmethod
    def build_model(backbone: Backbone) -> nn.Module:
        return backbone.with_head(readouts.Classes(backbone.config.task.labels or 2))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return class_numbers(self.config.task.labels or [])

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
        true, said = totals["true"], totals["said"]
        return {"loss": totals["loss"] / len(true)} | class_scores(
            true, said, self.config.task.labels or []
        )

    def answer(self, outputs: Tensor) -> dict[str, Any]:
        chances, names = outputs.softmax(0), self.config.task.labels or []
        return {
            "label": names[chances.argmax()] if chances.isfinite().all() else None,
            "probabilities": dict(zip(names, short(chances.numpy()), strict=True)),
        }
