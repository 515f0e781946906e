"""One class for each record."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from revformer.data.corpus import Corpus, Split
from revformer.data.formats.base import Reading
from revformer.data.records import plain_label
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError
from revformer.models.classifier import SequenceClassifier
from revformer.registry import register
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import padded, random_tokens, token_accuracy
from revformer.runs.tasks.records import RecordTask

logger = logging.getLogger(__name__)


@register("task", "classification")
class Classification(RecordTask):
    """A text and its label. Texts are cut to `data.seq_len` tokens."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        reading = Reading(fields=(config.data.text_field,), label_field=config.task.label_field)
        super().__init__(config, tokenizer, scoring, reading)
        stores = [split.record_store for split in self.corpus.splits.values()]
        found = {name for store in stores for name in store.label_names}
        labels = config.task.labels or sorted(found)
        if config.task.labels is None:
            _check_classes(self.corpus, labels)
        self._classes = {plain_label(name): index for index, name in enumerate(labels)}
        self._classes |= {name: index for index, name in enumerate(labels)}
        if unknown := sorted(found - self._classes.keys()):
            raise DataError(
                f"{self.corpus.label} has the label {unknown[0]!r}, which is not among "
                f"task.labels={labels}; mend those records."
            )
        if len(labels) < 2:
            raise DataError(f"{self.corpus.label} has only the label {labels[0]!r}; add another.")
        self.config = replace(self.config, task=replace(config.task, labels=labels))
        self.complete_model(n_special=1, causal=None)

    def check_trainable(self) -> None:
        super().check_trainable()
        trained, label = self.corpus.splits["train"].labels(), self.corpus.label
        held_out = self.val.labels() + self.corpus.splits["test"].labels()
        if unseen := sorted(held_out.keys() - trained.keys()):
            logger.warning(
                "In %s, the classes %s are held out and never trained on.", label, unseen[:10]
            )

    def describe(self) -> str:
        length = self.config.data.seq_len
        splits = (self.corpus.splits[name] for name in ("train", "val", "test"))
        n_cut = sum(int((split.lengths() > length).sum()) for split in splits)
        cut = (
            f"\n{n_cut:,} texts are cut to data.seq_len={length}; the longest has {self.longest:,}."
        )
        return super().describe() + (cut if n_cut else "")

    @staticmethod
    def build_model(config: RunConfig) -> nn.Module:
        # Without labels, as in a dry run, there are two classes.
        return SequenceClassifier(config.task.labels or ["0", "1"], **vars(config.model))

    @staticmethod
    def random_loss(model: nn.Module, config: RunConfig, batch_size: int, length: int) -> Tensor:
        tokens = random_tokens(model, config, batch_size, length)
        return model(tokens, targets=tokens[:, 0] * 0)

    def batch(self, split: Split, records: Iterable[int]) -> dict[str, Tensor]:
        records, store = list(records), split.record_store
        tokens, mask = padded([split.document(i)[: self.config.data.seq_len] for i in records])
        names = [store.label_names[store.labels[split.records[i]]] for i in records]
        return {
            "tokens": tokens,
            "mask": mask,
            "targets": torch.tensor([self._classes[n] for n in names]),
        }

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor | float]:
        return token_accuracy(model(batch["tokens"], batch["mask"]), batch["targets"])

    def metrics(self, totals: dict[str, float]) -> dict[str, float]:
        metrics = super().metrics(totals)
        metrics["examples"] = metrics.pop("tokens")
        return metrics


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
            f"no classes. Predicting a number is regression: see examples/time_series.py. {advice}"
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
