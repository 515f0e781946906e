"""A tag for each word, character or token of a record."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.corpus import Corpus
from revformer.data.formats.base import plain_label
from revformer.data.labels import TagReading, last_tokens
from revformer.data.records import Record
from revformer.errors import DataError
from revformer.models import readouts
from revformer.models.head import IGNORED, cross_entropy
from revformer.runs.backbones import Backbone
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.base import Objective, Sample
from revformer.runs.tasks.objectives.heads import outputs_loss, require_known
from revformer.runs.tasks.rows import Item, Results, batches, framed, padded, to_device_of

_MOST_TAGS = 10_000
_END = -1  # of a record, among the tags of all


class _Words(Item):
    last_tokens: np.ndarray


class Tags(Objective):
    random_loss = staticmethod(outputs_loss)

    @staticmethod
    def reading(config: RunConfig, has_labels: bool = True) -> TagReading:
        label_field = config.task.label_field if has_labels else None
        return TagReading(fields=(config.data.text_field,), label_field=label_field)

    @classmethod
    def layers(cls, config: RunConfig, corpus: Corpus, scoring: Scoring) -> Iterator[Layer]:
        labels = config.task.labels or sorted(corpus.label_names - {str(IGNORED)})
        # Numbers stand for no tags whose order may be our own, if they are those of other data.
        is_same_data = scoring.trained_on in ("", corpus.fingerprint)
        is_ordered = bool(config.task.labels) and (is_same_data or labels != sorted(labels))
        require_known(corpus, _numbered(labels, is_ordered), labels, "tag")
        if not config.task.labels and 0 < sum(map(str.isdecimal, labels)) < len(labels):
            raise DataError(
                f"{corpus.label} has both numbers and names as tags; list the names in the "
                "order of their numbers in task.labels, or all tags if they are distinct."
            )
        if not 2 <= len(labels) <= _MOST_TAGS:
            raise DataError(
                f"{corpus.label} has {len(labels):,} different tags, as in {labels[:3]}, and "
                f"2 to {_MOST_TAGS:,} can be learnt; check task.label_field."
            )
        yield Layer(Rank.DATA, "the labels", {"task.labels": labels})

    @staticmethod
    def build_model(backbone: Backbone) -> nn.Module:
        return backbone.with_head(readouts.Tags(backbone.config.task.labels or 2))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return _numbered(self.config.task.labels or [], is_ordered=True)

    def describe(self, corpus: Corpus) -> str:
        labels = self.config.task.labels or []
        return f", {len(labels)} tags: {', '.join(labels[:50])}"

    def batch(self, samples: list[Sample]) -> dict[str, Tensor]:
        numbers = np.array([*(self._numbers[name] for name in samples[0].label.names), IGNORED])
        tokens, mask = padded([framed(x.tokens, self.tokenizer) for x in samples])
        targets = [framed(numbers[x.label.tags], self.tokenizer, IGNORED) for x in samples]
        firsts = torch.tensor([x.label.is_first for x in samples])
        return {
            "tokens": tokens,
            "mask": mask,
            "targets": padded(targets, IGNORED)[0],
            "firsts": firsts,
        }

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        return super().loss(model, {key: x for key, x in batch.items() if key != "firsts"})

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        logits, targets = model(batch["tokens"], batch["mask"]), batch["targets"]
        totals: dict[str, Any] = {"true": [], "said": []}
        for is_first, *rows in zip(
            batch["firsts"].tolist(), targets.cpu(), logits.argmax(2).cpu(), strict=True
        ):
            for tags, row in zip(totals.values(), rows, strict=True):
                tags += [_END] * is_first + row[rows[0] != IGNORED].tolist()
        return totals | {"loss": cross_entropy(logits.flatten(0, 1), targets.flatten(), "sum")}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        from seqeval.metrics import f1_score
        from sklearn.metrics import accuracy_score

        true, said = np.array(totals["true"]), np.array(totals["said"])
        labels, count = self.config.task.labels or [], int((true != _END).sum())
        scores = {
            "loss": totals["loss"] / max(count, 1),
            "accuracy": accuracy_score(true[true != _END], said[true != _END]) if count else 0.0,
        }
        if not all(map(str.isdecimal, labels)):  # numbers do not say where a span begins
            names = np.array([*_as_spans(labels), "O"])
            rows = [names[true].tolist()], [names[said].tolist()]
            scores["span_f1"] = f1_score(*rows, zero_division=0)
        return scores | {"tags": count}

    def item_of(self, record: Record) -> Item:
        place, ends = record.row.place, self.reading(self.config, False).ends_of(record.row)
        item = _Words(record, *self.tokenizer.encode_whole(record.documents[0], place))
        item.last_tokens = last_tokens(item.widths, ends, place)
        return item

    def predict(self, model: Any, items: list[_Words]) -> Results:
        said = [list[int]() for _ in items]
        pairs = zip(said, items, strict=True)
        rows = ((tags, row) for tags, item in pairs for row in self.rows_of(item.tokens))
        before, after = map(len, self.tokenizer.frame)
        for batch in batches(rows, self.config.trainer.micro_batch_size):
            best = model(*to_device_of(model, padded([row for _, row in batch]))).argmax(2)
            for (tags, row), found in zip(batch, best.tolist(), strict=True):
                tags += found[before : len(row) - after]
        return [
            {"tags": [model.labels[tags[place]] for place in item.last_tokens]}
            for item, tags in zip(items, said, strict=True)
        ]


def _numbered(labels: list[str], is_ordered: bool) -> dict[str, int]:
    """By each spelling that a record may have. In an order that the user has given, numbers stand
    for the tags, as in the data sets of Hugging Face."""
    count = len(labels) if is_ordered and not any(map(str.isdecimal, labels)) else 0
    by_number = {str(number): number for number in (*range(count), IGNORED)}
    return by_number | {plain_label(name): number for number, name in enumerate(labels)}


def _as_spans(labels: list[str]) -> list[str]:
    """As seqeval wants them. Without such prefixes as B- and I-, a run of one tag is a span."""
    prefix = "O|[BIESLUM]" + ("(-.+)?" if "O" in labels else "-.+")
    if all(re.fullmatch(prefix, name) for name in labels):
        return [{"L": "E", "U": "S", "M": "I"}.get(name[0], name[0]) + name[1:] for name in labels]
    return [name if name == "O" else f"I-{name}" for name in labels]
