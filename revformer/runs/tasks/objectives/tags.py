"""A tag for each word, character or token of a record."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.corpus import Corpus, reading_of
from revformer.data.files import find_files
from revformer.data.label_sets import tag_numbers, tags_of
from revformer.data.labels import TagReading, WordReading, last_tokens, spread_tags
from revformer.data.records import Record, first_row
from revformer.data.sampling import overlapping_windows
from revformer.data.scores import beside, tag_scores
from revformer.data.spans import in_scheme
from revformer.models import readouts
from revformer.models.head import IGNORED
from revformer.runs.backbones import Backbone
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.base import Sample
from revformer.runs.tasks.objectives.heads import WithHead
from revformer.runs.tasks.rows import Item, Results, framed, padded, room_in_row, windows_of


class _Words(Item):
    last_tokens: np.ndarray
    found_words: list[str] | None = None  # if the record has only their text


class Tags(WithHead):
    """The last token of a word gives its tag. `task.tagged_tokens` says which ones learn it."""

    @classmethod
    def reading(cls, config: RunConfig, has_labels: bool = True) -> TagReading:
        if has_labels:
            return TagReading(fields=config.data.text_fields, label_field=config.task.label_field)
        return (WordReading if config.task.tags_words else TagReading)(
            fields=config.data.text_fields
        )

    @classmethod
    def layers(cls, config: RunConfig, corpus: Corpus, scoring: Scoring) -> Iterator[Layer]:
        is_same_data = scoring.trained_on in ("", corpus.fingerprint)
        labels = tags_of(corpus, config.task.labels, is_same_data)
        counts, numbers = np.zeros(len(labels)), tag_numbers(labels, is_ordered=True)
        for name, count in corpus.splits["train"].labels().items():
            counts[max(0, numbers[name])] += count if numbers[name] >= 0 else 0
        values = {"task.labels": labels, "task.means": (counts / max(1, counts.sum())).tolist()}
        if config.data.path and not corpus.row_shape and config.is_derived("task.tags_words"):
            reading = cls.reading(config)
            row = first_row(find_files(config.data.path), reading_of(config.data, reading))
            values["task.tags_words"] = bool(row and isinstance(reading.words_of(row), list))
        yield Layer(Rank.DATA, "the labels", values)

    @staticmethod
    def build_model(backbone: Backbone) -> nn.Module:
        readout = readouts.Tags(backbone.config.task.labels or 2)
        readout.smoothing = backbone.config.task.smoothing
        return backbone.with_head(readout)

    def describe(self, corpus: Corpus) -> str:
        labels = self.config.task.labels or []
        return f", {len(labels)} tags: {', '.join(labels[:50])}"

    def batch(self, samples: list[Sample]) -> dict[str, Any]:
        numbers = np.array([*(self._numbers[name] for name in samples[0].label.names), IGNORED])

        def targets(which: str) -> Tensor:
            rows = [np.full(len(x.tokens), IGNORED) for x in samples]
            for row, (_, window) in zip(rows, samples, strict=True):
                row[window.scored] = numbers[spread_tags(window.tags, which)][window.scored]
            return padded([framed(row, self.tokenizer, IGNORED) for row in rows], IGNORED)[0]

        tokens, mask = padded([framed(x.tokens, self.tokenizer) for x in samples])
        return {
            "tokens": tokens,
            "mask": mask,
            "targets": targets(self.config.task.tagged_tokens),
            "scored": targets("last"),
            "places": torch.tensor([x.label.place for x in samples]),
        }

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        return super().loss(model, {key: batch[key] for key in ("tokens", "mask", "targets")})

    def measure(self, model: Any, batch: Any) -> dict[str, Any]:
        logits, targets = model(batch["tokens"], batch["mask"]), batch["scored"]
        rows = zip(batch["places"].tolist(), targets.cpu(), logits.argmax(2).cpu(), strict=True)
        windows = [
            (*place, true[true != IGNORED].tolist(), said[true != IGNORED].tolist())
            for place, true, said in rows
        ]
        return {"windows": windows, "loss": model.readout.loss(logits, targets, None, "sum")}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        """The baseline always says the commonest tag."""
        task = self.config.task
        records = [[*own] for _, own in groupby(sorted(totals["windows"]), lambda x: x[0])]
        true, said = ([[tag for x in own for tag in x[n]] for own in records] for n in (2, 3))
        constant = [[int(np.argmax(task.means or [0]))] * len(own) for own in true]
        scores = beside(*(tag_scores(true, x, task.labels or []) for x in (said, constant)))
        has_spans = "span_f1" in scores and in_scheme(task.labels or [])
        error = self.error_if_wanted(1 - scores["span_f1" if has_spans else "accuracy"])
        return {"loss": totals["loss"] / max(scores["tags"], 1)} | scores | error

    def rows_of(self, tokens: np.ndarray) -> list[np.ndarray]:
        return windows_of(self.in_steps(tokens), self.config, self.tokenizer)

    def item_of(self, record: Record) -> Item:
        row, reading = record.row, self.reading(self.config, has_labels=False)
        item = _Words(record, *self.tokenizer.encode_whole(record.documents[0], row.place))
        widths = item.widths[:: self.config.model.channels or 1]
        item.last_tokens = last_tokens(widths, reading.ends_of(row), row.place)
        if row.body is None and isinstance(words := reading.words_of(row), list):
            item.found_words = None if words in row.values.values() else words
        return item

    def predict(self, model: Any, items: list[_Words]) -> Results:
        records = [self.in_steps(item.tokens) for item in items]
        room, before = room_in_row(self.config, self.tokenizer), len(self.tokenizer.frame[0])
        windows = overlapping_windows(
            np.array([*map(len, records)]), room, self.config.task.overlap
        )
        rows = [framed(records[n][start:end], self.tokenizer) for n, start, end, *_ in windows]
        outputs = self.each_row(lambda *inputs: model(*inputs).argmax(2), model, rows)
        said = [list[str]() for _ in items]
        for (number, start, _, first, last), best in zip(windows, outputs, strict=True):
            own = best[before + first - start : before + last - start].long().tolist()
            said[number] += [model.labels[tag] for tag in own]
        return [
            ({"tokens": item.found_words} if item.found_words is not None else {})
            | {"tags": [tags[place] for place in item.last_tokens]}
            for item, tags in zip(items, said, strict=True)
        ]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return tag_numbers(self.config.task.labels or [], is_ordered=True)
