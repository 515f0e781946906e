"""One or several numbers for each record."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.corpus import Split
from revformer.data.labels import NumberReading
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError
from revformer.models.classifier import SequenceRegressor
from revformer.models.readouts import Numbers
from revformer.registry import register
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.inputs.records import RecordTask
from revformer.runs.tasks.objectives.heads import WholeRecordTask
from revformer.runs.tasks.rows import room_in_row

_MOST_NAMED = 16  # outputs, above which only means over all of them are reported


@register("task", "regression")
class Regression(WholeRecordTask, RecordTask):
    """The loss is the squared error in standard deviations of the training split. All else is in
    the targets' own units."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        task, fields = config.task, _fields(config)
        reading = NumberReading.of(config.data.text_field, fields)
        RecordTask.__init__(self, config, tokenizer, scoring, reading)
        count = self.val.numbers().shape[1]
        if not task.scaling:
            numbers = self.corpus.split("train").numbers()
            spread = np.where(np.ptp(numbers, axis=0) > 0, numbers.std(0), 1)
            task = replace(task, scaling=[numbers.mean(0).tolist(), spread.tolist()])
        names = task.labels or (fields if len(fields) == count else [*map(str, range(count))])
        assert task.scaling is not None
        if wrong := {len(names), len(task.scaling[0])} - {count}:
            raise DataError(
                f"The records of {self.corpus.label} have {count} numbers to predict, and the "
                f"training data or task.labels {wrong.pop()}; make them alike."
            )
        self.config = replace(self.config, task=replace(task, labels=names))
        self.complete_body()

    def describe(self) -> str:
        units = zip(self.config.task.labels or [], *self.config.task.scaling or [], strict=True)
        shown = [f"{name} {centre:.4g} ± {spread:.4g}" for name, centre, spread in units]
        cuts = self.describe_cuts(room_in_row(self.config, self.tokenizer))
        return f"{super().describe()}, to predict: {', '.join(shown[:_MOST_NAMED])}{cuts}"

    @staticmethod
    def readout(config: RunConfig) -> Numbers:
        return Numbers(config.task.labels or 1, *config.task.scaling or ())

    @classmethod
    def own_model(cls, config: RunConfig) -> SequenceRegressor:
        units: Any = dict(zip(["centre", "spread"], config.task.scaling or [], strict=False))
        return SequenceRegressor(config.task.labels or 1, **units, **vars(config.model))

    def batch(self, split: Split, records: Iterable[int]) -> dict[str, Tensor]:
        records = list(records)
        inputs = self.inputs_of(map(split.document, records), self.config, self.tokenizer)
        return inputs | {"targets": torch.from_numpy(split.numbers()[records])}

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        said = model(batch["tokens"], batch["mask"])
        return {"true": batch["targets"].tolist(), "said": said.tolist()}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        task, true, said = self.config.task, np.array(totals["true"]), np.array(totals["said"])
        assert task.labels
        assert task.scaling
        scores = {"loss": np.square((said - true) / task.scaling[1]).mean()}
        if math.isfinite(scores["loss"]):
            each = [_scores(*columns) for columns in zip(true.T, said.T, strict=True)]
            # Errors in different units have no mean.
            shared = each[0] if len(each) == 1 else ("r2", "spearman")
            scores |= {key: np.mean([own[key] for own in each]) for key in shared}
            for name, own in zip(task.labels, each, strict=True):
                is_named = 1 < len(each) <= _MOST_NAMED
                scores |= {f"{key}/{name}": value for key, value in own.items() if is_named}
        return scores | {"examples": len(true)}

    @staticmethod
    def answer(outputs: Tensor, config: RunConfig) -> dict[str, Any]:
        """Under the names, and in the form, that the training records had."""
        if len(fields := _fields(config)) == len(outputs):
            return dict(zip(fields, outputs.tolist(), strict=True))
        return {fields[0] if len(fields) == 1 else "numbers": outputs.tolist()}


def _fields(config: RunConfig) -> list[str]:
    return config.task.label_fields or [config.task.label_field]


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
