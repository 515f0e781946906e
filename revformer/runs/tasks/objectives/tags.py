"""A tag for each word, character or token of a record."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from revformer.data.corpus import Split
from revformer.data.formats.base import plain_label
from revformer.data.labels import TagReading, last_tokens
from revformer.data.records import Record
from revformer.data.sampling import shuffled
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError
from revformer.models.classifier import TokenTagger
from revformer.models.head import IGNORED, cross_entropy
from revformer.models.readouts import Tags
from revformer.registry import register
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import padded
from revformer.runs.tasks.inputs.records import RecordTask
from revformer.runs.tasks.objectives.heads import HeadTask
from revformer.runs.tasks.rows import Item, Results, batches, framed, room_in_row, to_device_of

_MOST_TAGS = 10_000
_END = -1  # of a record, among the tags of all


class _Words(Item):
    last_tokens: np.ndarray


@register("task", "tagging")
class Tagging(HeadTask, RecordTask):
    """An example is a window of a record, so no part of a long one is lost."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        reading = TagReading(fields=(config.data.text_field,), label_field=config.task.label_field)
        RecordTask.__init__(self, config, tokenizer, scoring, reading)
        labels = config.task.labels or sorted(self.found_labels() - {str(IGNORED)})
        # Numbers may stand for the tags in `task.labels`, as in the data sets of Hugging Face.
        # Not where the order may be our own, and the numbers those of other data.
        is_same_data = scoring.trained_on in ("", self.fingerprint)
        is_given = config.task.labels and (is_same_data or labels != sorted(labels))
        count = len(labels) if is_given and not any(map(str.isdecimal, labels)) else 0
        self._classes = {str(number): number for number in (*range(count), IGNORED)}
        self._classes |= {plain_label(name): number for number, name in enumerate(labels)}
        self.require_known(self._classes, labels, "tag")
        if not config.task.labels and 0 < sum(map(str.isdecimal, labels)) < len(labels):
            raise DataError(
                f"{self.corpus.label} has both numbers and names as tags; list the names in the "
                "order of their numbers in task.labels, or all tags if they are distinct."
            )
        if not 2 <= len(labels) <= _MOST_TAGS:
            raise DataError(
                f"{self.corpus.label} has {len(labels):,} different tags, as in {labels[:3]}, and "
                f"2 to {_MOST_TAGS:,} can be learnt; check task.label_field."
            )
        self.config = replace(self.config, task=replace(config.task, labels=labels))
        self.complete_body()
        self._room = room_in_row(self.config, self.tokenizer)
        self._train = self._windows(self.corpus.splits["train"], slice(None))
        count, size = len(self.val.records), RecordTask.val_size(self)
        self._val = self._windows(self.val, np.arange(size) * count // size)
        self.targets_per_example = max(1, min(self._room, len(self.val.tokens) // count) // 2)

    def describe(self) -> str:
        labels = self.config.task.labels or []
        return f"{super().describe()}, {len(labels)} tags: {', '.join(labels[:50])}"

    @staticmethod
    def readout(config: RunConfig) -> Tags:
        return Tags(config.task.labels or 2)

    @classmethod
    def own_model(cls, config: RunConfig) -> TokenTagger:
        return TokenTagger(cls.readout(config).labels, **vars(config.model))

    def _windows(self, split: Split, records: Any) -> np.ndarray:
        """For each window of these records: its record, and the place at which it starts."""
        counts = np.maximum(1, -(-split.lengths()[records] // self._room))
        starts = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return np.c_[np.repeat(np.arange(len(split.records))[records], counts), starts * self._room]

    def train_size(self) -> int:
        return len(self._train)

    def train_batch(self, indices: range) -> dict[str, Tensor]:
        numbers = [shuffled(i, len(self._train), self.config.seed) for i in indices]
        return self.batch(self.corpus.splits["train"], self._train[numbers])

    def val_size(self) -> int:
        return len(self._val)

    def val_batch(self, indices: range) -> dict[str, Any]:
        windows = self._val[indices]
        return self.batch(self.val, windows) | {"starts": windows[:, 1].tolist()}

    def batch(self, split: Split, records: Iterable[Any]) -> dict[str, Tensor]:
        store, rows, targets = split.record_store, [], []
        classes = np.array([*(self._classes[name] for name in store.label_names), IGNORED])
        for record, start in records:
            tags = split.tags(record)[start : start + self._room]
            first = store.document_start(split.records[record]) + start
            rows.append(framed(store.tokens[first : first + len(tags)], self.tokenizer))
            targets.append(framed(classes[tags], self.tokenizer, IGNORED))
        tokens, mask = padded(rows)
        return {"tokens": tokens, "mask": mask, "targets": padded(targets, IGNORED)[0]}

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        logits, targets = model(batch["tokens"], batch["mask"]), batch["targets"]
        totals: dict[str, Any] = {"true": [], "said": []}
        for start, *rows in zip(
            batch["starts"], targets.cpu(), logits.argmax(2).cpu(), strict=True
        ):
            for tags, row in zip(totals.values(), rows, strict=True):
                tags += [_END] * (start == 0) + row[rows[0] != IGNORED].tolist()
        return totals | {"loss": cross_entropy(logits.flatten(0, 1), targets.flatten(), "sum")}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        from seqeval.metrics import f1_score
        from sklearn.metrics import accuracy_score

        true, said = np.array(totals["true"]), np.array(totals["said"])
        labels, count = self.readout(self.config).labels, int((true != _END).sum())
        scores = {
            "loss": totals["loss"] / max(count, 1),
            "accuracy": accuracy_score(true[true != _END], said[true != _END]) if count else 0.0,
        }
        if not all(map(str.isdecimal, labels)):  # numbers do not say where a span begins
            names = np.array([*_as_spans(labels), "O"])
            rows = [names[true].tolist()], [names[said].tolist()]
            scores["span_f1"] = f1_score(*rows, zero_division=0)
        return scores | {"tags": count}

    @staticmethod
    def input_reading(config: RunConfig) -> TagReading:
        return TagReading(fields=(config.data.text_field,))

    @classmethod
    def item_of(cls, record: Record, config: RunConfig, tokenizer: Tokenizer) -> Item:
        place, ends = record.row.place, cls.input_reading(config).ends_of(record.row)
        item = _Words(record, *tokenizer.encode_whole(record.documents[0], place))
        item.last_tokens = last_tokens(item.widths, ends, place)
        return item

    @classmethod
    def predict(cls, model: Any, config: RunConfig, items: list[_Words]) -> Results:
        tokenizer, said = model.tokenizer, [list[int]() for _ in items]
        rows = (
            (tags, row)
            for tags, item in zip(said, items, strict=True)
            for row in cls.rows_of(item.tokens, config, tokenizer)
        )
        before, after = map(len, tokenizer.frame)
        for batch in batches(rows, config.trainer.micro_batch_size):
            best = model(*to_device_of(model, padded([row for _, row in batch]))).argmax(2)
            for (tags, row), found in zip(batch, best.tolist(), strict=True):
                tags += found[before : len(row) - after]
        return [
            {"tags": [model.labels[tags[place]] for place in item.last_tokens]}
            for item, tags in zip(items, said, strict=True)
        ]


def _as_spans(labels: list[str]) -> list[str]:
    """As seqeval wants them. Without such prefixes as B- and I-, a run of one tag is a span."""
    prefix = "O|[BIESLUM]" + ("(-.+)?" if "O" in labels else "-.+")
    if all(re.fullmatch(prefix, name) for name in labels):
        return [{"L": "E", "U": "S", "M": "I"}.get(name[0], name[0]) + name[1:] for name in labels]
    return [name if name == "O" else f"I-{name}" for name in labels]
