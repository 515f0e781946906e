"""One or several numbers for each record."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.corpus import Corpus
from revformer.data.formats.base import Reading
from revformer.data.labels import NumberReading
from revformer.data.measurements import scaling_of
from revformer.data.scores import MOST_NAMED, beside, number_scores
from revformer.errors import DataError
from revformer.models import readouts
from revformer.runs.backbones import Backbone
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.objectives.heads import WholeRecord


class Numbers(WholeRecord):
    """The loss is the squared error in standard deviations of the training split. All else is in
    the targets' own units. `task.scaling` has the means, and then the deviations. After `init_from`
    it may be the source's, so the baseline takes `task.means`."""

    metric = "loss"

    @classmethod
    def reading(cls, config: RunConfig, has_labels: bool = True) -> Reading:
        if not has_labels:
            return Reading(**cls.inputs_of(config))
        fields = tuple(_fields(config))
        return NumberReading(label_field=fields[0], label_fields=fields, **cls.inputs_of(config))

    @classmethod
    def layers(cls, config: RunConfig, corpus: Corpus, scoring: Scoring) -> Iterator[Layer]:
        count, fields = corpus.split(scoring.split).numbers().shape[1], _fields(config)
        if not (scaling := config.task.scaling) or config.is_derived("task.scaling"):
            own = scaling_of(corpus.split("train").numbers(), count)
            yield Layer(Rank.DATA, "the labels", {"task.means": own[0]})
            if scaling and not _suits(scaling, own):  # that of `init_from`
                yield Layer(Rank.TUNING, "the new labels", {"task.scaling": (scaling := own)})
            scaling = scaling or own
        names = config.task.labels or (
            fields if len(fields) == count else [*map(str, range(count))]
        )
        if wrong := {len(names), len(scaling[0])} - {count}:
            raise DataError(
                f"The records of {corpus.label} have {count} numbers to predict, and the "
                f"training data or task.labels {wrong.pop()}; make them alike."
            )
        yield Layer(Rank.DATA, "the labels", {"task.labels": names, "task.scaling": scaling})

    @staticmethod
    def build_model(backbone: Backbone) -> nn.Module:
        task = backbone.config.task
        return backbone.with_head(readouts.Numbers(task.labels or 1, *task.scaling or ()))

    def describe(self, corpus: Corpus) -> str:
        units = zip(self.config.task.labels or [], *self.config.task.scaling or [], strict=True)
        shown = [f"{name} {centre:.4g} ± {spread:.4g}" for name, centre, spread in units]
        return f", to predict: {', '.join(shown[:MOST_NAMED])}{super().describe(corpus)}"

    def targets(self, labels: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(labels))

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        said = model(batch["tokens"], batch["mask"])
        return {"true": batch["targets"].tolist(), "said": said.tolist()}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        task, true, said = self.config.task, np.array(totals["true"]), np.array(totals["said"])
        assert task.labels
        assert task.scaling
        scores = {"loss": np.square((said - true) / task.scaling[1]).mean()}
        if math.isfinite(scores["loss"]):  # the baseline always says the mean of training
            mean = np.broadcast_to(task.means or task.scaling[0], true.shape)
            scores |= beside(*(number_scores(true, x, task.labels) for x in (said, mean)))
        return scores | {"examples": len(true)}

    def answer(self, outputs: Tensor) -> dict[str, Any]:
        """Under the names, and in the form, that the training records had."""
        if len(fields := _fields(self.config)) == len(outputs):
            return dict(zip(fields, outputs.tolist(), strict=True))
        return {fields[0] if len(fields) == 1 else "numbers": outputs.tolist()}


def _suits(inherited: list[list[float]], own: list[list[float]]) -> bool:
    """Whether new targets may be of the old quantity, so that the old head is a good start."""
    (old_centre, old_spread), (centre, spread) = np.array(inherited), np.array(own)
    if len(centre) != len(old_centre):
        return False
    is_near = abs(centre - old_centre) < 3 * old_spread
    return bool((is_near & (abs(np.log10(spread / old_spread)) < 1)).all())


def _fields(config: RunConfig) -> list[str]:
    return config.task.label_fields or [config.task.label_field]
